"""Finds the lengths of a ragged tensor. They belong to an attention node, not to the tensor."""

from collections.abc import Iterator
from dataclasses import dataclass

from sdpa_graph.nodes.attention import BATCH, COLUMNS, PAGE_TABLES, ROWS, AttentionNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import GatherNode, PointwiseNode, SliceNode

_QUERY_PORTS = ("q", "o", "dO", "stats", "dStats", "O", "Stats", "dQ", "score_max", "score_sum_exp")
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


def extents(graph: Graph, position: int) -> list[Extent]:
    """From the ports that the tensor is on, or else the nearest tensors that share its rows."""
    seen = nearest = {position}
    while nearest:
        if found := [extent for at in sorted(nearest) for extent in _own_extents(graph, at)]:
            return found
        nearest = {other for at in nearest for other in _sharing_rows(graph, at)} - seen
        seen = seen | nearest
    return []


def _own_extents(graph: Graph, position: int) -> Iterator[Extent]:
    dim = graph.tensors[position].dim
    for node in graph.nodes:
        if not isinstance(node, AttentionNode):
            continue
        ports = [port for port, at in {**node.inputs, **node.outputs}.items() if at == position]
        for port in ports:
            if port in _QUERY_PORTS:
                yield Extent(node, "q")
            elif port in _KEY_PORTS and not node.is_paged(port):
                yield Extent(node, "kv")
            elif port in _SCORE_PORTS:
                sides = {ROWS: "q", COLUMNS: "kv"}
                yield from (Extent(node, sides[axis], axis) for axis in sides if dim[axis] > 1)
        for operand, table in PAGE_TABLES.items():
            pages = graph.tensors[node.inputs[operand]].dim
            if table in ports and len(pages) == 4:
                yield Extent(node, "kv", per_entry=pages[ROWS])


def _sharing_rows(graph: Graph, position: int) -> Iterator[int]:
    def rows(at: int) -> tuple[int, ...]:
        dim = graph.tensors[at].dim
        return (dim[BATCH], dim[ROWS]) if len(dim) == 4 else ()

    for node in graph.nodes:
        ends = (*node.inputs.values(), *node.outputs.values())
        if isinstance(node, PointwiseNode | SliceNode | GatherNode) and position in ends:
            yield from (at for at in ends if rows(at) == rows(position))
