"""Turns tensor primitives into element expressions, by pushing coordinates through them."""

import math
from collections.abc import Callable, Container, Generator, Sequence

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.dtypes import INT32, INT64
from sdpa_graph.nodes.elements import Axis, runtime_axis
from sdpa_graph.nodes.primitives import (
    Broadcast,
    Gather,
    Index,
    Indexed,
    Repeat,
    Reshape,
    Slice,
    Transpose,
    is_within,
)
from sdpa_graph.nodes.recursion import Recursion, unrolled
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Constant,
    Parameter,
    Pointwise,
    Value,
    all_of,
    cast,
    where,
)

Coordinates = tuple[Value, ...]

# Gives the expression for a value that is not to be computed from its operands, or None.
Lookup = Callable[[Value, Coordinates], Value | None]


class Indexer:
    """Reads the elements of values. `visited` collects the values that it computed inline.

    Those that are `inline` are computed even if a lookup would find them.
    """

    def __init__(
        self, *lookups: Lookup, visited: set[Value] | None = None, inline: Container[Value] = ()
    ) -> None:
        self._lookups = lookups
        self._inline = inline
        self.visited = set() if visited is None else visited
        reading = self._recording if provenance.current() else self._reading
        self.read: Callable[[Value, Coordinates], Value] = unrolled(reading)

    def inside(self, lookup: Lookup, inline: Container[Value] = ()) -> "Indexer":
        """An indexer that asks `lookup` before this one's own."""
        return Indexer(lookup, *self._lookups, visited=self.visited, inline=inline)

    def compute(self, value: Value, at: Coordinates) -> Value:
        """One step of `read`, even for a value that a lookup would find."""
        return Indexer(*self._lookups, visited=self.visited, inline={value}).read(value, at)

    def place(
        self, value: Indexed, shape: Shape, at: Coordinates, table: Shape
    ) -> tuple[Coordinates, Value]:
        """The place in `table` that the indices name, always in range, and whether it is theirs."""
        elements = [self.read(x, broadcast_from(x.shape, shape, at)) for x in value.indices]
        return _placed(value.indices, elements, table)

    def _recording(self, value: Value, at: Coordinates) -> Recursion[Value]:
        element = yield from self._reading(value, at)
        if record := provenance.current():
            record.elements[value].add(element)
        return element

    def _reading(self, value: Value, at: Coordinates) -> Recursion[Value]:
        for lookup in () if value in self._inline else self._lookups:
            if (element := lookup(value, at)) is not None:
                return element
        self.visited.add(value)
        match value:
            case Constant() | Parameter():
                return value
            case Index(axis=axis, size=size):
                return at[axis] if size > 1 else ZERO
            case Pointwise(args=args):
                return value.with_operands((yield from _each(args, value.shape, at)))
            case Broadcast(x=x):
                return (yield x, broadcast_from(x.shape, value.shape, at))
            case Transpose(x=x, permutation=permutation):
                return (yield x, tuple(at[permutation.index(n)] for n in range(len(at))))
            case Slice(x=x, ranges=ranges):
                spans = zip(at, ranges, strict=True)
                return (yield x, tuple(n * span.step + span.start for n, span in spans))
            case Repeat(x=x, axis=axis, times=times):
                return (yield x, replaced(at, axis, at[axis] // times))
            case Reshape(x=x):
                return (yield x, _reshaped_from(x.shape, value.shape, at))
            case Gather(x=x, indices=indices):
                elements = yield from _each(indices, value.shape, at)
                place, exists = _placed(indices, elements, x.shape)
                found = yield x, place
                return found if exists is TRUE else where(exists, found, cast(0, x.dtype))
        raise TypeError(f"{type(value).__name__} must be read from memory")


def _each(
    operands: Sequence[Value], shape: Shape, at: Coordinates
) -> Generator[tuple[Value, Coordinates], Value, list[Value]]:
    """The elements of operands that broadcast to `shape`."""
    elements = []
    for operand in operands:
        elements.append((yield operand, broadcast_from(operand.shape, shape, at)))
    return elements


def _placed(
    indices: Sequence[Value], elements: Sequence[Value], table: Shape
) -> tuple[Coordinates, Value]:
    place, tests = [], []
    for index, element, size in zip(indices, elements, table, strict=True):
        if not is_within(index, size):
            tests.append((element >= 0) & (element < Parameter("size", size, INT32)))
            element = where(tests[-1], element, 0)
        place.append(cast(element, INT32))
    return tuple(place), all_of(tests)


def replaced(at: Coordinates, axis: int, index: Value) -> Coordinates:
    return (*at[:axis], index, *at[axis + 1 :])


def broadcast_from(source: Shape, result: Shape, at: Coordinates) -> Coordinates:
    skipped = len(result) - len(source)
    aligned = zip(source, result[skipped:], at[skipped:], strict=True)
    return tuple(index if size == result_size else ZERO for size, result_size, index in aligned)


def unflatten(flat: Value, shape: Sequence[int]) -> Coordinates:
    """Row-major coordinates of a flat index."""
    inner: list[Value] = []
    for size in reversed(shape[1:]):
        inner.append(flat % size)
        flat = flat // size
    return tuple(cast(index, INT32) for index in (flat, *reversed(inner)))


def _reshaped_from(source: Shape, result: Shape, at: Coordinates) -> Coordinates:
    """Regroups only the axes that change, so the others stay plain indices."""
    coordinates: list[Value] = []
    pending = [(size, index) for size, index in zip(result, at, strict=True) if size > 1]
    sizes = list(source)
    while sizes:
        if sizes[0] == 1:
            coordinates.append(ZERO)
            del sizes[0]
            continue
        group, parts = [sizes.pop(0)], [pending.pop(0)]
        while (count := math.prod(group)) != (covered := math.prod(size for size, _ in parts)):
            if count < covered:
                group.append(sizes.pop(0))
            else:
                parts.append(pending.pop(0))
        flat = cast(parts[0][1], INT64 if count >= 2**31 else INT32)
        for size, index in parts[1:]:
            flat = flat * size + index
        coordinates += unflatten(flat, group)
    return tuple(coordinates)


def leading_axes(batch: Shape) -> tuple[Axis, Axis, Coordinates]:
    """Batch and head axes for any number of leading sizes, and the coordinates that they give."""
    b = runtime_axis("b", math.prod(batch[:-1]))
    h = runtime_axis("h", math.prod(batch[-1:]))
    outer = unflatten(b, batch[:-1]) if len(batch) > 1 else ()
    return b, h, (*outer, h) if batch else ()
