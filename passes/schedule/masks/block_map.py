"""For a mask that reads data, or that no range describes: stages that list the tiles to visit."""

from dataclasses import dataclass, replace
from functools import cached_property

from sdpa_graph.nodes.dtypes import BOOLEAN, INT32, DataType
from sdpa_graph.nodes.elements import Axis, Buffer, Load, Slot, runtime_axis, scratch, store
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import WHOLE, Domain
from sdpa_graph.nodes.specs.auxiliary import ClassifySpec, ListSpec, RangesSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Parameter,
    Value,
    all_of,
    cast,
    constant,
    minimum,
    substitute,
    where,
)
from sdpa_graph.passes.schedule.grids import tile_grid
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.masks.bounds import FIRST, Tiles
from sdpa_graph.passes.schedule.masks.ranges import Ranges
from sdpa_graph.passes.schedule.tile_sizes import tile_count
from sdpa_graph.passes.simplify.groups import group_size
from sdpa_graph.passes.simplify.identities import conjuncts

# How many tiles the listing kernel looks at in one step.
_STEP = 128
_SHOWS, _HIDES = constant(0), constant(1)
_FULL, _PARTIAL = constant(0), constant(1)


def _table(name: str, dtype: DataType, shape: Shape) -> Buffer:
    """It is read an entry at a time, so its strides' alignment must not make other kernels."""
    return replace(scratch(name, dtype, shape), alignment=dtype.itemsize)


def _place(table: Buffer, owner: tuple[Value, ...], *at: Value) -> tuple[Value, ...]:
    """Only the owner's axes may be broadcast. A count of tiles that is 1 makes no other kernel."""
    sized = zip(owner, table.shape, strict=False)
    return *(ZERO if size == 1 else index for index, size in sized), *at


def _narrowed(domain: Domain, value: Value) -> Domain:
    """The domain, less the batches, heads and parts that would only repeat `value`."""
    b, h = (a if a in value.axes else runtime_axis(a.name, 1) for a in (domain.b, domain.h))
    return replace(domain, b=b, h=h, part=domain.part if domain.part in value.axes else WHOLE)


