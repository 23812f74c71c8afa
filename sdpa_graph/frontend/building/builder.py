"""The declarations of a graph under construction."""

import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

from sdpa_graph.frontend.arguments import NOT_SET, as_data_type, as_float, as_name, wrong_type
from sdpa_graph.frontend.building.inputs import scalar_declaration
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.source import user_line
from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import GatherNode, IndexNode, Node, PointwiseMode, PointwiseNode
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.passes.infer import infer
from sdpa_graph.passes.validate.structure import structure_problems


class Builder:
    """Adds to the graph that it starts from. Each tensor has a view, which users hold."""

    def __init__(self, start: Graph) -> None:
        self._start = start
        self._tensors, self._nodes = list(start.tensors), list(start.nodes)
        self.views = [GraphTensor(self) for _ in start.tensors]
        self._positions = {view: position for position, view in enumerate(self.views)}
        self.is_validated = False

    @cached_property
    def graph(self) -> Graph:
        """The same object until the next change."""
        return replace(self._start, tensors=tuple(self._tensors), nodes=tuple(self._nodes))

    @cached_property
    def inferred(self) -> Graph:
        return self.graph if any(structure_problems(self.graph)) else infer(self.graph)

    def _changed(self) -> None:
        vars(self).pop("graph", None)
        vars(self).pop("inferred", None)
        self.is_validated = False

    @contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """A call that fails halfway leaves the graph as it was."""
        tensors, nodes = list(self._tensors), list(self._nodes)
        try:
            yield
        except BaseException:
            self._tensors, self._nodes = tensors, nodes
            while len(self.views) > len(tensors):
                del self._positions[self.views.pop()]
            self._changed()
            raise

    def owns(self, tensor: GraphTensor) -> bool:
        return tensor in self._positions

    def position_of(self, tensor: object, argument: str = "the tensor") -> int:
        if not isinstance(tensor, GraphTensor):
            raise wrong_type(argument, "a tensor from graph.tensor or graph.tensor_like", tensor)
        if not self.owns(tensor):
            raise ValueError(
                f"{argument} belongs to another graph: declare it here with tensor_like"
            )
        return self._positions[tensor]

    def offsets_position(self, offsets: object) -> int | None:
        return None if offsets is None else self.position_of(offsets, "ragged_offset")

    def declaration(self, tensor: GraphTensor) -> Tensor:
        return self._tensors[self.position_of(tensor)]

    def add_tensor(self, declaration: Tensor) -> GraphTensor:
        view = GraphTensor(self)
        self._positions[view] = len(self.views)
        self.views.append(view)
        self._tensors.append(replace(declaration, source=user_line()))
        self._changed()
        return view

    def update(self, tensor: GraphTensor, **fields: Any) -> None:
        position = self.position_of(tensor)
        updated = replace(self._tensors[position], **fields)
        if updated != self._tensors[position]:
            self._tensors[position] = updated
            self._changed()

    def operand(self, operand: object, argument: str) -> GraphTensor:
        """A number becomes a scalar of the graph."""
        if isinstance(operand, numbers.Real):
            return self.add_tensor(scalar_declaration(cast(float, operand)))
        return self.views[self.position_of(operand, argument)]

    def add_node(
        self,
        kind: type[Node],
        inputs: Mapping[str, object],
        compute_data_type: object = NOT_SET,
        name: object = "",
        *,
        method: str = "",
        result_ports: Iterable[str] = ("output",),
        declared_results: Mapping[str, object] | None = None,
        **fields: Any,
    ) -> dict[str, GraphTensor]:
        """Returns a new virtual tensor for each of `result_ports`."""
        positions = {port: self.position_of(x, port) for port, x in inputs.items()}
        declared = {port: self.position_of(x, port) for port, x in (declared_results or {}).items()}
        compute_type = as_data_type(compute_data_type, "compute_data_type")
        node_name = as_name(name) or f"{method or kind.KIND}.{len(self._nodes)}"
        results = {
            port: self.add_tensor(Tensor(name=f"{node_name}::{port}", is_virtual=True))
            for port in result_ports
        }
        node = kind(
            name=node_name,
            inputs=positions,
            outputs={port: self._positions[x] for port, x in results.items()} | declared,
            compute_data_type=compute_type,
            source=user_line(),
            **fields,
        )
        self._nodes.append(node)
        self._changed()
        return results

    def add_attention(
        self,
        kind: type[AttentionNode],
        inputs: Mapping[str, object],
        outputs: Mapping[str, object],
        callbacks: Mapping[str, Callable[..., object]],
        has_stats: bool,
        **fields: Any,
    ) -> dict[str, GraphTensor]:
        """All are keyed by port. `outputs` are the optional results, which the caller declares."""
        first, *others = kind.OUTPUTS
        ports = [first, *["Stats"] * has_stats, *others]
        node = len(self._nodes)
        with self._undone_on_error():
            results = self.add_node(
                kind, inputs, result_ports=ports, declared_results=outputs, **fields
            )
            for port, callback in callbacks.items():
                self._trace(node, port, callback)
        return results

    def _trace(self, node: int, port: str, callback: Callable[..., object]) -> None:
        """Lets a callback add its nodes, between tensors that the attention node holds."""
        argument = "dScore" if port == "score_mod_bprop" else "score"
        if argument not in self._nodes[node].inputs:
            name = f"{self._nodes[node].name}::{argument}"
            self._connect(node, argument, self.add_tensor(Tensor(name=name, is_virtual=True)))
        arguments = [self.views[self._nodes[node].inputs[argument]]]
        if port == "mask_mod":
            scores = {"input": arguments[0]}
            arguments = [self.add_node(IndexNode, scores, axis=n)["output"] for n in range(4)]
        self._connect(node, port, self.operand(callback(*arguments), f"{port}'s result"))

    def _connect(self, node: int, port: str, tensor: GraphTensor) -> None:
        inputs = {**self._nodes[node].inputs, port: self._positions[tensor]}
        self._nodes[node] = replace(self._nodes[node], inputs=inputs)
        self._changed()

    def pointwise(
        self,
        mode: PointwiseMode,
        operands: Mapping[str, object],
        compute_data_type: object = NOT_SET,
        name: object = "",
        method: str = "",
        **parameters: float | None,
    ) -> GraphTensor:
        """`operands` are keyed by the names that the caller knows them by."""
        given = {key: as_float(x, key) for key, x in parameters.items() if x is not None}
        tensors = [self.operand(operand, argument) for argument, operand in operands.items()]
        return self.add_node(
            PointwiseNode,
            dict(zip(mode.ports, tensors, strict=True)),
            compute_data_type,
            name,
            method=method or mode.method,
            mode=mode,
            parameters=given,
        )["output"]

    def gather(self, table: object, indices: Iterable[object], name: str = "") -> GraphTensor:
        with self._undone_on_error():
            inputs = {"input": table}
            inputs |= {f"index_{n}": self.operand(x, "each index") for n, x in enumerate(indices)}
            return self.add_node(GatherNode, inputs, name=name)["output"]
