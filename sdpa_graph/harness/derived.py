"""The inputs that take a run to make: a backward node's O and Stats, and FP8 scales."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import networkx as nx

from sdpa_graph.harness.launch import Engine
from sdpa_graph.harness.memory import Memory, attention_nodes, laid_out, shaped
from sdpa_graph.harness.samples import Use, uses_of
from sdpa_graph.nodes.attention import AttentionNode, Sdpa, SdpaBackward, SdpaFp8
from sdpa_graph.nodes.block_scales import MxAttention, SdpaMxfp8, SdpaMxfp8Backward
from sdpa_graph.nodes.dtypes import FLOAT, FP8_MAX, DataType
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.int8_attention import SdpaInt8, SdpaInt8Backward
from sdpa_graph.nodes.operations import Node, PointwiseMode, PointwiseNode
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.passes.infer import infer

_FORWARD_PORTS = {
    "o": "O",
    "o_f16": "O",
    "stats": "Stats",
    **{x: x for x in ("score_max", "score_sum_exp")},
}
_VIRTUAL_FLOAT = Tensor(data_type=FLOAT, is_virtual=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class _Mxfp8Forward(SdpaMxfp8):
    """As backward sees it: with dropout, and with V's blocks along the features."""

    SCALINGS = tuple(x for x in SdpaMxfp8Backward.SCALINGS if x.data in Sdpa.INPUTS)
    OPTIONAL_INPUTS = Sdpa.OPTIONAL_INPUTS


def derive(graph: Graph, memory: Memory, drawn: Collection[int], engine: Engine) -> None:
    """Overwrites buffers in `memory`, but only those at the `drawn` positions."""
    derivation = _Derivation(graph, memory, drawn, engine)
    for node in attention_nodes(graph):
        derivation.complete(node)


@dataclass
class _Derivation:
    graph: Graph
    memory: Memory
    drawn: Collection[int]
    engine: Engine

    @cached_property
    def uses(self) -> dict[int, list[Use]]:
        return uses_of(self.graph)

    def complete(self, node: AttentionNode) -> None:
        if isinstance(node, MxAttention):  # which has no scale to calibrate
            if isinstance(node, SdpaMxfp8Backward):
                self._run_forward(node)
            return
        if node.IS_FP8:
            # A weight is at most 1, and the rest leaves room for dropout's scale.
            self._set_scale(node, "s", self._dtype(node.inputs["q"]), amax=2.0)
        if isinstance(node, SdpaBackward):
            self._run_forward(node)
        if node.IS_FP8 and isinstance(node, SdpaBackward):
            # First, because the gradients' own amaxes depend on how dP is rounded.
            self._calibrate(self.graph, node, node, {"dP": node.inputs["dO"]})
        if node.IS_FP8:
            ports = {"o": "O"} if isinstance(node, Sdpa) else {x: x for x in ("dQ", "dK", "dV")}
            results = {name: node.outputs[port] for name, port in ports.items()}
            # A node that reads a result could not be told its scale.
            unread = {name: at for name, at in results.items() if not self.uses[at]}
            self._calibrate(self.graph, node, node, unread)

    def _dtype(self, position: int) -> DataType:
        return self.graph.tensors[position].data_type

    def _is_free(self, node: Node, port: str) -> bool:
        """Whether the tensor on a port was drawn, and serves no other purpose."""
        position = node.inputs[port]
        uses = {use for _, use in self.uses[position]}
        return position in self.drawn and uses <= {port}

    def _run_forward(self, node: SdpaBackward) -> None:
        wanted = [port for port in _saved_ports(node) if self._is_free(node, port)]
        if not wanted:
            return
        graph, forward = _forward_of(self.graph, node)
        if node.IS_FP8 and "o" in wanted:
            self._calibrate(graph, forward, node, {"o": node.inputs["o"]})
        results = {node.inputs[port]: forward.outputs[_FORWARD_PORTS[port]] for port in wanted}
        outputs = self.engine.run(_computing(graph, forward, results.values()), self.memory)
        self.memory |= {position: outputs[result] for position, result in results.items()}

    def _calibrate(self, graph: Graph, measured: Node, scaled: Node, like: dict[str, int]) -> None:
        """Sets the named scales of one node from the amaxes of another, for the types `like`."""
        types = {name: self._dtype(at) for name, at in like.items() if self._dtype(at) in FP8_MAX}
        amaxes = {name: measured.outputs[f"amax_{name}"] for name in types}
        outputs = {}
        if any(self._is_free(scaled, port) for name in types for port in _pair(scaled, name)):
            outputs = self.engine.run(_computing(graph, measured, amaxes.values()), self.memory)
        for name, position in amaxes.items():
            if position in outputs:
                self._set_scale(scaled, name, types[name], outputs[position].max().item())

    def _set_scale(self, node: Node, name: str, dtype: DataType, amax: float) -> None:
        """A scale and its descale stay reciprocal: if one is fixed, the other follows it."""
        ports = _pair(node, name)
        free = [port for port in ports if self._is_free(node, port)]
        if free == ports and dtype in FP8_MAX and 0 < amax < math.inf:
            scale = 2.0 ** math.floor(math.log2(FP8_MAX[dtype] / amax))
            for port in ports:
                self.memory[node.inputs[port]].fill_(1 / scale if port[0] == "d" else scale)
        elif free and free != ports:
            own, fixed = (node.inputs[port] for port in sorted(ports, key=lambda p: p not in free))
            tensors = self.graph.tensors
            if fixed in self.memory and tensors[fixed].dim == tensors[own].dim:
                reciprocal = 1 / shaped(self.memory[fixed], tensors[fixed])
                self.memory[own] = laid_out(reciprocal, tensors[own])


