"""The hooks that both families call in a forward region's loop over keys."""

from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import FP8, FP8_HEADROOM_BITS, INT32
from sdpa_graph.nodes.elements import Slot, slot
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.regions import ForwardRegion, Softmax
from sdpa_graph.nodes.specs.loops import CoarseSpec, ForwardLoopSpec, QuickWeights, SoftmaxSpec
from sdpa_graph.nodes.specs.spec import AnyHook, Hook
from sdpa_graph.nodes.values import (
    INFINITY,
    ONE,
    Value,
    all_of,
    apply,
    constant,
    minimum,
    substitute,
    walk,
    where,
)
from sdpa_graph.passes.schedule.loops.tile_loop import TileLoop
from sdpa_graph.passes.schedule.masks.bounds import Tiles, tile_mask
from sdpa_graph.passes.schedule.masks.conditions import Conditions, assuming, support, visible
from sdpa_graph.passes.simplify.factors import fold_factors, split_factor
from sdpa_graph.passes.simplify.groups import in_groups
from sdpa_graph.passes.simplify.reassociation import (
    LOG2_E,
    MODERATE_OFFSET,
    Reassociation,
    multiply_adds,
    with_selections,
)
from sdpa_graph.passes.simplify.row_max import needs_true_max


def mask_conditions(region: ForwardRegion) -> Conditions:
    return (
        visible(region.softmax.score) if region.softmax else support([region.accumulation.weight])
    )


def epilogue(region: ForwardRegion, value: Value) -> Value:
    return fold_factors(value, region.accumulation.feature) if region.softmax else value


@dataclass(frozen=True)
class ForwardLoop:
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
        return TileLoop(self.region.name, domain, tiles, self.may_list)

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
        is_plain = core is s and s not in walk([weight])
        softmax = self.region.softmax
        return factor if softmax and not softmax.is_coarse and is_plain else None

    def _by_tiles(self, value: Value) -> Value:
        """What is one number for a tile's keys is then read once, and not for each."""
        j = self.region.domain.j
        first_key = minimum(Slot("first_key", INT32, ()), j.extent - 1)
        return substitute(value, in_groups(value, j, self.block_j, first_key // self.block_j))

    @property
    def has_plain_scores(self) -> bool:
        return self._plain_factor is not None

    @cached_property
    def _mask(self) -> Value:
        return tile_mask(self.keep, self.region.domain.j, self.region.domain.i)

    def spec(self) -> ForwardLoopSpec:
        region, (_, weight) = self.region, self.interior
        softmax, weight = region.softmax, self._by_tiles(weight)
        edge = weight if softmax and softmax.only_drops(weight) else where(self._mask, weight, 0.0)
        if softmax:
            edge, weight = with_selections(edge), with_selections(weight)
        return ForwardLoopSpec(
            tile=Hook(self.places.tile),
            bounds=Hook(self.places.bounds()),
            softmax=self._softmax(softmax) if softmax else None,
            weight=Hook(edge, interior=weight, inside=[region.domain.j]),
            quick=None if softmax else self._quick_weights(),
            weight_type=region.accumulation.weight_type,
        )

    def _softmax(self, softmax: Softmax) -> SoftmaxSpec:
        region, factor = self.region, self._plain_factor
        score = self.interior[0] if factor is None else region.products[0].result
        if softmax.is_coarse:  # a tile's factors are then its rows'
            score = fold_factors(self._by_tiles(score), region.domain.j)
        edge = where(self._mask, score, -INFINITY)
        return SoftmaxSpec(
            has_plain_scores=self.has_plain_scores,
            factor=Hook(ONE if factor is None else factor),
            score=Hook(edge, interior=score, inside=[region.domain.j]),
            headroom_bits=FP8_HEADROOM_BITS if region.accumulation.weight_type in FP8 else 0,
            has_weight_max=softmax.weight_max in walk(region.accumulation.stores),
            coarse=self._coarse(softmax) if softmax.is_coarse else None,
        )

    @cached_property
    def _row_factor(self) -> Value | None:
        """That of scores which are a product times a number for each row of a tile."""
        product = self.region.products[0]
        core, factor = split_factor(self._by_tiles(self.interior[0]), self.region.domain.j)
        return factor if core is product.result else None

    @property
    def has_plain_tiles(self) -> bool:
        """Whether the factors of a coarse softmax are all constant across a tile's keys."""
        softmax, factor = (
            self.region.softmax,
            self._by_tiles(self.region.accumulation.operand_factor),
        )
        if not softmax or not softmax.is_coarse or self.region.domain.j in factor.axes:
            return False
        return self._row_factor is not None

    def _coarse(self, softmax: Softmax) -> CoarseSpec:
        region, factor = self.region, self._row_factor
        return CoarseSpec(
            has_whole_peaks=softmax.has_whole_peaks,
            operand_factor=Hook(self._by_tiles(region.accumulation.operand_factor)),
            score_factor=None if factor is None else Hook(factor),
            mask=Hook(self._mask),
        )

    def _quick_weights(self) -> QuickWeights:
        domain, (_, weight) = self.region.domain, self.interior
        fast = Reassociation(domain.i, domain.j)
        weight = fast.contracted(fast.rewritten([weight], [])[weight])
        is_sound = all_of([*fast.conditions, fast.largest_offset < MODERATE_OFFSET])
        doubt = where(is_sound, 0.0, 1.0)
        return QuickWeights(
            weight=Hook(self._by_tiles(weight), inside=[domain.j]), doubt=Hook(doubt)
        )

    def lazy_exponentials(self) -> AnyHook | None:
        """For interior tiles, if the softmax may leave its row maxima where they are."""
        region, (score, weight) = self.region, self.interior
        i, j, softmax = region.domain.i, region.domain.j, region.softmax
        # FP8 has no room for a weight above the largest score's.
        if not softmax or region.accumulation.weight_type in FP8 or not softmax.only_drops(weight):
            return None
        if needs_true_max(softmax, region.accumulation.stores):
            return None
        slope: Value = constant(LOG2_E)
        if self.has_plain_scores:
            score, slope = region.products[0].result, slot("slope")
        exponent = multiply_adds(score, slope, slot("offset", i), i, j)
        return Hook(apply(Op.EXP2, exponent), inside=[j])
