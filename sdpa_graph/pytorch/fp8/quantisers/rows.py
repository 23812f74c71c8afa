"""Declares a call's tensors by sequence, and says which of their rows are live."""

from functools import cached_property
from typing import NamedTuple

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.attention import BATCH, ROWS
from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.int8_attention import QUERY_BLOCK
from sdpa_graph.nodes.sizes import never_one
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.graphs.declarations import Declarations
from sdpa_graph.pytorch.graphs.ports import Ports

# A call may give any tensor under these names.
TEMPLATES = ("sequences", "samples")
# A call may have these boolean columns, which are false for the rows that its masks hide.
SHOWN = ("shown_q", "shown_kv")


class Window(NamedTuple):
    """Whether it can leave keys that no query reaches, and whether those are the first ones."""

    cuts_keys: bool = False
    bottom_right: bool = False
    # Masks may leave padded queries some keys, and then only a scale of its own keeps each apart.
    scales_each_query: bool = False


class Integers(NamedTuple):
    most_queries: int
    most_keys: int
    batch: int
    reach: int  # how many more keys than queries the window covers


class Rows(Ports):
    """Bad lengths are only clamped. The attention that follows reports them."""

    def __init__(self, declarations: Declarations, window: Window) -> None:
        super().__init__(declarations)
        self.graph, self._window = declarations.graph, window
        self._integers = Integers(*declarations.integers)

    @cached_property
    def batch(self) -> int:
        return never_one(self._integers.batch)

    @property
    def query_block(self) -> int:
        return 1 if self._window.scales_each_query else QUERY_BLOCK

    def longest(self, side: str) -> int:
        return self._integers.most_keys if side == "kv" else self._integers.most_queries

    def heads(self, name: str) -> int:
        return int(self._given[name].shape[1])

    def dim(self, name: str, rows: int, features: int | None = None) -> Shape:
        """With the heads of the named tensor, and its features unless others are given."""
        return self.batch, self.heads(name), rows, features or int(self._given[name].shape[3])

    def per_head(self, name: str, result: GraphTensor | None = None) -> GraphTensor:
        """A tensor with a few rows for each sequence, which is never packed."""
        _, (_, _, rows, _), stride, _ = self._given[name]
        return self._declare(name, result, self.dim(name, rows), stride)

    def operand(self, name: str, side: str) -> GraphTensor:
        """It has zeros in its dead rows, and in those of the queries that see no key."""
        x = self.live(self.rows(name, side), side)
        sees = self.shown(side) if side == "q" else None
        return x if sees is None else self.graph.binary_select(x, 0.0, sees)

    def live(self, x: GraphTensor, side: str, otherwise: float = 0.0) -> GraphTensor:
        """`x`, with a number in its dead rows, whose memory may hold anything."""
        if side == "kv" and (seen := self.shown(side)) is not None:
            x = self.graph.binary_select(x, otherwise, seen)
        if not self._has_length(side) and (side == "q" or not self._depends_on_queries):
            return x
        row = self.graph.gen_index(x, ROWS)
        if side == "q":
            return self.graph.binary_select(x, otherwise, row < self._count("q"))
        first, _, stop = self.live_keys
        is_live = row < stop if first is None else (row < stop) & (row >= first)
        return self.graph.binary_select(x, otherwise, is_live)

    def shown(self, side: str) -> GraphTensor | None:
        if (name := f"shown_{side}") not in self._given:
            return None
        if f"cu_seqlens_{side}" in self._given:
            return self.rows(name, side)
        _, (batch, heads, rows, _), stride, _ = self._given[name]
        batch = self.batch if batch != 1 and stride[BATCH] != 0 else 1
        return self._of_any_length(name, (batch, int(heads), rows, 1), stride)

    @cached_property
    def live_keys(self) -> tuple[GraphTensor | None, GraphTensor, GraphTensor]:
        """(the first unless that is 0, how many, before which)."""
        graph, count = self.graph, self._count("kv")
        keys = count
        if self._depends_on_queries:
            queries = self._count("q")
            if self._window.cuts_keys:
                reach = self._declarations.scalar("reach", self._integers.reach)
                count = graph.min(keys - reach, queries) + reach
            count = count * graph.min(queries, 1)
        if self._window.cuts_keys and self._window.bottom_right:
            return keys - count, count, keys
        return None, count, count

    @property
    def _depends_on_queries(self) -> bool:
        return self._window.cuts_keys or self._has_length("q")

    def _has_length(self, side: str) -> bool:
        return f"seqlens_{side}" in self._given or f"cu_seqlens_{side}" in self._given

    def _count(self, side: str) -> GraphTensor:
        graph, length = self.graph, self._length(side)
        most = self._declarations.scalar(f"s_{side}", self.longest(side))
        return (
            most if length is None else graph.min(graph.max(length, 0), most).set_data_type(INT32)
        )

    def _length(self, side: str) -> GraphTensor | None:
        if f"seqlens_{side}" in self._given:
            return self.lengths(side)
        if f"cu_seqlens_{side}" not in self._given:
            return None
        starts = self.starts(side)
        b = self.graph.gen_index(self._sequences, BATCH)
        return starts[b + 1] - starts[b]

    @cached_property
    def _sequences(self) -> GraphTensor:
        return self.shaped("sequences", (self.batch, 1, 1, 1))

    def shaped(self, name: str, dim: Shape) -> GraphTensor:
        """One of the TEMPLATES. It gives `gen_index` a shape, and is never read."""
        return self._declare(name, None, dim, (0,) * len(dim))
