"""The hooks that both families call in a forward region's loop over keys."""

from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import FP8, FP8_HEADROOM_BITS
from sdpa_graph.nodes.elements import slot
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.plan import Setting
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.values import INFINITY, ONE, Value, all_of, apply, constant, walk, where
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.loops.tile_loop import TileLoop
from sdpa_graph.passes.schedule.masks.bounds import Tiles, tile_mask
from sdpa_graph.passes.schedule.masks.conditions import Conditions, assuming, support, visible
from sdpa_graph.passes.simplify.factors import fold_factors, split_factor
from sdpa_graph.passes.simplify.reassociation import (
    LOG2_E,
    MODERATE_OFFSET,
    Reassociation,
    multiply_adds,
    with_selections,
)
from sdpa_graph.passes.simplify.row_max import needs_true_max

FINISH = "b h i d acc row_max total weight_max unit"


def mask_conditions(region: ForwardRegion) -> Conditions:
    return (
        visible(region.softmax.score) if region.softmax else support([region.accumulation.weight])
    )


def epilogue(region: ForwardRegion, value: Value) -> Value:
    return fold_factors(value, region.accumulation.feature) if region.softmax else value


@dataclass(frozen=True)
class ForwardLoop:
    name: str
    region: ForwardRegion
    block_i: int
    block_j: int
    always_reads: bool = False
    may_list: bool = True
    interior_end: Value | None = None

    @cached_property
    def keep(self) -> Value:
        return all_of([*mask_conditions(self.region), self.region.domain.j.in_range])

    @cached_property
    def places(self) -> TileLoop:
        domain = self.region.domain
        tiles = Tiles(
            self.keep,
            domain.j,
            domain.i,
            self.block_j,
            self.block_i,
            self.always_reads,
            self.interior_end,
        )
        return TileLoop(self.name, domain, tiles, self.may_list)

    def _unmasked(self, value: Value) -> Value:
        i, j = self.region.domain.i, self.region.domain.j
        return fold_factors(assuming(value, mask_conditions(self.region), i, j), i, j)

    @cached_property
    def interior(self) -> tuple[Value, Value]:
        """(score, weight) where the mask hides nothing."""
        region = self.region
        score = (
            self._unmasked(region.softmax.score) if region.softmax else region.products[0].result
        )
        return score, self._unmasked(region.accumulation.weight)

    @cached_property
    def _plain_factor(self) -> Value | None:
        """The factor of scores that are only a product times it."""
        score, weight = self.interior
        domain, s = self.region.domain, self.region.products[0].result
        core, factor = split_factor(score, domain.i, domain.j)
        return factor if self.region.softmax and core is s and s not in walk([weight]) else None

    def add_hooks(self, hooks: Hooks) -> dict[str, Setting]:
        region, (score, weight) = self.region, self.interior
        i, j, softmax = region.domain.i, region.domain.j, region.softmax
        factor = self._plain_factor
        if factor is not None:
            score = region.products[0].result

        hooks.add("factor", "b h", ONE if factor is None else factor)
        self.places.add_hooks(hooks)
        mask = tile_mask(self.keep, j, i)
        edge = where(mask, score, -INFINITY)
        hooks.add("score", "u b h i j s", edge, interior=score, inside=[j])
        edge = weight if softmax and softmax.only_drops(weight) else where(mask, weight, 0.0)
        if softmax:
            edge, weight = with_selections(edge), with_selections(weight)
        hooks.add("weight", "u b h i j s dp e", edge, interior=weight, inside=[j])
        return {
            "has_softmax": softmax is not None,
            "has_plain_scores": factor is not None,
            "has_weight_max": softmax is not None
            and softmax.weight_max in walk(region.accumulation.stores),
            "headroom_bits": FP8_HEADROOM_BITS if region.accumulation.weight_type in FP8 else 0,
        }

    def add_shortcuts(self, hooks: Hooks) -> dict[str, Setting]:
        """Cheaper hooks for interior tiles, which hold while numbers are of moderate size.

        A softmax may leave its maxima where they are. Other weights have their factors on FMAs.
        """
        region, (score, weight) = self.region, self.interior
        i, j, softmax = region.domain.i, region.domain.j, region.softmax
        if not softmax:
            fast = Reassociation(i, j)
            weight = fast.contracted(fast.rewritten([weight], [])[weight])
            hooks.add("quick_weight", "u b h i j s dp", weight, inside=[j])
            is_sound = all_of([*fast.conditions, fast.largest_offset < MODERATE_OFFSET])
            hooks.add("doubt", "u b h i", where(is_sound, 0.0, 1.0))
            return {"rescales_lazily": False}

        # FP8 has no room for a weight above the largest score's.
        has_room = region.accumulation.weight_type not in FP8 and softmax.only_drops(weight)
        if not has_room or needs_true_max(softmax, region.accumulation.stores):
            return {"rescales_lazily": False}
        slope: Value = constant(LOG2_E)
        if self._plain_factor is not None:
            score, slope = region.products[0].result, slot("slope")
        exponent = multiply_adds(score, slope, slot("offset", i), i, j)
        hooks.add("exponential", "u b h i j s slope offset", apply(Op.EXP2, exponent), inside=[j])
        return {"rescales_lazily": True}
