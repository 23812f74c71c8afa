"""The tensor that users hold: a mutable view of one declaration in a graph."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

from sdpa_graph.frontend.arguments import (
    as_data_type,
    as_flag,
    as_int,
    as_ints,
    as_member,
    as_name,
    refuse,
)
from sdpa_graph.frontend.building.operators import Operators
from sdpa_graph.frontend.enums import TensorReordering
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.tensor import Tensor

if TYPE_CHECKING:
    import torch

    from sdpa_graph.frontend.building.builder import Builder

UNSET_UID = -1


def as_uid(uid: object) -> int | None:
    number = UNSET_UID if uid is None else as_int(uid, "uid")
    return None if number == UNSET_UID else number


class GraphTensor(Operators):
    """Made by a graph's methods, and hashed by identity. Setters return the tensor itself."""

    def __init__(self, graph: Builder, position: int) -> None:
        self._graph = graph
        self._position = position

    @property
    def _declared(self) -> Tensor:
        return self._graph._tensors[self._position]

    @property
    def _inferred(self) -> Tensor:
        return self._graph._inferred().tensors[self._position]

    @property
    def _settled(self) -> Tensor:
        """Types and uids depend on setters that may yet be called, so they wait for `validate`."""
        return self._inferred if self._graph._is_validated else self._declared

    def _set(self, **properties: object) -> Self:
        self._graph._update_tensor(self._position, properties)
        return self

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

    def set_data_type(self, data_type: DataType | torch.dtype) -> Self:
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
        return TensorReordering.NONE

    def set_reordering_type(self, reordering_type: TensorReordering) -> Self:
        as_member(reordering_type, TensorReordering, "reordering_type")
        refuse("tensor", {"reordering_type": reordering_type is not TensorReordering.NONE})
        return self

    def set_ragged_offset(self, ragged_offset: GraphTensor | None) -> Self:
        """Sequence b then starts `ragged_offset[b]` elements into the buffer."""
        return self._set(ragged_offset=self._graph._offsets_position(ragged_offset))

    def set_ragged_offset_multiplier(self, multiplier: int) -> Self:
        return self._set(ragged_offset_multiplier=as_int(multiplier, "ragged_offset_multiplier"))
