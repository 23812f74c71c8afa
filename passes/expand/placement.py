"""Where the sequences of a ragged tensor lie, and how much of each its buffer can hold."""

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce

from sdpa_graph.nodes.attention import BATCH, ROWS
from sdpa_graph.nodes.checks import UNKNOWN_BYTES, Capacity, Check, Rule, Scope
from sdpa_graph.nodes.dtypes import INT32, INT64
from sdpa_graph.nodes.graph import Graph, Packing
from sdpa_graph.nodes.primitives import Gather, Index, Slice, amax, reshaped
from sdpa_graph.nodes.sizes import greatest, least, run_of
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.nodes.values import (
    ZERO,
    Parameter,
    Value,
    all_of,
    cast,
    constant,
    equal,
    maximum,
    minimum,
    walk,
    where,
)

# A condition for each sequence, and what is wrong where it is true.
Fault = tuple[Value, str]
Lengths = Mapping[int, Value]  # by axis

# An output's sequence is compared with this many around it.
_NEIGHBOURS = 1024


def per_sequence(numbers: Value, first: int, count: int) -> Value:
    """`count` entries of a vector, as a tensor along the batch axis."""
    column = reshaped(numbers, (numbers.shape[0], 1, 1, 1))
    return Slice(column, (run_of(first, count), range(1), range(1), range(1)))


def clamp(x: Value, most: Value) -> Value:
    return minimum(maximum(x, 0), most)


