"""The declarations of a graph under construction, and the methods that declare tensors."""

from __future__ import annotations

import math
import numbers
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.dlpack import read_dlpack
from sdpa_graph.frontend.arguments import (
    as_data_type,
    as_flag,
    as_float,
    as_int,
    as_ints,
    as_member,
    as_name,
    refuse,
    wrong_type,
)
from sdpa_graph.frontend.building.tensor import UNSET_UID, GraphTensor, as_uid
from sdpa_graph.frontend.enums import TensorReordering
from sdpa_graph.frontend.source import user_line
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.errors import cudnnGraphNotSupportedError
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import GatherNode, MatmulNode, Node, PointwiseMode, PointwiseNode
from sdpa_graph.nodes.sizes import Size
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.passes.infer import infer
from sdpa_graph.passes.validate.structure import structure_problems
from sdpa_graph.passes.validate.tensors import SCALAR_TYPES

if TYPE_CHECKING:
    import torch

AnyDataType: TypeAlias = "DataType | torch.dtype"

NOT_SET = DataType.NOT_SET


class Builder:
    def _start_from(self, graph: Graph) -> None:
        self._header = replace(graph, tensors=(), nodes=())
        self._tensors = list(graph.tensors)
        self._nodes = list(graph.nodes)
        self._views = [GraphTensor(self, position) for position in range(len(graph.tensors))]
        self._changed()

    def _changed(self) -> None:
        """Forgets all that was derived from the declarations."""
        self._inference: Graph | None = None
        self._is_validated = False

    def _declared(self) -> Graph:
        return replace(self._header, tensors=tuple(self._tensors), nodes=tuple(self._nodes))

    def _inferred(self) -> Graph:
        if self._inference is None:
            graph = self._declared()
            self._inference = graph if any(structure_problems(graph)) else infer(graph)
        return self._inference

    def tensor(
        self,
        dim: Iterable[int],
        stride: Iterable[int] | None = None,
        data_type: AnyDataType = NOT_SET,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: GraphTensor | None = None,
        reordering_type: TensorReordering = TensorReordering.NONE,
        name: str = "",
        uid: int | None = UNSET_UID,
        ragged_offset_multiplier: int = 1,
    ) -> GraphTensor:
        """Declares an input. Strides count elements, and are row-major if left out."""
        as_member(reordering_type, TensorReordering, "reordering_type")
        refuse("tensor", {"reordering_type": reordering_type is not TensorReordering.NONE})
        declaration = Tensor(
            name=as_name(name),
            dim=as_ints(dim, "dim"),
            stride=() if stride is None else as_ints(stride, "stride"),
            data_type=as_data_type(data_type, "data_type"),
            uid=as_uid(uid),
            is_virtual=as_flag(is_virtual, "is_virtual"),
            is_pass_by_value=as_flag(is_pass_by_value, "is_pass_by_value"),
            ragged_offset=self._offsets_position(ragged_offset),
            ragged_offset_multiplier=as_int(ragged_offset_multiplier, "ragged_offset_multiplier"),
        )
        return self._add_tensor(declaration)

    def tensor_like(
        self, template: object, name: str = "", is_virtual: bool = False
    ) -> GraphTensor:
        """Declares an input like a torch tensor, a DLPack array or a tensor of any graph.

        One FLOAT, INT32 or INT64 element on the CPU is passed by value.
        """
        own: dict[str, Any] = {
            "name": as_name(name),
            "is_virtual": as_flag(is_virtual, "is_virtual"),
        }
        return self._add_tensor(replace(_declaration_like(template), **own))

    def tensor_scalar(
        self, value: float, scalar_type: ScalarType = ScalarType.COMPILE_TIME_CONST, name: str = ""
    ) -> GraphTensor:
        """Embeds a number, which needs no buffer. A RUNTIME_PARAM is not compiled into kernels."""
        as_member(scalar_type, ScalarType, "scalar_type")
        if isinstance(value, numbers.Integral | Size):
            value = as_int(value + 0, "value")  # a bool counts as 0 or 1
            data_type = DataType.INT32 if -(2**31) <= value < 2**31 else DataType.INT64
        else:
            value, data_type = as_float(value, "value"), DataType.FLOAT
        declaration = Tensor(
            name=as_name(name),
            dim=(1,),
            stride=(1,),
            data_type=data_type,
            is_pass_by_value=True,
            value=value,
            scalar_type=scalar_type,
        )
        return self._add_tensor(declaration)

    def query_tensor_attributes_of_uid(self, uid: int) -> GraphTensor:
        uid = as_int(uid, "uid")
        for view, tensor in zip(self._views, self._inferred().tensors, strict=True):
            if tensor.uid == uid:
                return view
        raise ValueError(f"graph {self._header.name!r} has no tensor with uid {uid}")

    def _add_tensor(self, declaration: Tensor) -> GraphTensor:
        self._views.append(GraphTensor(self, len(self._tensors)))
        self._tensors.append(replace(declaration, source=user_line()))
        self._changed()
        return self._views[-1]

    def _update_tensor(self, position: int, properties: Mapping[str, Any]) -> None:
        updated = replace(self._tensors[position], **properties)
        if updated != self._tensors[position]:
            self._tensors[position] = updated
            self._changed()

    def _position_of(self, tensor: object, argument: str) -> int:
        if not isinstance(tensor, GraphTensor):
            raise wrong_type(argument, "a tensor from graph.tensor or graph.tensor_like", tensor)
        if tensor._graph is not self:
            raise ValueError(
                f"{argument} belongs to another graph: declare it here with tensor_like"
            )
        return tensor._position

    def _offsets_position(self, offsets: object) -> int | None:
        return None if offsets is None else self._position_of(offsets, "ragged_offset")

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """A call that fails halfway leaves the graph as it was."""
        tensors, nodes = list(self._tensors), list(self._nodes)
        try:
            yield
        except BaseException:
            self._tensors, self._nodes = tensors, nodes
            for orphan in self._views[len(tensors) :]:
                orphan._graph = Builder()
            del self._views[len(tensors) :]
            self._changed()
            raise

    def _add_node(
        self,
        kind: type[Node],
        method: str,
        inputs: Mapping[str, object],
        compute_data_type: object,
        name: object,
        result_ports: Iterable[str] = ("output",),
        declared_results: Mapping[str, object] | None = None,
        **fields: Any,
    ) -> dict[str, GraphTensor]:
        positions = {port: self._position_of(tensor, port) for port, tensor in inputs.items()}
        declared = {
            port: self._position_of(x, port) for port, x in (declared_results or {}).items()
        }
        compute_type = as_data_type(compute_data_type, "compute_data_type")
        node_name = as_name(name) or f"{method}.{len(self._nodes)}"
        results = {
            port: self._add_tensor(Tensor(name=f"{node_name}::{port}", is_virtual=True))
            for port in result_ports
        }
        node = kind(
            name=node_name,
            inputs=positions,
            outputs={port: result._position for port, result in results.items()} | declared,
            compute_data_type=compute_type,
            source=user_line(),
            **fields,
        )
        self._nodes.append(node)
        self._changed()
        return results

    def _pointwise(
        self,
        mode: PointwiseMode,
        operands: Mapping[str, object],
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
        method: str = "",
        **parameters: float | None,
    ) -> GraphTensor:
        """`operands` are keyed by the names that the caller knows them by."""
        given = {key: as_float(x, key) for key, x in parameters.items() if x is not None}
        tensors = [self._operand(operand, argument) for argument, operand in operands.items()]
        inputs = dict(zip(mode.ports, tensors, strict=True))
        method = method or mode.method
        return self._add_node(
            PointwiseNode, method, inputs, compute_data_type, name, mode=mode, parameters=given
        )["output"]

    def _operand(self, operand: Any, argument: str) -> GraphTensor:
        if isinstance(operand, numbers.Real):
            return self.tensor_scalar(cast(float, operand))
        return self._views[self._position_of(operand, argument)]

    def _gather(self, table: object, indices: Iterable[object], name: str = "") -> GraphTensor:
        with self._undone_on_error():
            inputs = {"input": table}
            inputs |= {f"index_{n}": self._operand(x, "each index") for n, x in enumerate(indices)}
            return self._add_node(GatherNode, GatherNode.KIND, inputs, NOT_SET, name)["output"]

    def _matmul(
        self, left: object, right: object, compute_data_type: AnyDataType = NOT_SET, name: str = ""
    ) -> GraphTensor:
        operands = {"A": left, "B": right}
        return self._add_node(MatmulNode, "matmul", operands, compute_data_type, name)["output"]


def _declaration_like(template: Any) -> Tensor:
    if isinstance(template, GraphTensor):
        model = template._inferred
        return Tensor(
            dim=model.dim,
            stride=model.stride,
            data_type=model.data_type,
            is_pass_by_value=model.is_pass_by_value,
        )
    torch = sys.modules.get("torch")
    if torch and isinstance(template, torch.Tensor):
        dim, stride, on_host = tuple(template.shape), template.stride(), template.is_cpu
        data_type = as_data_type(template.dtype, "the template's dtype")
    elif hasattr(template, "__dlpack__"):
        array = read_dlpack(template)
        if array.data_type is None:
            raise cudnnGraphNotSupportedError("the template's element type has no data_type")
        dim, stride, data_type = array.dim, array.stride, array.data_type
        on_host = array.device == CPU
    else:
        raise wrong_type("template", "a torch tensor, a DLPack array or a graph's tensor", template)
    return Tensor(
        dim=dim or (1,),
        stride=stride or (1,),
        data_type=data_type,
        is_pass_by_value=on_host and math.prod(dim) == 1 and data_type in SCALAR_TYPES,
    )
