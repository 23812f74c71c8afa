"""Element expressions: one element of a tensor as a function of named loop axes.

Fusion rewrites primitives in this form. Views become index arithmetic, and a broadcast is simply
an axis that an expression does not mention.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import cast

from sdpa_graph.nodes.dtypes import FLOAT, INT32, DataType
from sdpa_graph.nodes.op_table import ReduceKind
from sdpa_graph.nodes.tensor import Shape, row_major, span
from sdpa_graph.nodes.values import TRUE, ZERO, Constant, Parameter, Value, constant


@dataclass(frozen=True, eq=False)
class Axis(Value):
    """A loop index. `name` is the hook parameter that carries it."""

    name: str
    extent: Constant | Parameter

    @cached_property
    def dtype(self) -> DataType:
        return INT32

    @cached_property
    def axes(self) -> frozenset[Value]:
        return frozenset({self})

    @property
    def size(self) -> int:
        return cast(int, self.extent.number)

    @property
    def in_range(self) -> Value:
        return self < self.extent


def runtime_axis(name: str, size: int) -> Axis:
    """An axis whose size can change without a new kernel."""
    return Axis(name, Parameter(f"{name}_size", size, INT32))


def feature_axis(size: int) -> Axis:
    return Axis("d", constant(size))


def is_per_head(value: Value) -> bool:
    """Whether it is one number for a whole tile: of a batch, a head and a part of a split sum."""
    return all(isinstance(axis, Axis) and axis.name in ("b", "h", "part") for axis in value.axes)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Memory that kernels address: the graph's tensor at `position`, or else workspace.

    A ragged buffer's first index is a sequence's start, in elements, and may have any size. It
    has the bytes of `capacity`.
    """

    name: str
    dtype: DataType
    shape: Shape
    strides: Shape
    position: int | None = None
    alignment: int = 16
    on_host: bool = False
    capacity: Parameter | None = None

    @property
    def is_ragged(self) -> bool:
        return self.capacity is not None

    @property
    def span_bytes(self) -> int:
        return span(self.shape, self.strides) * self.dtype.itemsize


def scratch(name: str, dtype: DataType, shape: Shape) -> Buffer:
    return Buffer(name, dtype, shape, row_major(shape))


@dataclass(frozen=True, eq=False)
class Load(Value):
    """One element of a buffer, or zero where `mask` is false."""

    buffer: Buffer
    indices: tuple[Value, ...]
    mask: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (*self.indices, self.mask)

    def with_operands(self, operands: Sequence[Value]) -> Value:
        return type(self)(self.buffer, tuple(operands[:-1]), operands[-1])

    @cached_property
    def dtype(self) -> DataType:
        return self.buffer.dtype


@dataclass(frozen=True, eq=False)
class PairLoad(Load):
    """Two neighbouring bytes, as the bits of one fp16. The last index counts pairs."""

    @cached_property
    def dtype(self) -> DataType:
        return DataType.HALF


@dataclass(frozen=True, eq=False)
class Address(Load):
    """A pointer to the element, from which a skeleton copies by itself."""


def broadcast_into(buffer: Buffer, indices: Sequence[Value]) -> tuple[Value, ...]:
    """An axis of size 1 is addressed at 0, so the element is seen not to vary along it."""
    sized = zip(indices, buffer.shape, strict=True)
    return tuple(ZERO if size == 1 else index for index, size in sized)


def load(buffer: Buffer, indices: Sequence[Value], mask: Value = TRUE) -> Load:
    return Load(buffer, broadcast_into(buffer, indices), mask)


@dataclass(frozen=True, eq=False)
class Slot(Value):
    """A value that the skeleton passes to a hook, such as a tile of a product."""

    name: str
    type: DataType
    varies_along: tuple[Axis, ...]

    @cached_property
    def dtype(self) -> DataType:
        return self.type

    @cached_property
    def axes(self) -> frozenset[Value]:
        return frozenset(self.varies_along)


def slot(name: str, *axes: Axis) -> Slot:
    return Slot(name, FLOAT, axes)


@dataclass(frozen=True, eq=False)
class Fold(Value):
    """For each `row`, reduces `term` along an axis that fits in one tile.

    If that axis is `row` itself, each row is given the result of all the rows in its tile.
    """

    kind: ReduceKind
    term: Value
    over: Axis
    row: Axis

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.term,)

    def with_operands(self, operands: Sequence[Value]) -> Value:
        return Fold(self.kind, operands[0], self.over, self.row)

    @cached_property
    def axes(self) -> frozenset[Value]:
        return self.term.axes - {self.over} | {self.row}


@dataclass(frozen=True, eq=False)
class Scan(Value):
    """The sum of `term`, or the largest of it and 0, where `condition` holds along any axis.

    It holds at most for `count` indices from `origin`, and neither of those reads memory.
    """

    kind: ReduceKind
    term: Value
    condition: Value
    over: Axis
    origin: Value
    count: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.term, self.condition, self.origin, self.count

    def with_operands(self, operands: Sequence[Value]) -> Value:
        return Scan(self.kind, operands[0], operands[1], self.over, *operands[2:])

    @cached_property
    def axes(self) -> frozenset[Value]:
        return (self.term.axes | self.condition.axes) - {self.over}


class Update(Enum):
    SET = auto()
    ADD = auto()
    AMAX = auto()  # of a whole tile, into one element that starts at zero


@dataclass(frozen=True, eq=False)
class Store(Value):
    """Writes `value` where `mask` is true."""

    buffer: Buffer
    indices: tuple[Value, ...]
    value: Value
    update: Update
    mask: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.value, *self.indices, self.mask)

    def with_operands(self, operands: Sequence[Value]) -> Value:
        return Store(self.buffer, tuple(operands[1:-1]), operands[0], self.update, operands[-1])


def store(
    buffer: Buffer,
    indices: Sequence[Value],
    value: Value,
    update: Update = Update.SET,
    mask: Value = TRUE,
) -> Store:
    return Store(buffer, tuple(indices), value, update, mask)