def fitting(length: Value, room: Value, step: Value) -> Value:
    """As much of `length` as has room."""
    most = where(step > 0, maximum(room, 0) // maximum(step, 1) + 1, length)
    return cast(where(room < 0, 0, minimum(length, most)), INT32)


def _wide(name: str, number: int) -> Value:
    return Parameter(name, number, INT64)


@dataclass(frozen=True)
class Placement:
    """`offsets` is the value of the tensor's ragged offset."""

    graph: Graph
    position: int
    offsets: Value

    @property
    def _tensor(self) -> Tensor:
        return self.graph.tensors[self.position]

    @property
    def packing(self) -> Packing | None:
        return self.graph.packings.get(self.position)

    @property
    def _offsets_label(self) -> str:
        assert self._tensor.ragged_offset is not None
        return self.graph.label(self._tensor.ragged_offset)

    def _offset(self, shift: int = 0) -> Value:
        return cast(per_sequence(self.offsets, shift, self._tensor.dim[BATCH]), INT64)

    @cached_property
    def start(self) -> Value:
        """In elements. It is never negative, whatever the offsets hold."""
        multiplier = self._tensor.ragged_offset_multiplier
        return clamp(self._offset(), _wide("last_offset", UNKNOWN_BYTES // multiplier)) * multiplier

    @property
    def capacity(self) -> Parameter:
        """The buffer's bytes."""
        tensor = self._tensor
        if self.packing is None:
            return Capacity("capacity", UNKNOWN_BYTES, INT64, self.position)
        elements = 1 + self._reach(ROWS) + (self.packing.rows - 1) * tensor.stride[ROWS]
        return Parameter("capacity", elements * tensor.data_type.itemsize, INT64)

    def _reach(self, *left_out: int) -> int:
        """From a sequence's first element to its last, along all other axes."""
        dim, stride = self._tensor.dim, self._tensor.stride
        return sum((dim[n] - 1) * stride[n] for n in range(1, len(dim)) if n not in left_out)

    def _has_elements(self, lengths: Lengths) -> Value:
        return all_of(length > 0 for length in lengths.values())

    def _spare(self, lengths: Lengths) -> Value:
        """The elements to spare if the first of the axes had length 1."""
        tensor, first = self._tensor, min(lengths)
        elements = self.capacity // tensor.data_type.itemsize
        room = elements - self.start - _wide("row_span", 1 + self._reach(*lengths))
        for axis, length in lengths.items():
            if axis != first:
                room -= cast(maximum(length - 1, 0), INT64) * self._step(axis)
        return room

    def _step(self, axis: int) -> Value:
        tensor = self._tensor
        return _wide("step", tensor.stride[axis] if tensor.dim[axis] > 1 else 0)

    def room(self, lengths: Lengths) -> tuple[Value, Value]:
        """Along the first of the axes: how far past its start a row may begin, and the step."""
        first = min(lengths)
        if self.packing is not None:
            rows = _wide("rows", self.packing.rows)
            return rows - clamp(self._offset(), rows) - 1, constant(1, INT64)
        room = self._spare(lengths)
        others = [length > 0 for axis, length in lengths.items() if axis != first]
        return where(all_of(others), room, UNKNOWN_BYTES) if others else room, self._step(first)

    def faults(self, lengths: Lengths) -> Iterator[Fault]:
        """An empty sequence may start anywhere, unless the tensor is packed."""
        offsets, tensor = self._offsets_label, self._tensor
        if self.packing is not None:
            start, end = self._offset(), self._offset(1)
            yield start < 0, f"{offsets} has a negative start"
            yield end < start, f"{offsets} decreases"
            yield end > _wide("rows", self.packing.rows), f"{offsets} runs past the last token"
            return
        label, first, exists = (
            self.graph.label(self.position),
            min(lengths),
            self._has_elements(lengths),
        )
        yield exists & (self._offset() < 0), f"{offsets} gives {label} a negative start"
        is_cut = cast(lengths[first] - 1, INT64) * self._step(first) > self._spare(lengths)
        yield (
            exists & is_cut,
            f"from its start in {offsets}, {label} runs out of its buffer, or into another",
        )
        if tensor.offset_unit > 1:
            yield (
                exists & ~equal(self.start % tensor.offset_unit, 0),
                f"{offsets} gives {label} a start that is no multiple of {tensor.offset_unit} "
                "elements: move it, or call set_alignment",
            )

    def rows_to_next_start(self) -> Value:
        """Where its offsets count rows."""
        rows = clamp(self._offset(1) - self._offset(), _wide("size", self._tensor.dim[ROWS]))
        return cast(rows, INT32)

    def next_start_faults(self) -> Iterator[Fault]:
        """Where `rows_to_next_start` has to clamp."""
        offsets, label = self._offsets_label, self.graph.label(self.position)
        rows, most = self._offset(1) - self._offset(), _wide("size", self._tensor.dim[ROWS])
        yield rows < 0, f"{offsets} decreases"
        yield rows > most, f"{offsets} gives {label} more rows than its dim has"

    def overrun(self, length: Value) -> Value:
        """Whether a packed sequence of that length reaches into the next."""
        return length > self._offset(1) - self._offset()

    def collisions(self, length: Value) -> Fault:
        """For an output with `length` rows: whether another sequence has one of its rows."""
        (batch, *dim), (_, *stride) = self._tensor.dim, self._tensor.stride
        own, other = Index(4, BATCH, batch), Index(4, ROWS, least(batch, _NEIGHBOURS))
        nearby: Value = other
        if batch > _NEIGHBOURS:
            behind = Parameter("behind", batch - _NEIGHBOURS // 2, INT32)
            nearby = (own + other + behind) % Parameter("batch", batch, INT32)
        start, rows = (Gather(x, (nearby, ZERO, ZERO, ZERO)) for x in (self.start, length))
        distance, step = start - self.start, maximum(self._step(ROWS), 1)
        row_step = stride[ROWS - 1] if dim[ROWS - 1] > 1 else 0
        inner = [(size, x) for size, x in zip(dim, stride, strict=True) if x < row_step]
        # The next sequence may begin in the gap after a last row.
        gap = _wide("gap", greatest(row_step - 1 - sum((size - 1) * x for size, x in inner), 0))
        conditions = [
            ~equal(nearby, own),
            minimum(length, rows) > 0,
            distance < length * step - gap,
            -distance < rows * step - gap,
        ]
        if 2 * math.prod(size for size, _ in inner) <= row_step:  # their rows may interleave
            conditions.append(equal(abs(distance) % step, 0))
        label = self.graph.label(self.position)
        message = f"by {self._offsets_label}, two sequences of the output {label} overlap"
        return all_of(conditions), message

    def spanned_rows(self) -> tuple[Value, Value]:
        """Of a packed tensor: where its first sequence starts, and where the last one ends."""
        batch = self._tensor.dim[BATCH]
        last = Parameter("batch", batch, INT32)
        vector = reshaped(self.offsets, (batch + 1, 1, 1, 1))
        return per_sequence(self.offsets, 0, 1), Gather(
            vector, (Index(4, 0, 1) + last, ZERO, ZERO, ZERO)
        )


def within_buffers(
    placements: Mapping[int, Placement],
    lengths: Mapping[int, Lengths],
    outputs: Mapping[int, Value],
    origins: dict[Value, str],
    reaches_next_start: Callable[[int], bool],
) -> tuple[dict[int, dict[int, Value]], dict[int, Value]]:
    """(lengths, outputs) of primitives that have no check, such as a saved expansion may be."""
    safe: dict[int, dict[int, Value]] = {}
    faults: dict[int, dict[Value, Rule]] = defaultdict(dict)  # by batch size
    for position, placement in placements.items():
        dim = placement.graph.tensors[position].dim
        own = {n: clamp(x, Parameter("size", dim[n], INT32)) for n, x in lengths[position].items()}
        safe[position] = own | {min(own): fitting(own[min(own)], *placement.room(own))}
        if placement.packing is None:  # whose faults are left to the attention that reads it
            causes = placement.next_start_faults() if reaches_next_start(position) else ()
            for fault, message in (*causes, *placement.faults(own)):
                faults[dim[BATCH]][fault] = Rule(Scope.OWN, message)

    checks = {batch: Check(tuple(rules.values()), tuple(rules)) for batch, rules in faults.items()}
    batches = {x: x.shape[BATCH] for x in outputs.values() if len(x.shape) == 4}
    # Those that no output has sequences for, as when all are sums over the batch.
    others = [amax(check) for batch, check in checks.items() if batch not in batches.values()]

    def checked(x: Value) -> Value:
        own: list[Value] = [checks[batches[x]]] if batches.get(x) in checks else []
        if not (factors := own + [reshaped(each, (1,) * len(x.shape)) for each in others]):
            return x
        check = reduce(operator.mul, factors)
        # Only floats have a NaN, but any output must read the check for it to be made.
        result = cast(x * check if x.dtype.is_float else where(equal(check, 1.0), x, 0), x.dtype)
        origins.update(dict.fromkeys(walk([result], stop=origins.__contains__), "") | origins)
        return result

    return safe, {position: checked(x) for position, x in outputs.items()}
