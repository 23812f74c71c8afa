"""Finds regions: products whose results are used up, tile by tile, by the matmuls that follow."""

import math
from collections.abc import Iterator
from dataclasses import replace

import networkx as nx

from sdpa_graph.nodes.ops import Op, ReduceKind
from sdpa_graph.nodes.primitives import Amax, Matmul, Reduce, Scatter
from sdpa_graph.nodes.targets import MAX_FEATURES, Target
from sdpa_graph.nodes.values import Pointwise, Value, walk
from sdpa_graph.passes.fuse.backward import Backward
from sdpa_graph.passes.fuse.cluster import Cluster, UnfusableError
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.forward import Forward
from sdpa_graph.passes.fuse.sweep import Recomputed, can_sweep
from sdpa_graph.passes.fuse.tiles import Frame, Outlet, find_tiles, flipped

# About how many keys one program of a backward region takes.
_KEYS_PER_PROGRAM = 128


class RegionFinder:
    """After construction, `regions` and `sweeps` hold what was found, and `reasons` why no more."""

    def __init__(self, flow: Dataflow, target: Target) -> None:
        self._flow = flow
        self._target = target
        self._tiles = find_tiles(flow.values, flow.cuts)
        self._tile_reductions = {
            value: self._tiles[value.x]
            for value in flow.values
            if isinstance(value, Reduce | Amax) and value.x in self._tiles
        }
        self.regions: list[Forward | Backward] = []
        self.reasons: dict[Value, str] = {}

        outlets = self._outlets()
        remaining = [outlet for outlet in outlets if not self._add_softmax(outlet)]
        products = {product for outlet in outlets for product in outlet.sources}
        foldable = {value for value in flow.values if self._is_foldable(value, products)}
        for outlet in remaining:
            self._add_drain(outlet, foldable)
        self.regions = [part for region in self.regions for part in _in_fixed_order(region)]
        for position, region in enumerate(self.regions):
            if isinstance(region, Backward):
                self.regions[position] = self._completed(region)
        self.sweeps = list(self._sweeps())

    def recomputed(self, tile: Value, *members: Value) -> Recomputed | None:
        """A second pass over `tile`, if it comes from a region's product, or else from two."""
        sources = self._tiles.get(tile, {})
        is_narrow = all(product.depth <= MAX_FEATURES for product in sources)
        is_worthwhile = len(sources) == 2 or not self.products().isdisjoint(sources)
        if len(sources) > 2 or not is_narrow or not is_worthwhile:
            return None
        return Recomputed(tile, sources, frozenset(self._cone(tile)), members)

    def _sweeps(self) -> Iterator[Recomputed]:
        for value in self._flow.values:
            if not isinstance(value, Reduce | Amax | Scatter) or self._is_claimed(value):
                continue
            members: list[Value] = [value]
            match value, self._flow.users(value):
                case Reduce(axis=1, kind=kind), [Reduce(axis=0) as rest] if rest.kind is kind:
                    members += [rest] if len(value.shape) == 4 else []
            if can_sweep(value) and (sweep := self.recomputed(value.x, *members)):
                yield sweep

    def interior(self) -> set[Value]:
        """The tiles that regions compute for themselves."""
        return {value for outlet in self._taken_outlets() for value in self._cone(outlet.tile)}

    def products(self) -> set[Matmul]:
        return {product for outlet in self._taken_outlets() for product in outlet.sources}

    def _taken_outlets(self) -> Iterator[Outlet]:
        for region in self.regions:
            yield from region.outlets if isinstance(region, Backward) else [region.outlet]

    def _cone(self, tile: Value) -> list[Value]:
        """The values between a tile and its products."""
        values = walk([tile], stop=lambda v: isinstance(v, Matmul) or v not in self._tiles)
        return [v for v in values if v in self._tiles and not isinstance(v, Matmul)]

    def _candidates(self, matmul: Matmul) -> Iterator[Outlet]:
        for is_left, tile in ((True, matmul.left), (False, matmul.right)):
            if tile not in self._tiles:
                continue
            outlet = Outlet(matmul, is_left, flipped(self._tiles[tile], not is_left))
            widest = max(outlet.features, *(product.depth for product in outlet.sources))
            if widest > MAX_FEATURES:
                self.reasons[matmul] = (
                    f"it has {widest} features, and a region takes {MAX_FEATURES}"
                )
            elif tile.shape[:-2] != matmul.shape[:-2]:
                self.reasons[matmul] = "its weights are broadcast over the batch"
            else:
                yield outlet

    def _outlets(self) -> list[Outlet]:
        """A matmul in a chain could end a region or begin one. The busiest tiles come first."""

        def likeness(outlet: Outlet) -> tuple[bool, int]:
            ops = [value.op for value in self._cone(outlet.tile) if isinstance(value, Pointwise)]
            return Op.EXP in ops or Op.SIGMOID in ops, len(ops)

        matmuls = [value for value in self._flow.values if isinstance(value, Matmul)]
        candidates = [outlet for matmul in matmuls for outlet in self._candidates(matmul)]
        chosen: dict[Matmul, Outlet] = {}
        products: set[Matmul] = set()
        for outlet in sorted(candidates, key=likeness, reverse=True):
            is_taken = outlet.matmul in chosen or outlet.matmul in products
            if not is_taken and chosen.keys().isdisjoint(outlet.sources):
                chosen[outlet.matmul] = outlet
                products.update(outlet.sources)
        return [chosen[matmul] for matmul in matmuls if matmul in chosen]

    def _is_claimed(self, value: Value) -> bool:
        return any(value in region.members for region in self.regions)

    def _is_foldable(self, value: Value, products: set[Matmul]) -> bool:
        return (
            isinstance(value, Reduce)
            and value.axis == len(value.shape) - 1 > 0
            and value.size == 1
            and value.group <= MAX_FEATURES
            and not self._is_claimed(value)
            and not (value.x in self._tiles and self._tiles[value.x].keys() & products)
        )

    def _fits(self, region: Cluster, about: Value, replacing: Cluster | None = None) -> bool:
        """Whether `region` can be one kernel. If not, the reason is kept under `about`."""
        try:
            indexer, loaded = self._flow.trial_indexer()
            region.draft(indexer)
            others = [other for other in self.regions if other is not replacing]
            if not loaded.isdisjoint(region.members) or not nx.is_directed_acyclic_graph(
                self._flow.contracted([*others, region])
            ):
                raise UnfusableError("it needs a finished result of the region that it would join")
        except UnfusableError as error:
            self.reasons[about] = str(error)
            return False
        return True

    def _add_softmax(self, outlet: Outlet) -> bool:
        """Takes the row reductions that the drain's own exponential can supply, if any."""
        if len(outlet.sources) > 1:
            return False
        candidates = {
            reduction: sources
            for reduction, sources in self._tile_reductions.items()
            if sources.keys() == outlet.sources.keys() and not self._is_claimed(reduction)
        }
        feeding = set(walk([outlet.tile], stop=lambda value: isinstance(value, Matmul)))
        taken = {reduction: s for reduction, s in candidates.items() if reduction in feeding}
        if taken and not self._fits(Forward(outlet, taken), outlet.matmul):
            self.reasons |= dict.fromkeys(taken, self.reasons[outlet.matmul])
            return False
        for reduction, sources in candidates.items():
            could_start = taken or isinstance(reduction, Reduce)
            if reduction not in taken and could_start:
                if self._fits(Forward(outlet, taken | {reduction: sources}), reduction):
                    taken[reduction] = sources
        if taken:
            self.regions.append(Forward(outlet, taken))
        return bool(taken)

    def _add_drain(self, outlet: Outlet, foldable: set[Value]) -> None:
        for position, region in enumerate(self.regions):
            if isinstance(region, Backward) and region.sources.keys() & outlet.sources.keys():
                grown = replace(region, outlets=(*region.outlets, outlet))
                if self._fits(grown, outlet.matmul, replacing=region):
                    self.regions[position] = grown
                    return
        alone = Backward((outlet,), foldable)
        if self._fits(alone, outlet.matmul):
            self.regions.append(alone)

    def _completed(self, region: Backward) -> Forward | Backward:
        grown = region
        for value, sources in self._tile_reductions.items():
            if isinstance(value, Amax) and not self._is_claimed(value):
                if not grown.amax and region.sources.keys() & sources.keys():
                    watched = replace(region, amax=(value, sources))
                    grown = watched if self._fits(watched, value, replacing=region) else grown
        if len(grown.outlets) == 1 and not grown.amax:
            return Forward(grown.outlets[0], {})
        if sums := self._group_sums(grown):
            summed = replace(grown, group_sums=sums)
            if self._fits(summed, next(iter(sums.values())), replacing=region):
                return summed
        return grown

    def _group_sums(self, region: Backward) -> dict[Value, Reduce]:
        """The sums over head groups that follow every drain along i, if they are worth taking."""
        frame = Frame(region.sources, self._flow.trial_indexer()[0])
        sums: dict[Value, Reduce] = {}
        for outlet in region.outlets:
            if frame.is_transposed(outlet.sources):
                match self._flow.users(outlet.matmul):
                    case [Reduce(kind=ReduceKind.SUM) as sum_] if sum_.axis == len(sum_.shape) - 3:
                        sums[outlet.matmul] = sum_
                    case _:
                        return {}
        groups = {total.group for total in sums.values()}
        if len(groups) != 1:
            reason = "keys and values are shared in groups of different sizes"
        else:
            b, h, j = frame.domain.b.size, frame.domain.h.size, frame.domain.j.size
            programs = b * h // groups.pop() * math.ceil(j / _KEYS_PER_PROGRAM)
            if programs >= self._target.processors:
                return sums
            reason = (
                f"summing each head group in one program would leave {programs} programs "
                f"for {self._target.processors} processors"
            )
        self.reasons |= dict.fromkeys(sums.values(), reason)
        return {}


def _in_fixed_order(region: Forward | Backward) -> list[Forward | Backward]:
    """A sum that must be repeatable leaves the region, for a kernel that takes it row by row."""
    outlet = region.along_j if isinstance(region, Backward) else None
    if isinstance(region, Forward) or not outlet or not outlet.matmul.summation.is_repeatable:
        return [region]
    rest = tuple(other for other in region.outlets if other is not outlet)
    return [Forward(outlet, {}), *(_in_fixed_order(replace(region, outlets=rest)) if rest else ())]
