"""Finds regions: products whose results are used up, tile by tile, by the matmuls that follow."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.op_table import EXPONENTIALS, Op, ReduceKind
from sdpa_graph.nodes.primitives import Amax, Matmul, Reduce, Scatter
from sdpa_graph.nodes.sizes import is_traced
from sdpa_graph.nodes.targets import MAX_FEATURES, Target
from sdpa_graph.nodes.values import Pointwise, Value, walk
from sdpa_graph.passes.fuse.backward import Backward
from sdpa_graph.passes.fuse.claims import Claims
from sdpa_graph.passes.fuse.cluster import Cluster, UnfusableError
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.forward import Forward
from sdpa_graph.passes.fuse.sweep import Recomputed, can_sweep, joined, sums_an_axis_of_tiles
from sdpa_graph.passes.fuse.tiles import Frame, Outlet, Sources, cone, find_tiles, flipped
from sdpa_graph.passes.fuse.two_passes import PrefersTwoPasses, in_passes

# About how many keys one program of a backward region takes.
_KEYS_PER_PROGRAM = 128


class RegionFinder:
    """After construction, `regions` and `sweeps` hold what was found, and `reasons` why no more."""

    def __init__(self, flow: Dataflow, target: Target, prefers_two: PrefersTwoPasses) -> None:
        self._flow = flow
        self._target = target
        self._tiles = find_tiles(flow.values, flow.cuts)
        self._claims = Claims(flow)
        # By product: the reductions of its tiles, each with its place in the program's order,
        # and the places in `regions` of the backward regions that compute it.
        self._reductions: dict[Matmul, dict[Reduce | Amax, int]] = defaultdict(dict)
        self._backward: dict[Matmul, set[int]] = defaultdict(set)
        for position, value in enumerate(flow.values):
            if isinstance(value, Reduce | Amax):
                for product in self._tiles.get(value.x, ()):
                    self._reductions[product][value] = position
        self.regions: list[Forward | Backward] = []
        self.reasons: dict[Value, str] = {}

        outlets = self._outlets()
        remaining = [outlet for outlet in outlets if not self._add_softmax(outlet)]
        products = {product for outlet in outlets for product in outlet.sources}
        foldable = {value for value in flow.values if self._is_foldable(value, products)}
        for outlet in remaining:
            self._add_accumulation(outlet, foldable)
        self.regions = [part for region in self.regions for part in in_passes(region, prefers_two)]
        self._claims = Claims(flow, self.regions)
        for position, region in enumerate(self.regions):
            if isinstance(region, Backward):
                self._take(self._completed(region), position)
        self.products = {product for outlet in self._taken_outlets() for product in outlet.sources}
        self.sweeps = list(joined(list(self._sweeps()), flow))

    def recomputed(self, tile: Value, *members: Value) -> Recomputed | None:
        """A second pass over `tile`, if it comes from a region's product, or else from two."""
        sources = self._tiles.get(tile, {})
        is_narrow = all(_fits_a_head(product.depth) for product in sources)
        is_worthwhile = len(sources) == 2 or not self.products.isdisjoint(sources)
        if len(sources) > 2 or not is_narrow or not is_worthwhile:
            return None
        return self._sweep(tile, *members)

    def _sweep(self, tile: Value, *members: Value) -> Recomputed:
        return Recomputed(tile, self._tiles[tile], frozenset(cone(tile, self._tiles)), members)

    def _sweeps(self) -> Iterator[Recomputed]:
        for value in self._flow.values:
            if not isinstance(value, Reduce | Amax | Scatter) or value in self._claims:
                continue
            members: list[Value] = [value]
            match value, self._flow.users(value):
                case Reduce(axis=1, kind=kind), [Reduce(axis=0) as rest] if rest.kind is kind:
                    members += [rest] if len(value.shape) == 4 else []
            if can_sweep(value) and (sweep := self.recomputed(value.x, *members)):
                yield sweep

    def interior(self) -> set[Value]:
        """The tiles that regions compute for themselves."""
        return {
            value for outlet in self._taken_outlets() for value in cone(outlet.tile, self._tiles)
        }

    def _taken_outlets(self) -> Iterator[Outlet]:
        for region in self.regions:
            yield from region.outlets if isinstance(region, Backward) else [region.outlet]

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
            ops = [
                value.op for value in cone(outlet.tile, self._tiles) if isinstance(value, Pointwise)
            ]
            return not {*EXPONENTIALS, Op.SIGMOID}.isdisjoint(ops), len(ops)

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

    def _take(self, region: Forward | Backward, position: int) -> None:
        """`position` is that of the region that has grown, or the next."""
        self.regions[position : position + 1] = [region]
        self._claims.add(region)
        for product in region.sources if isinstance(region, Backward) else ():
            self._backward[product].add(position)

    def _free_reductions(self, products: Sources) -> dict[Reduce | Amax, Sources]:
        """Of tiles that come from any of `products`, in the program's order."""
        positions = {x: at for product in products for x, at in self._reductions[product].items()}
        ordered = sorted(positions, key=positions.__getitem__)
        return {value: self._tiles[value.x] for value in ordered if value not in self._claims}

    def _is_foldable(self, value: Value, products: set[Matmul]) -> bool:
        return (
            isinstance(value, Reduce)
            and value.axis == len(value.shape) - 1 > 0
            and value.size == 1
            and _fits_a_head(value.group)
            and value not in self._claims
            and not (value.x in self._tiles and self._tiles[value.x].keys() & products)
        )

    def _fits(self, region: Cluster, about: Value) -> bool:
        """Whether `region` can be one kernel. If not, the reason is kept under `about`."""
        try:
            indexer, loaded = self._flow.trial_indexer()
            region.draft(indexer)
            if not loaded.isdisjoint(region.members) or self._claims.would_wait_for_itself(region):
                raise UnfusableError("it needs a finished result of the region that it would join")
        except UnfusableError as error:
            self.reasons[about] = str(error)
            return False
        return True

    def _add_softmax(self, outlet: Outlet) -> bool:
        """Takes the row reductions that the accumulation's own exponential can supply, if any."""
        if len(outlet.sources) > 1:
            return False
        candidates = {
            reduction: sources
            for reduction, sources in self._free_reductions(outlet.sources).items()
            if sources.keys() == outlet.sources.keys()
        }
        feeding = set(walk([outlet.tile], stop=lambda value: isinstance(value, Matmul)))
        taken = {reduction: s for reduction, s in candidates.items() if reduction in feeding}
        forward = partial(Forward, outlet, multiplies_fp8=self._target.has_fp8)
        if taken and not self._fits(forward(taken), outlet.matmul):
            self.reasons |= dict.fromkeys(taken, self.reasons[outlet.matmul])
            return False
        for reduction, sources in candidates.items():
            could_start = taken or isinstance(reduction, Reduce)
            if reduction not in taken and could_start:
                if self._fits(forward(taken | {reduction: sources}), reduction):
                    taken[reduction] = sources
        if taken:
            self._take(forward(taken), len(self.regions))
        return bool(taken)

    def _add_accumulation(self, outlet: Outlet, foldable: set[Value]) -> None:
        for position in sorted(
            {at for product in outlet.sources for at in self._backward[product]}
        ):
            region = self.regions[position]
            assert isinstance(region, Backward)
            grown = replace(region, outlets=(*region.outlets, outlet))
            if self._fits(grown, outlet.matmul):
                self._take(grown, position)
                return
        alone = Backward((outlet,), foldable)
        if self._fits(alone, outlet.matmul):
            self._take(alone, len(self.regions))

    def _completed(self, region: Backward) -> Forward | Backward:
        grown = region
        for value, sources in self._free_reductions(region.sources).items():
            if isinstance(value, Amax) and not grown.amax:
                watched = replace(region, amax=(value, sources))
                grown = watched if self._fits(watched, value) else grown
        if len(grown.outlets) == 1 and not grown.amax:
            return Forward(grown.outlets[0], {})
        if sums := self._group_sums(grown):
            summed = replace(grown, group_sums=sums)
            grown = summed if self._fits(summed, next(iter(sums.values()))) else grown
        return self._with_row_sum(grown)

    def _with_row_sum(self, region: Backward) -> Backward:
        """Every program adds its part to that sum, so no repeatable region takes one."""
        if any(outlet.matmul.summation.is_repeatable for outlet in region.outlets):
            return region
        sources = region.sources
        sums = filter(sums_an_axis_of_tiles, self._free_reductions(sources))
        sweeps = [self._sweep(value.x, value) for value in sums]
        # Sums that share a pass would still need it.
        for sweep in (each for each in joined(sweeps, self._flow) if isinstance(each, Recomputed)):
            is_along_j = flipped(sweep.sources, sweep.sums_rows).items() <= sources.items()
            if is_along_j and self._fits(grown := replace(region, row_sum=sweep), sweep.value):
                return grown
        return region

    def _group_sums(self, region: Backward) -> dict[Value, Reduce]:
        """The sums over head groups that follow every accumulation along i, if worth taking."""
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
            programs = b * h // groups.pop() * -(-j // _KEYS_PER_PROGRAM)
            if programs >= self._target.processors:
                return sums
            reason = (
                f"summing each head group in one program would leave {programs} programs "
                f"for {self._target.processors} processors"
            )
        self.reasons |= dict.fromkeys(sums.values(), reason)
        return {}


def _fits_a_head(size: int) -> bool:
    """A head's size is compiled in, which a traced size must not be."""
    return not is_traced(size) and size <= MAX_FEATURES