def _saved_ports(node: SdpaBackward) -> list[str]:
    """Those that take a forward node's results."""
    return [port for port in _FORWARD_PORTS if port in node.inputs]


def _pair(node: Node, name: str) -> list[str]:
    return [port for port in (f"scale_{name}", f"descale_{name}") if port in node.inputs]


def _options(node: AttentionNode) -> dict[str, Any]:
    return {field.name: getattr(node, field.name) for field in fields(AttentionNode)}


def _forward_of(graph: Graph, backward: SdpaBackward) -> tuple[Graph, Sdpa]:
    """The graph with a forward node, of the same options, in place of a backward one."""
    kind: type[Sdpa] = SdpaFp8 if backward.IS_FP8 else Sdpa
    if isinstance(backward, SdpaInt8Backward):
        kind = SdpaInt8
    elif isinstance(backward, SdpaMxfp8Backward):
        kind = _Mxfp8Forward
    tensors, nodes = list(graph.tensors), [node for node in graph.nodes if node is not backward]

    def add_tensor(like: Tensor) -> int:
        tensors.append(replace(like, uid=None, is_pass_by_value=False, value=None))
        return len(tensors) - 1

    ports = {*kind.INPUTS, *kind.OPTIONAL_INPUTS}
    inputs = {port: at for port, at in backward.inputs.items() if port in ports}
    saved = {_FORWARD_PORTS[port]: backward.inputs[port] for port in _saved_ports(backward)}
    outputs = {port: add_tensor(tensors[at]) for port, at in saved.items()}
    outputs |= {x: add_tensor(_VIRTUAL_FLOAT) for x in kind.OUTPUTS if x.startswith("amax_")}
    if kind is SdpaFp8:
        inputs["scale_o"] = add_tensor(_VIRTUAL_FLOAT)
        reciprocal = PointwiseNode(
            name="scale_o",
            inputs={"in_0": backward.inputs["descale_o"]},
            outputs={"output": inputs["scale_o"]},
            mode=PointwiseMode.RECIPROCAL,
            parameters={},
        )
        nodes.append(reciprocal)
    forward = replace(kind(**_options(backward)), inputs=inputs, outputs=outputs)
    return replace(graph, tensors=tuple(tensors), nodes=(*nodes, forward)), forward


def _computing(graph: Graph, node: Node, results: Collection[int]) -> Graph:
    """The part of a graph that a node needs, with `results` among its outputs."""
    needed = nx.ancestors(graph.dependencies, node) | {node}
    tensors = list(graph.tensors)
    for position in {*results, node.outputs[node.OUTPUTS[0]]}:
        tensors[position] = replace(tensors[position], is_virtual=False)
    nodes = tuple(each for each in graph.nodes if each in needed)
    return infer(replace(graph, tensors=tuple(tensors), nodes=nodes))
