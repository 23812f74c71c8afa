"""How either family finishes a backward region's results."""

from collections.abc import Iterable

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Buffer, load
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, Domain
from sdpa_graph.nodes.values import Value, cast, substitute
from sdpa_graph.passes.schedule.auxiliary.generic import map_stage
from sdpa_graph.passes.schedule.auxiliary.staging import RowOrder, Staging, natural_order
from sdpa_graph.passes.schedule.tile_sizes import feature_block, whole_rows
from sdpa_graph.passes.simplify.factors import fold_factors

_CONVERTED_ROWS = 64


def epilogue(accumulation: Accumulation, values: Iterable[Value]) -> list[Value]:
    return [fold_factors(value, accumulation.feature) for value in values]


def stage_name(region: BackwardRegion) -> str:
    return "bwd_dq_dk_dv" if region.dq else "bwd_dk_dv"


def convert_stage(
    dq: Accumulation, queries: Staging, sums: Buffer, scale: Value, order: RowOrder = natural_order
) -> Stage:
    """`order` gives the place of each row among the sums."""
    b, h, i, d = queries.domain.b, queries.domain.h, queries.row, dq.feature
    total = load(sums, (queries.sequence, h, queries.place(order(i)), d), queries.holds(i))
    unscaled = cast(total, FLOAT) / scale
    stores = epilogue(dq, (substitute(write, {dq.result: unscaled}) for write in dq.stores))
    blocks = {i: whole_rows(d, _CONVERTED_ROWS), d: feature_block(d)}
    return map_stage("bwd_convert_dq", Domain(b, h, i, d), stores, blocks)
