"""Finds the lengths of a ragged tensor. They belong to a node, not to the tensor."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.attention import BATCH, COLUMNS, PAGE_TABLES, ROWS, STATISTICS, AttentionNode
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.int8_attention import ROW_PORTS
from sdpa_graph.nodes.operations import GatherNode, PointwiseNode, SliceNode

_QUERY_PORTS = ("q", "o", "dO", "stats", "dStats", "O", "dQ", *STATISTICS, *ROW_PORTS)
_KEY_PORTS = ("k", "v", "dK", "dV")
_SCORE_PORTS = ("bias", "dBias", "attn_mask", "dropout_mask", "rng_dump")


@dataclass(frozen=True)
class Extent:
    """Along `axis`, a tensor holds the node's queries ("q") or keys ("kv"), `per_entry` a time."""

    node: AttentionNode
    side: str
    axis: int = ROWS
    per_entry: int = 1

    @property
    def length_port(self) -> str | None:
        ports = f"seq_len_{self.side}", f"cu_seq_len_{self.side}"
        return next((port for port in ports if port in self.node.inputs), None)


@dataclass(frozen=True)
class StatedExtent:
    """Along `axis`, each sequence reaches as far as one of an expanded node's steps says."""

    node: ExpandedNode
    axis: int
    step: int


class Extents:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def of(self, position: int) -> list[Extent | StatedExtent]:
        """From the ports that the tensor is on, or else the nearest tensors that share its rows."""
        return [x for at in sorted(self._nearest.get(position, ())) for x in self._own[at]]

    def reaches_next_start(self, position: int) -> bool:
        """So a sequence does where no node could say otherwise, if its offsets count rows."""
        tensor = self._graph.tensors[position]
        counts_rows = tensor.stride[ROWS:][:1] == (tensor.ragged_offset_multiplier,)
        return counts_rows and not self.has_lengths

    @cached_property
    def has_lengths(self) -> bool:
        return any(isinstance(node, AttentionNode | ExpandedNode) for node in self._graph.nodes)

    @cached_property
    def _own(self) -> dict[int, list[Extent | StatedExtent]]:
        own: dict[int, list[Extent | StatedExtent]] = defaultdict(list)
        for node in self._graph.nodes:
            ports = {**node.inputs, **node.outputs}
            for port, position in ports.items():
                if isinstance(node, AttentionNode):
                    own[position] += self._on_port(node, port, position)
                elif isinstance(node, ExpandedNode):
                    own[position] += (StatedExtent(node, *x) for x in node.lengths.get(port, ()))
        return {position: found for position, found in own.items() if found}

    def _on_port(self, node: AttentionNode, port: str, position: int) -> Iterator[Extent]:
        dim = self._graph.tensors[position].dim
        original = port.removesuffix("_T").removesuffix("_f16")  # of a copy that is rounded anew
        if original in _QUERY_PORTS:
            yield Extent(node, "q")
        elif original in _KEY_PORTS and not node.is_paged(port):
            yield Extent(node, "kv")
        elif port in _SCORE_PORTS and len(dim) == 4:
            sides = {ROWS: "q", COLUMNS: "kv"}
            yield from (Extent(node, sides[axis], axis) for axis in sides if dim[axis] > 1)
        for operand, table in PAGE_TABLES.items():
            pages = self._graph.tensors[node.inputs[operand]].dim
            if port == table and len(pages) == 4:
                yield Extent(node, "kv", per_entry=pages[ROWS])

    @cached_property
    def _nearest(self) -> dict[int, frozenset[int]]:
        """For each tensor, the nearest ones with extents of their own: one search from them all."""
        sharing = self._sharing_rows()
        nearest = frontier = {position: frozenset({position}) for position in self._own}
        while frontier:
            reached: dict[int, frozenset[int]] = {}
            for position, sources in frontier.items():
                for other in sharing[position]:
                    if other not in nearest:
                        reached[other] = reached[other] | sources if other in reached else sources
            nearest |= reached
            frontier = reached
        return nearest

    def _sharing_rows(self) -> dict[int, set[int]]:
        sharing: dict[int, set[int]] = defaultdict(set)
        for node in self._graph.nodes:
            if isinstance(node, PointwiseNode | SliceNode | GatherNode):
                by_rows = defaultdict(set)
                for position in (*node.inputs.values(), *node.outputs.values()):
                    if len(dim := self._graph.tensors[position].dim) == 4:
                        by_rows[dim[BATCH], dim[ROWS]].add(position)
                for alike in by_rows.values():
                    for position in alike:
                        sharing[position] |= alike
        return sharing