@dataclass(frozen=True)
class BlockMap:
    """The mask is `tiles.keep`, which is solved, and `unsolved`.

    A program's list has its full tiles below the middle and its partial ones from there up. Place 0
    holds tile 0, for a kernel that reads one even when the list is empty.
    """

    name: str
    domain: Domain
    tiles: Tiles
    unsolved: Value

    @cached_property
    def _owners(self) -> Domain:
        return _narrowed(self.domain, self.tiles.keep & self.unsolved)

    @property
    def _count(self) -> int:
        return tile_count(self.tiles.along, self.tiles.step)

    @property
    def _middle(self) -> Parameter:
        return Parameter("middle", self._count + 1, INT32)

    def _per_program(self, name: str, entries: int) -> Buffer:
        owners, programs = self._owners, tile_count(self.tiles.across, self.tiles.own)
        shape = owners.b.size, owners.h.size, owners.part.size, programs, entries
        return _table(name, INT32, shape)

    @cached_property
    def _lists(self) -> Buffer:
        return self._per_program("tile_lists", 2 * self._count + 1)

    @cached_property
    def _counts(self) -> Buffer:
        return self._per_program("tile_counts", 2)

    def _entry(self, buffer: Buffer, place: Value) -> tuple[Value, ...]:
        domain, program = self.domain, FIRST // self.tiles.own
        return _place(buffer, (domain.b, domain.h, domain.part), program, place)

    def _kind(self, kinds: Buffer, tile: Value, flag: Value) -> tuple[Value, ...]:
        program = FIRST // self.tiles.own
        return _place(kinds, (self.domain.b, self.domain.h), program, tile, flag)

    def bounds(self, may_skip_masks: Value) -> tuple[Value, Value, Value, Value]:
        counts = self._counts
        full, partial = (Load(counts, self._entry(counts, n), TRUE) for n in (_FULL, _PARTIAL))
        middle: Value = self._middle
        if self.tiles.always_reads:
            middle = where(full + partial > 0, middle, 0)
        start = middle - full
        return start, start, where(may_skip_masks, middle, start), middle + partial

    def tile(self, place: Value) -> Value:
        return Load(self._lists, self._entry(self._lists, place), TRUE)

    def stages(self) -> list[Stage]:
        tiles = self.tiles
        tile = runtime_axis("tile", self._count)
        sides = (tiles.along, tiles.step), (tiles.across, tiles.own)
        if all(group_size(self.unsolved, axis) % size == 0 for axis, size in sides):
            # One element speaks for its whole tile.
            shows = substitute(self.unsolved, {tiles.along: tile * tiles.step, tiles.across: FIRST})
            return [self._listing(tile, shows, ~shows)]
        kinds, classifying = self._classifying()
        flags = (Load(kinds, self._kind(kinds, tile, flag), TRUE) for flag in (_SHOWS, _HIDES))
        shows, hides = (cast(flag, BOOLEAN) for flag in flags)
        return [classifying, self._listing(tile, shows, hides)]

    def _classifying(self) -> tuple[Buffer, Stage]:
        """A program for each tile finds whether the unsolved mask shows, and hides, any of it."""
        along, across = self.tiles.along, self.tiles.across
        owners = _narrowed(self.domain, self.unsolved)
        programs, count = tile_count(across, self.tiles.own), self._count
        shape = owners.b.size, owners.h.size, programs, count, 2
        kinds, tile = _table("tile_kinds", DataType.UINT8, shape), Slot("tile", INT32, ())

        blocks = {along: self.tiles.step, across: self.tiles.own}
        axes = self.unsolved.axes | {along, across}
        shared = all_of(each for each in conjuncts(self.tiles.keep) if each.axes <= axes)
        start, _, _, stop = replace(self.tiles, keep=shared).bounds()
        inside = along.in_range & across.in_range
        stores = [
            store(kinds, self._kind(kinds, tile, flag), cast(Slot(name, INT32, ()), kinds.dtype))
            for flag, name in ((_SHOWS, "shows"), (_HIDES, "hides"))
        ]
        grid = tile_grid(owners.b.size, owners.h.size, programs, count)
        spec = ClassifySpec(
            work=grid.hook,
            block_i=blocks[self.domain.i],
            block_j=blocks[self.domain.j],
            owns_rows=across is self.domain.i,
            is_reached=Hook((tile >= start) & (tile < stop)),
            ranges=self._ranges(),
            mask=Hook((inside & self.unsolved, inside & ~self.unsolved)),
            record=Hook(stores=stores),
        )
        name = f"{self.name}_classify_tiles"
        return kinds, Stage(name, prepared(spec, Guards(blocks)), grid.programs)

    def _ranges(self) -> RangesSpec | None:
        axes = self.tiles.along, self.tiles.across
        ranges = Ranges(self.unsolved, *axes)
        if not ranges.vectors:
            return None
        # Repeating the last element leaves a range as it is.
        ends: dict[Value, Value] = {a: minimum(a, a.extent - 1) for a in axes}
        vectors = tuple(substitute(x, ends) for x in ranges.vectors)
        return RangesSpec(vectors=Hook(vectors, inside=axes), verdict=Hook(ranges.verdict))

    def _listing(self, tile: Axis, shows: Value, hides: Value) -> Stage:
        lists, counts, owners = self._lists, self._counts, self._owners
        place, is_listed = Slot("place", INT32, (tile,)), Slot("is_listed", BOOLEAN, (tile,))
        entry = store(lists, self._entry(lists, self._middle + place), tile, mask=is_listed)
        totals = [
            store(counts, self._entry(counts, _FULL), Slot("full_count", INT32, ())),
            store(counts, self._entry(counts, _PARTIAL), Slot("partial_count", INT32, ())),
            store(lists, self._entry(lists, ZERO), ZERO),
        ]
        programs = tile_count(self.tiles.across, self.tiles.own)
        grid = tile_grid(owners.b.size, owners.heads, programs, 1)
        spec = ListSpec(
            work=grid.hook,
            block_i=self.tiles.own,
            block_j=_STEP,
            bounds=Hook(self.tiles.bounds()),
            kind=Hook((shows, hides)),
            put=Hook(stores=[entry]),
            finish=Hook(stores=totals),
        )
        spec = prepared(spec, Guards({tile: _STEP}), owners)
        return Stage(f"{self.name}_list_tiles", spec, grid.programs)
