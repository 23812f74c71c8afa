"""An attention node's operands as dense tensors: out of their pages, and zero in their padding."""

from collections.abc import Mapping
from dataclasses import dataclass

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.attention import BATCH, COLUMNS, HEADS, PAGE_TABLES, ROWS, AttentionNode
from sdpa_graph.nodes.dtypes import EIGHT_BIT
from sdpa_graph.nodes.primitives import (
    Gather,
    Index,
    indices_of,
    repeated,
    with_rank,
)
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import ZERO, Parameter, Value, cast, where
from sdpa_graph.passes.expand.placement import clamp
from sdpa_graph.passes.expand.sequences import Sequences

Ports = Mapping[str, Value]


@dataclass(frozen=True)
class Operands:
    """`dims` has the shape on every port, outputs too."""

    node: AttentionNode
    ports: Ports
    dims: Mapping[str, Shape]
    sequences: Sequences

    @property
    def shape(self) -> Shape:
        """Of the scores."""
        return self.node.score_shape(self.dims)

    def length(self, side: str) -> Value | None:
        return self.sequences.length(side)

    def checked(self, x: Value) -> Value:
        """`x`, or NaN in the sequences that wrong lengths, starts or page ids spoil."""
        check = self.sequences.check
        return x if check is None else x * check

    def live(self, port: str) -> Value:
        """An operand with zeros in the rows that are not live, whose memory may hold anything."""
        x = self._unpaged(port) if self.node.is_paged(port) else self.ports[port]
        has_keys = port.removesuffix("_T") in PAGE_TABLES
        count, end = self.sequences.live_keys if has_keys else (None, self.length("q"))
        if end is not None:
            row = Index(4, ROWS, x.shape[ROWS])
            x = where(row < end if count is None else (row < end) & (end - count <= row), x, 0)
            provenance.name(**{f"live_{port}": x})
        query_type = self.ports["q"].dtype
        is_narrower_cache = port in PAGE_TABLES and query_type not in EIGHT_BIT
        return cast(x, query_type) if is_narrower_cache else x

    def live_copy(self, port: str, suffix: str) -> Value:
        """An operand as rounded for one use, where the node takes such a copy of it."""
        return self.live(port + suffix if port + suffix in self.ports else port)

    def _unpaged(self, port: str) -> Value:
        pages, table = self.ports[port], self.ports[PAGE_TABLES[port]]
        count, heads, page_size, features = pages.shape
        b, h, j, d = indices_of((self.shape[BATCH], heads, self.shape[COLUMNS], features))
        entry = Gather(table, (b, ZERO, j // page_size, ZERO))
        # A live key's page is checked, so a clamp will do, and it is cheaper than a guard.
        page = clamp(entry, Parameter("last_page", count - 1, entry.dtype))
        return Gather(pages, (page, h, j % page_size, d))

    def scaled(self, x: Value, *scales: str) -> Value:
        """`x` times those of the named scales that the node has."""
        for scale in scales:
            if scale in self.ports:
                x = x * repeated(with_rank(self.ports[scale], 4), HEADS, x.shape[HEADS])
        return x
