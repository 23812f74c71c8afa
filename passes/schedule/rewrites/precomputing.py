"""What takes arithmetic is computed once, and not again for each tile that meets it."""

from collections.abc import Container, Iterable
from dataclasses import replace

from sdpa_graph.nodes.elements import Axis, store
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, Domain, ForwardRegion, Product
from sdpa_graph.nodes.values import TRUE, Value
from sdpa_graph.passes.schedule.auxiliary.staging import Staging, takes_arithmetic
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import pack_sequences
from sdpa_graph.passes.schedule.loops.forward import mask_conditions
from sdpa_graph.passes.schedule.masks.conditions import support
from sdpa_graph.passes.schedule.rewrites.distance_tables import DistanceTables
from sdpa_graph.passes.simplify.groups import heads_sharing
from sdpa_graph.passes.simplify.identities import simplify

_ROW_BLOCK = 64


class Precomputing:
    """Gives regions that read such operands, `wanted` ones and distance tables from workspace.

    `only_products` is for a kernel whose sums read staged copies in any case. The copies are packed
    where `keep`, the region's mask, bounds the total of the lengths.
    """

    def __init__(
        self,
        domain: Domain,
        wanted: Container[Value] = (),
        only_products: bool = False,
        keep: Value = TRUE,
    ) -> None:
        self._keep = keep
        self._only_products = only_products
        self._domain = domain
        self._wanted = wanted
        self._copies: dict[Value, Value] = {}
        self._stagings: dict[tuple[Axis, int], Staging] = {}
        self._tables: list[Stage] = []

    def _operand(self, operand: Value, row: Axis, d: Axis) -> Value:
        if operand not in self._copies and (
            operand in self._wanted or takes_arithmetic(operand, d)
        ):
            group = heads_sharing(operand, self._domain.h)
            packing = pack_sequences(self._domain.b, row, _ROW_BLOCK, self._keep)
            staging = Staging(self._domain, row, _ROW_BLOCK, group=group, packing=packing)
            self._copies[operand] = self._stagings.setdefault((row, group), staging).copy(
                operand, d
            )
        return self._copies.get(operand, operand)

    def _products(self, products: Iterable[Product]) -> tuple[Product, ...]:
        return tuple(
            replace(
                product,
                rows=self._operand(product.rows, self._domain.i, product.feature),
                columns=self._operand(product.columns, self._domain.j, product.feature),
            )
            for product in products
        )

    def _accumulation(
        self, accumulation: Accumulation, summed: Axis, tables: DistanceTables
    ) -> Accumulation:
        operand = accumulation.operand
        if not self._only_products:
            operand = self._operand(operand, summed, accumulation.feature)
        return replace(accumulation, operand=operand, weight=tables.rewritten(accumulation.weight))

    def forward(self, region: ForwardRegion) -> ForwardRegion:
        tables = DistanceTables(self._domain, mask_conditions(region))
        accumulation, softmax = (
            self._accumulation(region.accumulation, self._domain.j, tables),
            region.softmax,
        )
        softmax = softmax and replace(softmax, score=tables.rewritten(softmax.score))
        self._tables += tables.stages
        return ForwardRegion(region.domain, self._products(region.products), softmax, accumulation)

    def backward(self, region: BackwardRegion) -> BackwardRegion:
        accumulations = (
            (region.dv, self._domain.i),
            (region.dk, self._domain.i),
            (region.dq, self._domain.j),
        )
        conditions = support(
            [accumulation.weight for accumulation in region.accumulations.values()]
        )
        tables = DistanceTables(self._domain, conditions)
        dv, dk, dq = (
            accumulation and self._accumulation(accumulation, summed, tables)
            for accumulation, summed in accumulations
        )
        amax = region.amax
        if amax is not None:
            amax = store(
                amax.buffer, amax.indices, tables.rewritten(simplify(amax.value)), amax.update
            )
        row_sum = region.row_sum
        row_sum = row_sum and replace(row_sum, term=tables.rewritten(row_sum.term))
        self._tables += tables.stages
        products = self._products(region.products)
        return replace(region, products=products, dv=dv, dk=dk, dq=dq, amax=amax, row_sum=row_sum)

    def stages(self, name: str) -> list[Stage]:
        stagings = self._stagings.values()
        copies = [stage for each in stagings for stage in each.stages(f"{name}_operands")]
        return [*copies, *(replace(each, name=f"{name}_{each.name}") for each in self._tables)]
