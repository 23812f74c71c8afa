"""Lowers a valid, inferred graph to primitives. Nothing later knows that a composite existed."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property, partial

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.attention import ROWS, AttentionNode, Sdpa, SdpaBackward
from sdpa_graph.nodes.block_scales import DequantizeNode, QuantizeNode
from sdpa_graph.nodes.checks import Check
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.graph import Graph, Packing
from sdpa_graph.nodes.int8_attention import SdpaInt8, SdpaInt8Backward
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.primitives import Fill, Input, Program, Ragged, broadcast_to
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ONE, Parameter, Value, cast, constant, maximum, walk
from sdpa_graph.passes.expand import attention, int8_attention
from sdpa_graph.passes.expand.block_scales import expand_block_scales, without_block_scales
from sdpa_graph.passes.expand.operations import expand_operation
from sdpa_graph.passes.expand.placement import Placement, within_buffers
from sdpa_graph.passes.expand.scores import Scores
from sdpa_graph.passes.expand.sequences import Sequences
from sdpa_graph.passes.infer import port_dims
from sdpa_graph.passes.ragged import Extent, Extents, StatedExtent


def expand(graph: Graph) -> Program:
    return _Expansion(graph).run()


class _Expansion:
    """The nodes of a callback wait until its attention node has made their arguments."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._stored = tuple(tensor.stored for tensor in graph.tensors)
        self._values: dict[int, Value] = {}
        self._origins: dict[Value, str] = {}
        self._waiting: dict[AttentionNode, list[Node]] = defaultdict(list)
        self._steps: dict[ExpandedNode, list[Value]] = {}
        self._sequences: dict[AttentionNode, Sequences] = {}
        self._extents = Extents(graph)

    def run(self) -> Program:
        graph = self._graph
        for node in graph.ordered_nodes:
            if graph.scoped.keys().isdisjoint(node.outputs.values()):
                self._expand(node)
                continue
            suppliers = {graph.suppliers[at] for at in graph.scoped[node.outputs["output"]]}
            if len(suppliers) == 1:  # or else no callback may return it
                self._waiting[suppliers.pop()].append(node)
        outputs = {position: self._values[position] for position in graph.outputs}
        placements = self._placements
        lengths = {position: self._lengths(position) for position in placements}
        if not any(isinstance(value, Check) for value in walk(outputs.values())):
            lengths, outputs = within_buffers(
                placements, lengths, outputs, self._origins, self._extents.reaches_next_start
            )
        ragged = {at: Ragged(x.start, lengths[at], x.capacity) for at, x in placements.items()}
        packed = graph.packings.items()
        fills = {at: self._fill(placements[at], each) for at, each in packed if at in outputs}
        return Program(self._stored, outputs, self._origins, ragged, fills)

    def _value(self, position: int) -> Value:
        if position in self._values:
            return self._values[position]
        tensor = self._stored[position]
        if tensor.value is None:
            return Input(position, tensor.dim, tensor.data_type)
        if tensor.scalar_type is ScalarType.RUNTIME_PARAM:
            scalar: Value = Parameter(tensor.name or "scalar", tensor.value, tensor.data_type)
        else:
            scalar = constant(tensor.value, tensor.data_type)
        return broadcast_to(scalar, tensor.dim)

    def _ports(self, node: Node) -> dict[str, Value]:
        """All but those that lie inside the node's own callbacks."""
        hidden = self._graph.scoped if isinstance(node, AttentionNode) else {}
        return {port: self._value(at) for port, at in node.inputs.items() if at not in hidden}

    def _expand(self, node: Node) -> None:
        results: Mapping[str, Value]
        if isinstance(node, AttentionNode):
            dims = port_dims(node, self._graph.tensors)
            sequences = self._sequences_of(node, node.score_shape(dims))
            ports = without_block_scales(sequences)
            given = node, ports, dims, sequences, partial(self._call, node)
            if isinstance(node, SdpaInt8):
                results = int8_attention.forward(node, int8_attention.Int8Scores(*given))
            elif isinstance(node, SdpaInt8Backward):
                results = int8_attention.backward(node, int8_attention.Int8Scores(*given))
            elif isinstance(node, Sdpa):
                results = attention.forward(node, Scores(*given))
            else:
                assert isinstance(node, SdpaBackward)
                results = attention.backward(node, Scores(*given))
        elif isinstance(node, ExpandedNode):
            results = self._replay(node)
        elif isinstance(node, QuantizeNode | DequantizeNode):
            results = expand_block_scales(node, self._graph.tensors, self._ports(node))
        else:
            results = {"output": expand_operation(self._graph, node, self._ports(node))}
        for port, position in node.outputs.items():
            self._define(position, results[port], node)

    def _replay(self, node: ExpandedNode) -> dict[str, Value]:
        ports, values = self._ports(node), self._steps.setdefault(node, [])
        for step in node.steps:
            values.append(step.build([values[operand] for operand in step.operands], ports))
            if step.operands:
                self._origins.setdefault(values[-1], step.origin)
        return {port: values[number] for port, number in node.results.items()}

    def _define(self, position: int, value: Value, node: Node) -> None:
        tensor = self._stored[position]
        self._values[position] = broadcast_to(cast(value, tensor.data_type), tensor.dim)
        if record := provenance.current():
            record.tensors[position] = self._values[position]
        for part in walk([self._values[position]], stop=self._origins.__contains__):
            if part.operands:
                self._origins.setdefault(part, node.name)

    def _call(self, node: AttentionNode, callback: str, **arguments: Value) -> Value:
        """The result of one of the node's callbacks."""
        for port, value in arguments.items():
            if port in node.inputs:
                self._define(node.inputs[port], value, node)
        for inner in self._waiting.pop(node, ()):
            if self._graph.scoped[inner.outputs["output"]] <= self._values.keys():
                self._expand(inner)
            else:
                self._waiting[node].append(inner)
        return self._value(node.inputs[callback])

    @cached_property
    def _placements(self) -> dict[int, Placement]:
        graph = self._graph
        return {
            position: Placement(graph, position, self._value(offsets))
            for position in (*graph.inputs, *graph.outputs)
            if (offsets := graph.tensors[position].ragged_offset) is not None
        }

    def _sequences_of(self, node: AttentionNode, shape: Shape) -> Sequences:
        ragged = []
        for position, placement in self._placements.items():
            extents = self._extents.of(position)
            if own := [x for x in extents if isinstance(x, Extent) and x.node is node]:
                ragged.append((placement, own))
        self._sequences[node] = Sequences(self._graph, node, self._ports(node), shape, ragged)
        return self._sequences[node]

    def _lengths(self, position: int) -> dict[int, Value]:
        if self._extents.reaches_next_start(position):
            return {ROWS: self._placements[position].rows_to_next_start()}
        lengths: dict[int, Value] = {}
        for extent in self._extents.of(position):
            if isinstance(extent, StatedExtent):
                length = self._steps[extent.node][extent.step]
            else:
                length = self._sequences[extent.node].entries(extent)
            # A tensor that serves as both queries and keys holds the longer of the two.
            other = lengths.setdefault(extent.axis, length)
            if other is not length:
                lengths[extent.axis] = maximum(other, length)
        return lengths

    def _fill(self, placement: Placement, packing: Packing) -> Fill:
        check: Value | None = broadcast_to(ONE, (1, 1, 1, 1))
        for extent in self._extents.of(placement.position)[:1]:
            assert isinstance(extent, Extent)
            check = self._sequences[extent.node].check
        assert check is not None
        covered = None if packing.has_gaps else placement.spanned_rows()
        return Fill(packing.rows, packing.fill, check, covered)
