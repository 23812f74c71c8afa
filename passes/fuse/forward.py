"""Regions with one accumulation, and usually a softmax between it and their one product."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from sdpa_graph.nodes.dtypes import FLOAT, FP8, DataType
from sdpa_graph.nodes.elements import Axis, slot
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Amax, Reduce
from sdpa_graph.nodes.regions import TILE_KEYS, Accumulation, ForwardRegion, Softmax
from sdpa_graph.nodes.values import ZERO, Pointwise, Value, walk
from sdpa_graph.passes.fuse.cluster import Draft, Epilogues, Result, UnfusableError
from sdpa_graph.passes.fuse.generic import amax_result
from sdpa_graph.passes.fuse.indexing import Coordinates, Indexer, replaced
from sdpa_graph.passes.fuse.softmax import factorise, find_softmax, row_amax, row_reduction
from sdpa_graph.passes.fuse.tiles import Frame, Outlet, Sources, same_element
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.groups import group_size


@dataclass(frozen=True, eq=False)
class Forward:
    """`reductions` are taken online, operands first. Without any, there is no softmax."""

    outlet: Outlet
    reductions: Mapping[Reduce | Amax, Sources]
    multiplies_fp8: bool = False  # whether the target does

    @property
    def members(self) -> tuple[Value, ...]:
        return (*self.reductions, self.outlet.matmul)

    def draft(self, indexer: Indexer) -> Draft:
        frame = Frame(self.outlet.sources, indexer)
        softmax = self._softmax(frame, indexer) if self.reductions else None
        results: dict[Value, Result] = {}

        def finished_rows(value: Value, at: Coordinates) -> Value | None:
            row = results.get(value)
            is_own_row = row and row.at and same_element(value.shape, at, row.at)
            return row.element if row and is_own_row else None

        inner = indexer.inside(frame.lookup).inside(finished_rows)
        for reduction, sources in self.reductions.items():
            if softmax and isinstance(reduction, Reduce):
                results[reduction] = _online(reduction, frame, sources, inner, softmax)

        accumulation, result = frame.accumulation(self.outlet, "result", inner)
        if softmax:
            core, factor = factorise(accumulation.weight, softmax)
            for amax, sources in self.reductions.items():
                if isinstance(amax, Amax):
                    at = frame.at(frame.is_transposed(sources))
                    largest = row_amax(inner.read(amax.x, at), core, softmax)
                    results[amax] = amax_result(amax, largest, at)
            if not softmax.only_drops(core):
                if accumulation.weight_type in FP8:
                    raise UnfusableError("its FP8 weights have no known bound before their sum")
                if softmax.weight_max in walk(row.element for row in results.values()):
                    raise UnfusableError("its weights are scaled before they are rounded")
                # A constant may be what keeps such weights in range, so it stays with them.
                factor, constant = split_factor(factor, frame.domain.i)
                core = core * constant
            elif softmax.is_coarse and self.multiplies_fp8:
                accumulation = _in_e4m3(accumulation, frame.domain.j)
            accumulation = replace(accumulation, weight=core)
            result = replace(result, element=accumulation.result * factor)
        results[self.outlet.matmul] = result
        products = frame.products()

        def finish(stores: Epilogues) -> ForwardRegion:
            stored = replace(accumulation, stores=stores["result"])
            return ForwardRegion(frame.domain, products, softmax, stored)

        return Draft(results, finish)

    def _softmax(self, frame: Frame, indexer: Indexer) -> Softmax:
        def any_row(value: Value, _: Coordinates) -> Value | None:
            is_row = isinstance(value, Reduce) and value in self.reductions
            return slot("row", frame.domain.i) if is_row else None

        accumulation, _ = frame.accumulation(
            self.outlet, "result", indexer.inside(frame.lookup).inside(any_row)
        )
        (product,) = frame.slots.values()
        return find_softmax(accumulation.weight, frame.domain, product)


def _in_e4m3(accumulation: Accumulation, j: Axis) -> Accumulation:
    """e4m3 holds coarse weights exactly, so an operand of that type need not be widened."""
    core, factor = split_factor(accumulation.operand, accumulation.feature)
    match core:
        case Pointwise(op=Op.CAST, args=(narrow,)) if narrow.dtype is DataType.FP8_E4M3:
            if accumulation.weight_type is FLOAT and group_size(factor, j) % TILE_KEYS == 0:
                return replace(
                    accumulation, weight_type=narrow.dtype, operand=narrow, operand_factor=factor
                )
    return accumulation


def _online(
    reduction: Reduce, frame: Frame, sources: Sources, inner: Indexer, softmax: Softmax
) -> Result:
    at = frame.at(frame.is_transposed(sources))
    term = inner.read(reduction.x, at)
    if at[reduction.axis] is not frame.domain.j or reduction.size > 1:
        raise UnfusableError("it does not reduce along the keys")
    return Result(row_reduction(reduction.kind, term, softmax), replaced(at, reduction.axis, ZERO))
