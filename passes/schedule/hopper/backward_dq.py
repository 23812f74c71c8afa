"""dQ beside dK and dV on Hopper: TMA adds each tile's term into workspace."""

from sdpa_graph.nodes.dtypes import FLOAT, FP8, FP8_MAX, DataType
from sdpa_graph.nodes.elements import Update
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Accumulation, Domain
from sdpa_graph.nodes.specs.feeds import SharedBlocks
from sdpa_graph.nodes.specs.hopper import QueryGradient
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.values import ONE, ZERO, Value, cast, constant, maximum
from sdpa_graph.passes.schedule.auxiliary.staging import Staging, natural_order
from sdpa_graph.passes.schedule.feeds.staged import workspace_map
from sdpa_graph.passes.schedule.grids import at_launch
from sdpa_graph.passes.schedule.hopper.limits import WARPGROUP_ROWS, padded_size
from sdpa_graph.passes.schedule.hopper.row_orders import conflict_free_order
from sdpa_graph.passes.schedule.loops.backward_results import convert_stage

# fp16 sums of dQ stay under 2**15, half the type's range, which leaves room for rounding.
_HALF_SUM_LIMIT = 2.0**15
# Past this many keys, the rounding of so many fp16 additions would show in an amax.
_MAX_KEYS_FOR_HALF_SUMS = 2**16
_SMALLEST_E4M3 = 2.0**-9


def query_gradient(
    dq: Accumulation, queries: Staging, keys: Staging
) -> tuple[QueryGradient, Stage]:
    """With the stage that finishes it."""
    half_scale = _half_sum_scale(dq, queries.domain, keys)
    scale, sum_type = (ONE, FLOAT) if half_scale is None else (half_scale, DataType.HALF)
    sums = queries.zeros("dq_sums", constant(0.0, sum_type), dq.feature)
    tensor_map, start = workspace_map(sums, (WARPGROUP_ROWS, padded_size(dq.feature) // 2), queries)
    spec = QueryGradient(
        ds=_exchanged(dq.weight_type, keys.block),
        term=Hook(cast(dq.result * scale, sum_type)),
        map=tensor_map,
        first_row=Hook(start + queries.place(ZERO)),
        head_rows=at_launch("padded_rows", queries.rows),
    )
    order = conflict_free_order if sum_type is FLOAT else natural_order
    return spec, convert_stage(dq, queries, sums, scale, order)


def _exchanged(dtype: DataType, keys: int) -> SharedBlocks:
    """Two tiles of dS, as [key, query]. In FP8, each consumer's is [query, pair of keys]."""
    if dtype in FP8:
        shape = 2 * keys // WARPGROUP_ROWS, WARPGROUP_ROWS, WARPGROUP_ROWS // 2
        return SharedBlocks(dtype=DataType.HALF, shape=shape, swizzle_bytes=WARPGROUP_ROWS)
    return SharedBlocks(dtype=dtype, shape=(2, keys, WARPGROUP_ROWS), swizzle_bytes=128)


def _half_sum_scale(dq: Accumulation, domain: Domain, keys: Staging) -> Value | None:
    """A scale under which dQ can be summed in fp16, or None if it needs fp32.

    It comes from the data, never from the user's scales, so a stale one cannot spoil the amax.
    No sum exceeds keys * 448 * amax(K), and e4m3's narrow range keeps small ones above underflow.
    """
    results = [write.buffer.dtype for write in dq.stores if write.update is Update.SET]
    is_e4m3 = dq.weight_type is dq.operand.dtype is DataType.FP8_E4M3
    is_coarse = is_e4m3 and all(dtype is not FLOAT for dtype in results)
    if not is_coarse or domain.j.size > _MAX_KEYS_FOR_HALF_SUMS:
        return None
    largest_key = maximum(keys.amax("largest_key", dq.operand), _SMALLEST_E4M3)
    return _HALF_SUM_LIMIT / FP8_MAX[dq.weight_type] / (largest_key * domain.j.extent)
