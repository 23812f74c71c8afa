"""Regions with up to two products, accumulated along both axes."""

import math
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from sdpa_graph.nodes.elements import Axis, Fold, feature_axis, is_per_head, slot
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Amax, Reduce
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, Domain, Product, RowSum
from sdpa_graph.nodes.values import TRUE, ZERO, Pointwise, Value, is_constant, substitute, walk
from sdpa_graph.passes.fuse.cluster import Draft, Epilogues, Result, UnfusableError
from sdpa_graph.passes.fuse.generic import amax_result
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer, replaced
from sdpa_graph.passes.fuse.sweep import Recomputed
from sdpa_graph.passes.fuse.tiles import Frame, Outlet, Sources, flipped
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.identities import simplify


@dataclass(frozen=True, eq=False)
class Backward:
    """`foldable` reductions are recomputed for each row. `group_sums` follow the sums along i.

    `row_sum` is a sum of weights along j, which then needs no pass of its own.
    """

    outlets: tuple[Outlet, ...]
    foldable: Container[Value]
    amax: tuple[Amax, Sources] | None = None
    group_sums: Mapping[Value, Reduce] = field(default_factory=dict)
    row_sum: Recomputed | None = None

    @property
    def members(self) -> tuple[Value, ...]:
        amax = (self.amax[0],) if self.amax else ()
        matmuls = (outlet.matmul for outlet in self.outlets)
        row_sum = self.row_sum.members if self.row_sum else ()
        return (*matmuls, *amax, *self.group_sums.values(), *row_sum)

    @property
    def sources(self) -> Sources:
        """The products, turned so that most accumulations run along i, and with the score first."""
        uses = sorted((outlet.sources for outlet in self.outlets), key=len)
        merged = dict(uses[0])
        for sources in (*uses[1:], *(self.amax[1:] if self.amax else ())):
            flips = {
                merged[product] != sources[product] for product in sources if product in merged
            }
            if len(flips) != 1:
                raise UnfusableError("it does not read the region's products as the others do")
            merged.update(flipped(sources, flips.pop()))
        if len(merged) > 2:
            raise UnfusableError(f"it needs {len(merged)} products, and a region holds 2")
        along_j = sum(sources.items() <= merged.items() for sources in uses)
        along_i = len(uses) - along_j
        if along_i == along_j:
            return flipped(merged, next(iter(merged.values())))
        return flipped(merged, along_j > along_i and along_j > 1)

    @property
    def along_j(self) -> Outlet | None:
        """The accumulation to which every program adds its part, in no fixed order."""
        sources = self.sources.items()
        return next((each for each in self.outlets if each.sources.items() <= sources), None)

    def draft(self, indexer: Indexer) -> Draft:
        frame = Frame(self.sources, indexer)

        def fold(value: Value, at: Coordinates) -> Value | None:
            if not isinstance(value, Reduce) or value not in self.foldable:
                return None
            if value.shape[-2] > 1 and at[-2] is not frame.domain.i:
                return None
            sized = zip(at[:-1], value.shape[:-1], strict=True)
            row = tuple(ZERO if size == 1 else index for index, size in sized)
            if any(frame.domain.j in index.axes for index in row):
                return None
            d = feature_axis(value.group)
            indexer.visited.add(value)
            return Fold(value.kind, indexer.read(value.x, (*row, d)), d, frame.domain.i)

        cone = self.row_sum.cone if self.row_sum else ()
        inner = indexer.inside(frame.lookup).inside(fold, inline=cone)
        accumulations: dict[str, Accumulation] = {}
        results: dict[Value, Result] = {}
        for name, outlet in self._parts(frame).items():
            accumulations[name], result = frame.accumulation(outlet, name, inner)
            results[self.group_sums.get(outlet.matmul, outlet.matmul)] = result
        if self.amax:
            amax, sources = self.amax
            at = frame.at(frame.is_transposed(sources))
            results[amax] = amax_result(amax, inner.read(amax.x, at), at, "amax")
        row_sum = None
        if self.row_sum:
            part = "dq" if "dq" in accumulations else "row_sum"
            row_sum, results[self.row_sum.value] = _row_sum(self.row_sum, part, frame, inner)
            _check_terms_are_weights(row_sum, accumulations.values(), frame.domain)

        products = frame.products()
        if "dv" in accumulations and any(
            p.result in walk([accumulations["dv"].weight]) for p in products[1:]
        ):
            raise UnfusableError(
                "its first accumulation reads the second product before that is ready"
            )
        group = max((total.group for total in self.group_sums.values()), default=1)
        if group > 1:
            _check_columns_are_shared(products, accumulations.get("dq"), frame.domain.h, group)
            if self.amax and math.prod(self.amax[0].shape[-3:]) > 1:
                raise UnfusableError("the heads that it sums each have an amax of their own")

        def finish(stores: Epilogues) -> BackwardRegion:
            dv, dk, dq = (
                replace(accumulations[name], stores=stores[name]) if name in stores else None
                for name in ("dv", "dk", "dq")
            )
            amax_store = stores["amax"][0] if "amax" in stores else None
            summed = row_sum and replace(row_sum, stores=stores.get("row_sum", ()))
            return BackwardRegion(frame.domain, products, dv, dk, dq, group, amax_store, summed)

        return Draft(results, finish)

    def _parts(self, frame: Frame) -> dict[str, Outlet]:
        parts: dict[str, Outlet] = {}
        first_product = next(iter(frame.slots))
        for outlet in sorted(self.outlets, key=lambda outlet: len(outlet.sources)):
            if not frame.is_transposed(outlet.sources):
                name = "dq"
            elif list(outlet.sources) == [first_product] and "dv" not in parts:
                name = "dv"
            else:
                name = "dk"
            if name in parts:
                raise UnfusableError(
                    "its region has no room for another accumulation along that axis"
                )
            parts[name] = outlet
        return parts


def _row_sum(sweep: Recomputed, part: str, frame: Frame, inner: Indexer) -> tuple[RowSum, Result]:
    at, total = frame.at(sweep.sums_rows), slot("row_sum", frame.domain.i)
    row = replaced(at, len(at) - (2 if sweep.sums_rows else 1), ZERO)
    is_needed, term = _head_condition(inner.read(sweep.tile, at))
    return RowSum(total, simplify(term), is_needed), Result(total, row, part)


def _head_condition(term: Value) -> tuple[Value, Value]:
    """(condition, rest) of a term that is zero throughout the heads where that is false."""
    match term:
        case Pointwise(op=Op.SELECT, args=(condition, kept, zero)) if is_per_head(condition):
            if is_constant(zero, 0):
                return condition, kept
    return TRUE, term


def _check_terms_are_weights(
    row_sum: RowSum, accumulations: Iterable[Accumulation], domain: Domain
) -> None:
    """But for a factor. The kernels have no registers for one more tile."""
    tiles = row_sum.term, *(each.weight for each in accumulations)
    term, *weights = (split_factor(tile, domain.i, domain.j)[0] for tile in tiles)
    if term not in weights:
        raise UnfusableError("its terms are not the weights of one of the region's matmuls")


def _check_columns_are_shared(
    products: tuple[Product, ...], dq: Accumulation | None, h: Axis, group: int
) -> None:
    """A program that sums over a head group loads its keys and values only once."""
    columns = [product.columns for product in products] + ([dq.operand] if dq else [])
    if h in walk(substitute(column, {h // group: ZERO}) for column in columns):
        raise UnfusableError("the heads that it sums do not share their keys and values")
