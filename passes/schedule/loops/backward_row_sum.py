"""Where either family adds up a backward region's row sum, and what then reads it."""

from dataclasses import replace
from typing import NamedTuple

from sdpa_graph.nodes.elements import Store, Update, feature_axis, load, slot, store
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion
from sdpa_graph.nodes.values import ZERO, constant, substitute
from sdpa_graph.passes.schedule.auxiliary.generic import map_stage
from sdpa_graph.passes.schedule.auxiliary.staging import Staging


class StagedRowSum(NamedTuple):
    """The loop makes the `addition`. The sums are then read by `dq`'s epilogue, or by `stages`."""

    dq: Accumulation | None
    addition: Store | None
    stages: list[Stage]


def staged_row_sum(region: BackwardRegion, queries: Staging) -> StagedRowSum:
    dq, row_sum, i = region.dq, region.row_sum, region.domain.i
    if row_sum is None:
        return StagedRowSum(dq, None, [])
    sums = queries.vectors([constant(0.0)], "row_sums")
    at = queries.sequence, region.domain.h, ZERO, queries.place(i)
    addition = store(sums, at, slot("acc", i), Update.ADD)
    total = load(sums, at, queries.holds(i))
    writes = (substitute(write, {row_sum.result: total}) for write in (dq or row_sum).stores)
    stores = tuple(write for write in writes if isinstance(write, Store))
    if dq:
        return StagedRowSum(replace(dq, stores=stores), addition, [])
    rows = replace(region.domain, j=feature_axis(1))
    return StagedRowSum(None, addition, [map_stage("bwd_convert_sums", rows, stores)])
