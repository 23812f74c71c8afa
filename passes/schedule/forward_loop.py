"""The hooks that both families call in a forward region's loop over keys."""

from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import FP8, FP8_HEADROOM_BITS
from sdpa_graph.nodes.plan import Setting
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.values import INFINITY, ONE, Value, all_of, walk, where
from sdpa_graph.passes.schedule.bounds import Tiles, tile_mask
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.masks import Conditions, assuming, support, visible
from sdpa_graph.passes.schedule.tile_loop import TileLoop
from sdpa_graph.passes.simplify.factors import fold_factors, split_factor

FINISH = "b h i d acc peak total heaviest unit"


def mask_conditions(region: ForwardRegion) -> Conditions:
    return visible(region.softmax.score) if region.softmax else support([region.drain.weight])


def epilogue(region: ForwardRegion, value: Value) -> Value:
    return fold_factors(value, region.drain.feature) if region.softmax else value


@dataclass(frozen=True)
class ForwardLoop:
    name: str
    region: ForwardRegion
    block_i: int
    block_j: int
    always_reads: bool = False

    @cached_property
    def keep(self) -> Value:
        return all_of([*mask_conditions(self.region), self.region.domain.j.in_range])

    @cached_property
    def tiles(self) -> TileLoop:
        domain = self.region.domain
        tiles = Tiles(self.keep, domain.j, domain.i, self.block_j, self.block_i, self.always_reads)
        return TileLoop(self.name, domain, tiles)

    def add_hooks(self, hooks: Hooks, holds_q: bool = True) -> dict[str, Setting]:
        """Plain scores need the kernel to hold Q, because their factor's sign moves into it."""
        region = self.region
        i, j, s = region.domain.i, region.domain.j, region.products[0].result
        softmax, conditions = region.softmax, mask_conditions(region)
        score: Value = s
        factor: Value = ONE
        weight = fold_factors(assuming(region.drain.weight, conditions, i, j), i, j)
        has_plain_scores = False
        if softmax:
            score = fold_factors(assuming(softmax.score, conditions, i, j), i, j)
            core, core_factor = split_factor(score, i, j)
            has_plain_scores = holds_q and core is s and s not in walk([weight])
            if has_plain_scores:
                score, factor = core, core_factor

        hooks.add("factor", "b h", factor)
        self.tiles.add_hooks(hooks)
        mask = tile_mask(self.keep, j, i)
        edge = where(mask, score, -INFINITY)
        hooks.add("score", "u b h i j s", edge, interior=score, inside=[j])
        edge = weight if softmax and softmax.only_drops(weight) else where(mask, weight, 0.0)
        hooks.add("weight", "u b h i j s dp e", edge, interior=weight, inside=[j])
        return {
            "has_softmax": softmax is not None,
            "has_plain_scores": has_plain_scores,
            "has_heaviest": softmax is not None and softmax.heaviest in walk(region.drain.stores),
            "headroom_bits": FP8_HEADROOM_BITS if region.drain.weight_type in FP8 else 0,
        }
