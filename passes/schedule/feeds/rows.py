"""An operand as the rows of one tensor, which a feed copies as they lie in memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.elements import Axis, Load, Store
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.tensor import VECTOR_BYTES, Shape
from sdpa_graph.nodes.values import TRUE, ZERO, Pointwise, Value, all_of, is_constant, walk
from sdpa_graph.passes.schedule.family import DeclinedError
from sdpa_graph.passes.simplify.identities import simplify

SWIZZLE_BYTES = 128


def swizzle(block: Shape, dtype: DataType) -> int:
    return min(block[-1] * dtype.itemsize, SWIZZLE_BYTES)


def looked_up(operand: Value, row: Axis) -> list[Load]:
    """Its loads whose addresses are themselves loaded, row by row."""

    def loads(roots: Iterable[Value]) -> list[Load]:
        return [x for x in walk(roots) if isinstance(x, Load) and row in x.axes]

    return [x for x in loads([operand]) if loads(x.indices)]


class Dimension(NamedTuple):
    at: Value
    size: int
    stride: int


@dataclass(frozen=True)
class Rows:
    """Its elements lie along `row` and `d`, and are zero where `condition` is false."""

    access: Load | Store
    row: Axis
    d: Axis
    condition: Value = TRUE

    @classmethod
    def of(cls, operand: Value, row: Axis, d: Axis) -> Self:
        conditions = []
        while isinstance(operand, Pointwise) and operand.op is Op.SELECT:
            condition, operand, other = operand.args
            if not is_constant(other, 0):
                raise DeclinedError("an operand is selected from two tensors")
            conditions.append(condition)
        if not isinstance(operand, Load):
            raise DeclinedError("an operand is converted as it is read")
        return cls(operand, row, d, all_of(conditions))

    @property
    def vector(self) -> int:
        """How many elements are copied as one."""
        return VECTOR_BYTES // self.access.buffer.dtype.itemsize

    @cached_property
    def is_live(self) -> Value:
        return simplify(self.condition & self.access.mask)

    @cached_property
    def start(self) -> Value | None:
        """Of a ragged tensor's sequence, in vectors."""
        is_ragged = self.access.buffer.is_ragged
        return simplify(self.access.indices[0]) // self.vector if is_ragged else None

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """Those that lead to a row, but for a ragged tensor's start."""
        buffer = self.access.buffer
        every = map(Dimension, map(simplify, self.access.indices), buffer.shape, buffer.strides)
        own = [x for x in list(every)[buffer.is_ragged :] if x.at is not ZERO]
        if [(x.at, x.stride) for x in own if self.d in x.at.axes] != [(self.d, 1)]:
            raise self.declined("are not contiguous")
        leading = [x for x in own if x.at is not self.d]
        if buffer.alignment < VECTOR_BYTES or any(x.stride % self.vector for x in leading):
            raise self.declined("are not 16 bytes apart")
        return leading

    def declined(self, reason: str) -> DeclinedError:
        return DeclinedError(f"the rows of tensor {self.access.buffer.name!r} {reason}")
