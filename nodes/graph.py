"""The declared graph: what a user builds, validates and saves."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import TYPE_CHECKING

from sdpa_graph.nodes.attention import CALLBACK_ARGUMENTS, SHAPING_PORTS, AttentionNode
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.tensor import Tensor

if TYPE_CHECKING:
    import networkx as nx

_LONGEST_PATH_SHOWN = 12


@dataclass(frozen=True)
class Packing:
    """A ragged tensor whose offsets count `rows` in all, and rise from sequence to sequence.

    An output has `fill` in the rows of no sequence. `bound_name` is the caller's word for its dim.
    """

    rows: int
    bound_name: str
    fill: float = 0.0
    has_gaps: bool = False  # a sequence may end before the next one starts


@dataclass(frozen=True, eq=False)
class Graph:
    """Only the PyTorch layer gives `packings`, by position, and they are not saved."""

    name: str
    io_data_type: DataType
    intermediate_data_type: DataType
    compute_data_type: DataType
    tensors: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    packings: Mapping[int, Packing] = field(default_factory=dict)

    @cached_property
    def producers(self) -> dict[int, Node]:
        return {position: node for node in self.nodes for position in node.outputs.values()}

    @cached_property
    def suppliers(self) -> dict[int, AttentionNode]:
        """For each argument of a callback, the attention node that supplies it."""
        return {
            node.inputs[port]: node
            for node in self.nodes
            if isinstance(node, AttentionNode)
            for port in CALLBACK_ARGUMENTS
            if port in node.inputs
        }

    def _needs(self, node: Node) -> Iterator[int]:
        for position in node.inputs.values():
            yield position
            if supplier := self.suppliers.get(position):
                yield from (at for port, at in supplier.inputs.items() if port in SHAPING_PORTS)

    @cached_property
    def _predecessors(self) -> dict[int, list[int]]:
        """For each node, those whose results it reads. All are positions in `nodes`."""
        writers = {at: n for n, node in enumerate(self.nodes) for at in node.outputs.values()}
        return {
            number: [writers[at] for at in self._needs(node) if at in writers]
            for number, node in enumerate(self.nodes)
        }

    @cached_property
    def dependencies(self) -> "nx.DiGraph[Node]":
        """An edge runs from each node to the nodes that read its results."""
        import networkx as nx  # slow to import, so planning does without it

        edges: nx.DiGraph[Node] = nx.DiGraph()
        edges.add_nodes_from(self.nodes)
        for number, writers in self._predecessors.items():
            edges.add_edges_from((self.nodes[writer], self.nodes[number]) for writer in writers)
        return edges

    @cached_property
    def cycle(self) -> list[Node]:
        """Nodes that each feed the next, from the first declared back to it. Empty if none do."""
        try:
            TopologicalSorter(self._predecessors).prepare()
        except CycleError as error:
            ring: list[int] = error.args[1][:-1]
            first = ring.index(min(ring))
            return [self.nodes[number] for number in (*ring[first:], *ring[: first + 1])]
        return []

    @property
    def cycle_path(self) -> str:
        names = [repr(node.name) for node in self.cycle]
        if len(names) > _LONGEST_PATH_SHOWN:
            names[_LONGEST_PATH_SHOWN - 2 : -1] = ["..."]
        return " -> ".join(names)

    @cached_property
    def ordered_nodes(self) -> tuple[Node, ...]:
        """Producers before consumers, and otherwise as declared."""
        return tuple(self.nodes[number] for number in dependency_order(self._predecessors))

    @cached_property
    def scoped(self) -> dict[int, frozenset[int]]:
        """For each tensor that exists only inside a callback, the arguments that it comes from.

        Past the number that one node supplies, they are not all listed.
        """
        scoped = {position: frozenset({position}) for position in self.suppliers}
        for node in self.ordered_nodes:
            sources = [scoped[at] for at in node.inputs.values() if at in scoped]
            if sources and not isinstance(node, AttentionNode):
                arguments = sorted(frozenset().union(*sources))[: len(CALLBACK_ARGUMENTS) + 1]
                scoped |= dict.fromkeys(node.outputs.values(), frozenset(arguments))
        return scoped

    @cached_property
    def operands(self) -> frozenset[int]:
        """Tensors that a node reads."""
        return frozenset(position for node in self.nodes for position in node.inputs.values())

    @cached_property
    def inputs(self) -> tuple[int, ...]:
        """Tensors that a node reads and the caller supplies."""
        read = self.operands
        offsets = (self.tensors[position].ragged_offset for position in (*read, *self.outputs))
        supplied = read.union(at for at in offsets if at is not None) - self.producers.keys()
        return tuple(sorted(p for p in supplied if self.tensors[p].needs_buffer))

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        return tuple(sorted(p for p in self.producers if not self.tensors[p].is_virtual))

    def label(self, position: int) -> str:
        name = self.tensors[position].name
        return f"tensor {name!r}" if name else f"unnamed tensor #{position}"


def dependency_order(predecessors: Mapping[int, Iterable[int]]) -> Iterator[int]:
    """Each number after its predecessors, and otherwise the lowest first."""
    sorter = TopologicalSorter(predecessors)
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        for number in sorter.get_ready():
            heappush(ready, number)
        yield (lowest := heappop(ready))
        sorter.done(lowest)
