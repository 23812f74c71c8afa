"""The hooks that both families call in a backward region's loop over queries."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Fold, Load, Slot, Store, slot, store
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.regions import BackwardRegion
from sdpa_graph.nodes.specs.loops import BackwardLoopSpec, RowSumSpec
from sdpa_graph.nodes.specs.spec import Hook, Results, flatten, map_results
from sdpa_graph.nodes.values import (
    ONE,
    ZERO,
    Pointwise,
    Value,
    all_of,
    constant,
    extract,
    is_constant,
    walk,
    where,
)
from sdpa_graph.passes.schedule.auxiliary.staging import Staging
from sdpa_graph.passes.schedule.loops.tile_loop import TileLoop
from sdpa_graph.passes.schedule.masks.bounds import Tiles, tile_mask
from sdpa_graph.passes.schedule.masks.conditions import assuming, support
from sdpa_graph.passes.simplify.factors import fold_factors, split_factor
from sdpa_graph.passes.simplify.groups import group_size
from sdpa_graph.passes.simplify.identities import simplify
from sdpa_graph.passes.simplify.reassociation import MODERATE_OFFSET, Reassociation

_POLYNOMIAL_OPS = Op.ADD, Op.SUB, Op.MUL, Op.NEG
_ABSENT = constant(0.0)
# More tiles than this would not stay in registers from one hook to the next.
_MAX_KEPT = 16


@dataclass(frozen=True)
class _Variant:
    """The tile expressions for one kind of tile."""

    dv: Value
    dk: Value
    dq: Value
    watched: Value
    watched_factor: Value
    summed: Value
    summed_factor: Value

    @property
    def second(self) -> Results:
        return (
            self.dk,
            self.dq,
            self.watched,
            self.watched_factor,
            (self.summed, self.summed_factor),
        )


class BackwardLoop:
    """Edge tiles are masked, and evaluate the graph as it is written.

    Interior tiles use the reassociated form. Where that is unsound, a head has only edges.
    """

    def __init__(self, region: BackwardRegion, block_i: int, block_j: int) -> None:
        self._region, self._block_i, self._block_j = region, block_i, block_j
        i, j = self._i, self._j = region.domain.i, region.domain.j
        accumulations = region.dv, region.dk, region.dq
        roots = [accumulation.weight if accumulation else None for accumulation in accumulations]
        roots.append(None if region.amax is None else simplify(region.amax.value))
        roots.append(region.row_sum.term if region.row_sum else None)
        tiles = [root for root in roots if root is not None]
        conditions = support(tiles)
        self._selects_zero = any(j in x.axes and _selects_zero(x) for x in walk(tiles))
        self.keep = all_of([*conditions, i.in_range, j.in_range])
        self.places = TileLoop("bwd", region.domain, Tiles(self.keep, i, j, block_i, block_j))
        self._mask = tile_mask(self.keep, i, j)
        *weights, watched, summed = (
            _ABSENT if root is None else assuming(root, conditions, i, j) for root in roots
        )

        self._fast = Reassociation(i, j, block_i)
        present = [weight for weight in weights if weight is not _ABSENT]
        forms = self._fast.rewritten(present, [watched, summed, _ABSENT])
        tile, factor = self._split(forms[watched])
        term, term_factor = self._split(forms[summed])
        cores = *(forms[weight] for weight in weights), tile, term
        dv, dk, dq, tile, term = map(self._fast.contracted, cores)
        self._interior = _Variant(dv, dk, dq, tile, abs(factor), term, term_factor)

        dv, dk, dq = (simplify(Value.__mul__(*self._masked(weight))) for weight in weights)
        tile, factor = self._masked(watched)
        self._edge = _Variant(dv, dk, dq, tile, abs(factor), *self._masked(summed))

    @property
    def interior(self) -> list[Value]:
        return [*flatten((self._interior.dv, self._interior.second))]

    def _split(self, value: Value) -> tuple[Value, Value]:
        return (value, ONE) if value is _ABSENT else split_factor(value, self._i, self._j)

    def _masked(self, value: Value) -> tuple[Value, Value]:
        """(masked core, factor), so that weights that differ by a factor share one select."""
        if value is _ABSENT:
            return value, ONE
        value = fold_factors(value, self._i, self._j)
        if self._selects_zero:  # the graph may rely on that to hide an infinity or NaN
            return where(self._mask, value, 0.0), ONE
        core, factor = self._split(value)
        return self._zeroed(core), factor

    def _zeroed(self, value: Value) -> Value:
        """Masking one factor masks the product, provided that the other one stays finite."""
        if isinstance(value, Pointwise) and value.op is Op.MUL:
            for masked, other in (value.args, value.args[::-1]):
                if self._j in masked.axes and self._is_polynomial(other):
                    return self._zeroed(masked) * other
        return where(self._mask, value, 0.0)

    def _is_polynomial(self, value: Value) -> bool:
        """In the products and the row vectors, which are all zero past the ends of the axes."""

        def is_leaf(x: Value) -> bool:
            is_of_key_tile = self._i not in x.axes and group_size(x, self._j) % self._block_j == 0
            return isinstance(x, Slot) or is_of_key_tile or self._is_row_vector(x)

        return all(
            is_leaf(x) or (isinstance(x, Pointwise) and x.op in _POLYNOMIAL_OPS)
            for x in walk([value], stop=is_leaf)
        )

    def _is_row_vector(self, value: Value) -> bool:
        if value.dtype is not FLOAT or self._j in value.axes or self._i not in value.axes:
            return False
        return any(isinstance(x, Load | Fold) and self._i in x.axes for x in walk([value]))

    def _vectors_of(self, variant: _Variant) -> list[Value]:
        roots = flatten((variant.dv, variant.second))
        vectors = filter(self._is_row_vector, walk(roots, stop=self._is_row_vector))
        return sorted(vectors, key=self._is_tile_number, reverse=True)

    def _is_tile_number(self, vector: Value) -> bool:
        return group_size(vector, self._i) % self._block_i == 0

    @property
    def tile_numbers(self) -> int:
        """How many of the first row vectors are constant across a tile's queries."""
        variants = self._edge, self._interior
        return min(sum(map(self._is_tile_number, self._vectors_of(each))) for each in variants)

    @cached_property
    def vector_count(self) -> int:
        """How many numbers a tile needs of each query row."""
        return max(1, *(len(self._vectors_of(each)) for each in (self._edge, self._interior)))

    def row_vectors(self) -> list[Value]:
        """Those of edge tiles, then those of interior ones. The first stage computes them once."""
        padding = [_ABSENT] * self.vector_count
        lists = (self._vectors_of(each) + padding for each in (self._edge, self._interior))
        return [vector for each in lists for vector in each[: self.vector_count]]

    def spec(
        self, staging: Staging, row: Callable[[int], Value], addition: Store | None
    ) -> BackwardLoopSpec:
        """`row(n)` is how the loop reads the nth of `row_vectors`. `addition` is the row sum's."""

        def staged(variant: _Variant, offset: int) -> tuple[Results, Results]:
            vectors = self._vectors_of(variant)

            def with_rows(value: Value) -> Value:
                return extract(value, self._is_row_vector, lambda x: row(offset + vectors.index(x)))

            return self._staged(with_rows(variant.dv), map_results(with_rows, variant.second))

        edge_first, edge_second = staged(self._edge, 0)
        first, second = staged(self._interior, self.vector_count)
        axes, amax, largest = (self._i, self._j), self._region.amax, slot("largest", self._j)
        writes = [] if amax is None else [store(amax.buffer, amax.indices, largest, amax.update)]
        return BackwardLoopSpec(
            tile=Hook(self.places.tile),
            bounds=Hook(self.places.bounds(self._interior_is_sound(staging))),
            first=Hook(edge_first, interior=first, inside=axes),
            second=Hook(edge_second, interior=second, inside=axes),
            finish_amax=Hook(stores=writes) if writes else None,
            row_sum=None if addition is None else self._row_sum(addition),
        )

    def _row_sum(self, addition: Store) -> RowSumSpec:
        assert self._region.row_sum
        return RowSumSpec(
            is_needed=Hook(self._region.row_sum.is_needed),
            add=Hook(stores=[addition], inside=[self._i]),  # the sums are padded to whole tiles
        )

    def _staged(self, first: Value, second: Results) -> tuple[Results, Results]:
        """`first` runs while the second product is in flight, and hands on what both use."""
        computed = set(walk([first]))
        kept: dict[Value, Slot] = {}

        def is_shared(x: Value) -> bool:
            return x in computed and x.dtype is FLOAT and bool(x.operands) and self._j in x.axes

        def stand_in(x: Value) -> Value:
            return kept.setdefault(x, slot(f"kept[{len(kept)}]", self._i, self._j))

        sharing = map_results(lambda value: extract(value, is_shared, stand_in), second)
        if len(kept) > _MAX_KEPT:
            return (first, (ZERO,)), second
        return (first, tuple(kept) or (ZERO,)), sharing

    def _interior_is_sound(self, staging: Staging) -> Value:
        conditions = list(self._fast.conditions)
        if self._fast.offsets:
            largest = staging.amax("largest_offset", self._fast.largest_offset, self._region.group)
            conditions.append(largest < MODERATE_OFFSET)
        return all_of(conditions)


def _selects_zero(value: Value) -> bool:
    is_select = isinstance(value, Pointwise) and value.op is Op.SELECT
    return is_select and any(is_constant(choice, 0) for choice in value.operands[1:])
