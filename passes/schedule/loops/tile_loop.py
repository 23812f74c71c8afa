"""The tiles that a program visits: a range where the mask can be solved, and else a list."""

from dataclasses import dataclass, replace
from functools import cached_property

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Slot
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Domain
from sdpa_graph.nodes.values import TRUE, ZERO, Value, all_of, walk, where
from sdpa_graph.passes.schedule.masks.block_map import BlockMap
from sdpa_graph.passes.schedule.masks.bounds import FIRST, LAST, Tiles, unsolvable
from sdpa_graph.passes.simplify.identities import conjuncts

_PLACE = Slot("place", INT32, ())


@dataclass(frozen=True)
class TileLoop:
    """A program goes through the places `start..stop`, of which `low..high` need no mask."""

    name: str
    domain: Domain
    tiles: Tiles
    may_list: bool = True  # if not, a mask that cannot be solved makes every tile an edge

    @cached_property
    def _map(self) -> BlockMap | None:
        tiles = self.tiles
        conditions = conjuncts(tiles.keep)
        unsolved = dict.fromkeys(unsolvable(conditions, tiles.along, tiles.across))
        if not unsolved or not self.may_list:
            return None
        solved = all_of(each for each in conditions if each not in unsolved)
        return BlockMap(self.name, self.domain, replace(tiles, keep=solved), all_of(unsolved))

    @property
    def stages(self) -> list[Stage]:
        """Those that must run first."""
        return self._map.stages() if self._map else []

    @property
    def is_listed(self) -> bool:
        return self._map is not None

    @property
    def is_uneven(self) -> bool:
        """Whether some programs have more places than others."""
        if self.is_listed:
            return True
        start, _, _, stop = self.tiles.bounds()
        return FIRST in walk([start, stop]) or bool(start.axes | stop.axes)

    @property
    def has_lower_edge(self) -> bool:
        return not self.is_listed and self.tiles.in_elements[1] is not ZERO

    @property
    def only_start_moves(self) -> bool:
        """From one program of a head to the next, as in a backward pass under a causal mask."""
        if self.is_listed:
            return False
        start, _, _, stop = self.tiles.in_elements
        return FIRST in walk([start]) and LAST not in walk([stop])

    def bounds_of_band(self, size: int) -> tuple[Value, Value, Value, Value]:
        """For the `size` indices from FIRST on, among those of a program."""
        start, low, high, stop = (self._map or replace(self.tiles, own=size)).bounds(TRUE)
        return start, low, high, where(self.tiles.across.extent > FIRST, stop, 0)

    def bounds(self, may_skip_masks: Value = TRUE) -> tuple[Value, Value, Value, Value]:
        return (self._map or self.tiles).bounds(may_skip_masks)

    @property
    def tile(self) -> Value:
        """That of a place."""
        return self._map.tile(_PLACE) if self._map else _PLACE
