"""The work source of persistent programs: a formula over batches, heads and tiles.

Each tile of each head has a number. A tile's rank in its head is 0 where a causal mask leaves it
the most work.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Axis, Load, Store, Update, scratch, store
from sdpa_graph.nodes.sizes import least
from sdpa_graph.nodes.specs.loops import WorkQueue
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import (
    FALSE,
    TRUE,
    ZERO,
    Parameter,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    where,
)
from sdpa_graph.passes.schedule.grids import NUMBER, at_launch
from sdpa_graph.passes.schedule.loops.tile_loop import TileLoop
from sdpa_graph.passes.schedule.masks.bounds import FIRST, prefix_length
from sdpa_graph.passes.schedule.tile_sizes import tile_count
from sdpa_graph.passes.simplify.identities import simplify

# A queue ends with this many tiles for each processor, the longest first, so that all end together.
_SORTED_TILES = 3
# They are sorted only into this many bands. Within one, a head's tiles share what is in the cache.
_BANDS = 8


def may_write(stores: Iterable[Store], row: Axis) -> Value:
    """False if the tile from FIRST on lies past the end of every result, as in a packed batch."""
    writes: Value = FALSE
    for write in stores:
        length = prefix_length(simplify(write.mask), row)
        if write.update is not Update.SET or length is None or length is row.extent:
            return TRUE
        writes |= length > FIRST
    return writes


@dataclass(frozen=True)
class TileQueue:
    """`heads` counts what a program takes together as one."""

    loop: TileLoop
    heads: int
    target: Target
    bias: Load | None
    least_band: int = 1

    @property
    def _tiles(self) -> int:
        return tile_count(self.loop.tiles.across, self.loop.tiles.own)

    @property
    def _all_heads(self) -> int:
        return self.loop.domain.b.size * self.heads

    @property
    def total(self) -> int:
        return self._all_heads * self._tiles

    @property
    def programs(self) -> int:
        return least(self.target.processors, self.total)

    def spec(self, is_needed: Value) -> WorkQueue:
        head, rank = self._head_and_rank()
        if self.bias is not None and self.loop.domain.b not in self.bias.axes:
            # The batches of a head are neighbours, so the bias that they share stays in the cache.
            batch = Parameter("batch", self.loop.domain.b.size, INT32)
            b, h = head % batch, head // batch
        else:
            heads = Parameter("heads", self.heads, INT32)
            b, h = head // heads, head % heads
        if self.loop.tiles.across is self.loop.domain.i:
            rank = Parameter("last_tile", self._tiles - 1, INT32) - rank
        return WorkQueue(
            total=at_launch("total", self.total),
            piece=Hook((b, h, rank * self.loop.tiles.own)),
            is_needed=Hook(is_needed),
            following=Hook(self._following()),
        )

    def _following(self) -> Value:
        """Even work is dealt out round-robin. Otherwise, a free program takes the next ticket."""
        programs = Parameter("programs", self.programs, INT32)
        if not self.loop.is_uneven:
            return NUMBER + programs
        # With a program for each tile, the same kernel has no counter, and none is cleared.
        counter = scratch("tickets", INT32, (1 if self.total > self.target.processors else 0,))
        is_queued = programs < Parameter("total", self.total, INT32)
        ticket = store(counter, (ZERO,), constant(1), Update.ADD, is_queued)
        return where(is_queued, ticket, 0) + programs

    def _head_and_rank(self) -> tuple[Value, Value]:
        tiles = Parameter("tiles", self._tiles, INT32)
        head, rank = NUMBER // tiles, NUMBER % tiles
        if not self.loop.is_uneven:
            return head, rank
        count = least(self._all_heads, -(-_SORTED_TILES * self.target.processors // self._tiles))
        last_heads = Parameter("last_heads", count, INT32)
        others = Parameter("other_heads", self._all_heads - count, INT32)
        band = maximum(ceil_div(tiles, _BANDS), self.least_band)
        late = maximum(NUMBER - others * tiles, 0)
        lowest, place = late // (band * last_heads) * band, late % (band * last_heads)
        width = minimum(band, tiles - lowest)
        late_head, late_rank = others + place // width, lowest + place % width
        return where(head < others, head, late_head), where(head < others, rank, late_rank)
