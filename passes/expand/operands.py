"""An attention node's operands as dense tensors: out of their pages, and zero in their padding."""

from collections.abc import Mapping
from dataclasses import dataclass

from sdpa_graph.nodes.attention import BATCH, COLUMNS, HEADS, PAGE_TABLES, ROWS, AttentionNode
from sdpa_graph.nodes.dtypes import FP8, INT32
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.primitives import (
    Gather,
    Index,
    Slice,
    indices_of,
    repeated,
    reshaped,
    with_rank,
)
from sdpa_graph.nodes.sizes import run_of
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ZERO, Parameter, Value, apply, cast, where

Ports = Mapping[str, Value]


def per_sequence(numbers: Value, first: int, count: int) -> Value:
    """`count` entries of a vector, as a tensor along the batch axis."""
    column = reshaped(numbers, (numbers.shape[0], 1, 1, 1))
    return Slice(column, (run_of(first, count), range(1), range(1), range(1)))


def sequence_length(node: AttentionNode, ports: Ports, side: str) -> Value | None:
    """How many queries ("q") or keys ("kv") each sequence has, if the node is told."""
    length = ports.get(f"seq_len_{side}")
    if (sums := ports.get(f"cu_seq_len_{side}")) is not None:
        batch = ports["q"].shape[BATCH]
        length = per_sequence(sums, 1, batch) - per_sequence(sums, 0, batch)
    if length is None:
        return None
    length = cast(length, INT32)
    total = node.max_total_seq_len(side)
    if total is None or total >= 2**31:
        return length
    return apply(Op.SHARE, length, Parameter(f"total_{side}", total, INT32))


@dataclass(frozen=True)
class Operands:
    """`dims` has the shape on every port, outputs too."""

    node: AttentionNode
    ports: Ports
    dims: Mapping[str, Shape]

    @property
    def shape(self) -> Shape:
        """Of the scores."""
        return self.node.score_shape(self.dims)

    def length(self, side: str) -> Value | None:
        return sequence_length(self.node, self.ports, side)

    def live(self, port: str) -> Value:
        """An operand with zeros in its padding rows, whose memory may hold anything."""
        x = self._unpaged(port) if self.node.is_paged(port) else self.ports[port]
        if (length := self.length("kv" if port in PAGE_TABLES else "q")) is not None:
            x = where(Index(4, ROWS, x.shape[ROWS]) < length, x, 0)
        query_type = self.ports["q"].dtype
        is_narrower_cache = port in PAGE_TABLES and query_type not in FP8
        return cast(x, query_type) if is_narrower_cache else x

    def _unpaged(self, port: str) -> Value:
        pages, table = self.ports[port], self.ports[PAGE_TABLES[port]]
        _, heads, page_size, features = pages.shape
        b, h, j, d = indices_of((self.shape[BATCH], heads, self.shape[COLUMNS], features))
        page = Gather(table, (b, ZERO, j // page_size, ZERO))
        return Gather(pages, (page, h, j % page_size, d))

    def scaled(self, x: Value, *scales: str) -> Value:
        """`x` times those of the named scales that the node has."""
        for scale in scales:
            if scale in self.ports:
                x = x * repeated(with_rank(self.ports[scale], 4), HEADS, x.shape[HEADS])
        return x
