"""The tensor that users hold: a mutable view of one declaration in a graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self, TypeAlias

from sdpa_graph.frontend.arguments import (
    AnyDataType,
    as_data_type,
    as_flag,
    as_int,
    as_ints,
    as_member,
    as_name,
    refusal,
)
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import REORDERINGS, TensorReordering
from sdpa_graph.nodes.operations import MatmulNode
from sdpa_graph.nodes.operations import PointwiseMode as Mode
from sdpa_graph.nodes.tensor import Tensor

if TYPE_CHECKING:
    from sdpa_graph.frontend.building.builder import Builder

Operand: TypeAlias = "GraphTensor | float"

UNSET_UID = -1

_ROLES = ("the first operand", "the second operand", "the mask")


def as_uid(uid: object) -> int | None:
    number = UNSET_UID if uid is None else as_int(uid, "uid")
    return None if number == UNSET_UID else number


def as_reordering(reordering_type: object) -> TensorReordering:
    reordering = as_member(reordering_type, TensorReordering, "reordering_type")
    if reordering not in REORDERINGS:
        raise refusal("tensor", f"reordering_type {reordering.name}")
    return reordering


class GraphTensor:
    """Made by a graph's methods, and hashed by identity. Setters return the tensor itself.

    Operators add the nodes that the graph's methods would. `==` and `!=` compare identity, because
    tensors are dictionary keys.
    """

    # Makes `numpy_scalar * tensor` call `__rmul__`.
    __array_ufunc__ = None
    # Or Python would iterate by indexing, which has no end.
    __iter__ = None

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __copy__(self) -> Self:
        """Its graph knows it by identity."""
        return self

    @property
    def _declared(self) -> Tensor:
        return self._builder.declaration(self)

    @property
    def _inferred(self) -> Tensor:
        return self._builder.inferred.tensors[self._builder.position_of(self)]

    @property
    def _settled(self) -> Tensor:
        """Types and uids depend on setters that may yet be called, so they wait for `validate`."""
        return self._inferred if self._builder.is_validated else self._declared

    def _set(self, **fields: object) -> Self:
        self._builder.update(self, **fields)
        return self

    def _apply(self, mode: Mode, *operands: Operand) -> GraphTensor:
        return self._builder.pointwise(mode, dict(zip(_ROLES, operands, strict=False)))

    def __repr__(self) -> str:
        return (
            f"tensor(name={self.get_name()!r}, dim={self.get_dim()}, stride={self.get_stride()}, "
            f"data_type={self.get_data_type()}, is_virtual={self.get_is_virtual()})"
        )

    def get_name(self) -> str:
        return self._declared.name

    def set_name(self, name: str) -> Self:
        return self._set(name=as_name(name))

    def get_data_type(self) -> DataType:
        return self._settled.data_type

    def set_data_type(self, data_type: AnyDataType) -> Self:
        return self._set(data_type=as_data_type(data_type, "data_type"))

    def get_dim(self) -> list[int]:
        return list(self._declared.dim or self._inferred.dim)

    def set_dim(self, dim: Iterable[int]) -> Self:
        return self._set(dim=as_ints(dim, "dim"))

    def get_stride(self) -> list[int]:
        return list(self._declared.stride or self._inferred.stride)

    def set_stride(self, stride: Iterable[int]) -> Self:
        return self._set(stride=as_ints(stride, "stride"))

    def get_uid(self) -> int:
        uid = self._settled.uid
        return UNSET_UID if uid is None else uid

    def set_uid(self, uid: int) -> Self:
        return self._set(uid=as_uid(uid))

    def get_is_virtual(self) -> bool:
        return self._declared.is_virtual

    def set_is_virtual(self, is_virtual: bool) -> Self:
        return self._set(is_virtual=as_flag(is_virtual, "is_virtual"))

    def set_output(self, is_output: bool) -> Self:
        return self._set(is_virtual=not as_flag(is_output, "is_output"))

    def get_is_pass_by_value(self) -> bool:
        return self._declared.is_pass_by_value

    def set_is_pass_by_value(self, is_pass_by_value: bool) -> Self:
        return self._set(is_pass_by_value=as_flag(is_pass_by_value, "is_pass_by_value"))

    def get_alignment(self) -> int:
        return self._declared.alignment

    def set_alignment(self, alignment: int) -> Self:
        return self._set(alignment=as_int(alignment, "alignment"))

    def get_reordering_type(self) -> TensorReordering:
        return self._declared.reordering_type

    def set_reordering_type(self, reordering_type: TensorReordering) -> Self:
        return self._set(reordering_type=as_reordering(reordering_type))

    def set_ragged_offset(self, ragged_offset: GraphTensor | None) -> Self:
        """Sequence b then starts `ragged_offset[b]` elements into the buffer."""
        return self._set(ragged_offset=self._builder.offsets_position(ragged_offset))

    def set_ragged_offset_multiplier(self, multiplier: int) -> Self:
        return self._set(ragged_offset_multiplier=as_int(multiplier, "ragged_offset_multiplier"))

    def __bool__(self) -> bool:
        raise TypeError(
            "a graph's tensor has no truth value: use &, | and ~ for and, or and not, "
            "binary_select for if, and `is None` to see whether there is a tensor"
        )

    def __add__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.ADD, self, other)

    def __radd__(self, other: float) -> GraphTensor:
        return self._apply(Mode.ADD, other, self)

    def __sub__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.SUB, self, other)

    def __rsub__(self, other: float) -> GraphTensor:
        return self._apply(Mode.SUB, other, self)

    def __mul__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.MUL, self, other)

    def __rmul__(self, other: float) -> GraphTensor:
        return self._apply(Mode.MUL, other, self)

    def __truediv__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.DIV, self, other)

    def __rtruediv__(self, other: float) -> GraphTensor:
        return self._apply(Mode.DIV, other, self)

    def __floordiv__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.FLOOR_DIV, self, other)

    def __rfloordiv__(self, other: float) -> GraphTensor:
        return self._apply(Mode.FLOOR_DIV, other, self)

    def __getitem__(self, indices: Operand | tuple[Operand, ...]) -> GraphTensor:
        return self._builder.gather(self, indices if isinstance(indices, tuple) else (indices,))

    def __mod__(self, other: Operand) -> GraphTensor:
        return self._floored_remainder(self, other)

    def __rmod__(self, other: float) -> GraphTensor:
        return self._floored_remainder(other, self)

    def __pow__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.POW, self, other)

    def __rpow__(self, other: float) -> GraphTensor:
        return self._apply(Mode.POW, other, self)

    def __matmul__(self, other: GraphTensor) -> GraphTensor:
        return self._builder.add_node(MatmulNode, {"A": self, "B": other})["output"]

    def __neg__(self) -> GraphTensor:
        return self._apply(Mode.NEG, self)

    def __abs__(self) -> GraphTensor:
        return self._apply(Mode.ABS, self)

    def __lt__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_LT, self, other)

    def __le__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_LE, self, other)

    def __gt__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_GT, self, other)

    def __ge__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.CMP_GE, self, other)

    def __and__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.LOGICAL_AND, self, other)

    def __rand__(self, other: float) -> GraphTensor:
        return self._apply(Mode.LOGICAL_AND, other, self)

    def __or__(self, other: Operand) -> GraphTensor:
        return self._apply(Mode.LOGICAL_OR, self, other)

    def __ror__(self, other: float) -> GraphTensor:
        return self._apply(Mode.LOGICAL_OR, other, self)

    def __invert__(self) -> GraphTensor:
        return self._apply(Mode.LOGICAL_NOT, self)

    def _floored_remainder(self, dividend: Operand, divisor: Operand) -> GraphTensor:
        """Python's remainder has the divisor's sign, where `mod` gives it the dividend's."""
        divisor = self._builder.operand(divisor, "the divisor")
        remainder = self._apply(Mode.MOD, dividend, divisor)
        signs_differ = (remainder < 0) & (divisor > 0) | (remainder > 0) & (divisor < 0)
        return self._apply(Mode.BINARY_SELECT, remainder + divisor, remainder, signs_differ)


def inferred_declaration(tensor: GraphTensor) -> Tensor:
    """For a tensor whose graph is not at hand."""
    return tensor._inferred  # noqa: SLF001
