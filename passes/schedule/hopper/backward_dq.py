"""dQ beside dK and dV on Hopper: TMA adds each tile's term into workspace."""

from sdpa_graph.nodes.dtypes import FLOAT, FP8, FP8_MAX, INT8, DataType
from sdpa_graph.nodes.elements import Update
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Accumulation, Domain
from sdpa_graph.nodes.specs.feeds import SharedBlocks
from sdpa_graph.nodes.specs.hopper import QueryGradient
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.values import (
    ONE,
    ZERO,
    Pointwise,
    Value,
    apply,
    cast,
    constant,
    maximum,
    minimum,
    substitute,
)
from sdpa_graph.passes.schedule.auxiliary.staging import Staging, natural_order
from sdpa_graph.passes.schedule.feeds.staged import workspace_map
from sdpa_graph.passes.schedule.grids import at_launch
from sdpa_graph.passes.schedule.hopper.limits import WARPGROUP_ROWS, padded_size
from sdpa_graph.passes.schedule.hopper.row_orders import conflict_free_order
from sdpa_graph.passes.schedule.loops.backward_results import convert_stage
from sdpa_graph.passes.schedule.masks.bounds import FIRST
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.groups import group_size

# fp16 sums of dQ stay under 2**15, half the type's range, which leaves room for rounding.
_HALF_SUM_LIMIT = 2.0**15
# Past this many keys, the rounding of so many fp16 additions would show in an amax.
_MAX_KEYS_FOR_HALF_SUMS = 2**16
_SMALLEST_E4M3, _INT8_LIMIT = 2.0**-9, 128.0


def query_gradient(
    dq: Accumulation, queries: Staging, keys: Staging
) -> tuple[QueryGradient, Stage]:
    """With the stage that finishes it. The kernel multiplies dS by `kernel_operand`."""
    domain, d = queries.domain, dq.feature
    unit, is_half = _unit(dq, domain, keys.block), _has_half_sums(dq, domain)
    scale = _half_sum_scale(dq, unit, keys) if is_half else ONE
    sum_type = DataType.HALF if is_half else FLOAT
    sums = queries.zeros("dq_sums", constant(0.0, sum_type), d)
    tensor_map, start = workspace_map(sums, (WARPGROUP_ROWS, padded_size(d) // 2), queries)
    of_tile = scale if unit is None else scale * unit
    spec = QueryGradient(
        ds=_exchanged(dq.weight_type, keys.block),
        product_type=FLOAT if unit is None else DataType.HALF,
        scale=Hook(substitute(of_tile, {domain.j: minimum(FIRST, domain.j.extent - 1)})),
        map=tensor_map,
        first_row=Hook(start + queries.place(ZERO)),
        head_rows=at_launch("padded_rows", queries.rows),
    )
    order = conflict_free_order if sum_type is FLOAT else natural_order
    return spec, convert_stage(dq, queries, sums, scale, order)


def kernel_operand(dq: Accumulation, domain: Domain, keys: int) -> Value:
    """In its tile's `_unit`, if it has one."""
    if (unit := _unit(dq, domain, keys)) is None:
        return dq.operand
    return cast(cast(dq.operand, FLOAT) * apply(Op.ROUNDED, 1.0 / unit), dq.operand.dtype)


def _unit(dq: Accumulation, domain: Domain, keys: int) -> Value | None:
    """A power of two that bounds a tile's operand, if that is INT8 times one number.

    Within 1, e4m3 is still finer than those integers, and a tile's product fits fp16.
    """
    match dq.operand:
        case Pointwise(op=Op.CAST, args=(unrounded,)) if _has_half_sums(dq, domain):
            core, factor = split_factor(unrounded, dq.feature)
            is_int8 = isinstance(core, Pointwise) and core.op is Op.CAST
            if is_int8 and core.operands[0].dtype is INT8:
                if group_size(factor, domain.j) % keys == 0:
                    bound = minimum(abs(factor) * _INT8_LIMIT, FP8_MAX[dq.operand.dtype])
                    return apply(Op.POW2_CEIL, maximum(bound, _SMALLEST_E4M3))
    return None


def _exchanged(dtype: DataType, keys: int) -> SharedBlocks:
    """Two tiles of dS, as [key, query]. In FP8, each consumer's is [query, pair of keys]."""
    if dtype in FP8:
        shape = 2 * keys // WARPGROUP_ROWS, WARPGROUP_ROWS, WARPGROUP_ROWS // 2
        return SharedBlocks(dtype=DataType.HALF, shape=shape, swizzle_bytes=WARPGROUP_ROWS)
    return SharedBlocks(dtype=dtype, shape=(2, keys, WARPGROUP_ROWS), swizzle_bytes=128)


def _has_half_sums(dq: Accumulation, domain: Domain) -> bool:
    own = (write for write in dq.stores if dq.feature in write.axes)  # the rest are a row sum's
    results = [write.buffer.dtype for write in own if write.update is Update.SET]
    is_e4m3 = dq.weight_type is dq.operand.dtype is DataType.FP8_E4M3
    return is_e4m3 and FLOAT not in results and domain.j.size <= _MAX_KEYS_FOR_HALF_SUMS


def _half_sum_scale(dq: Accumulation, unit: Value | None, keys: Staging) -> Value:
    """A scale under which dQ can be summed in fp16. Beside a unit, fp16 holds it exactly.

    It comes from the data, never from the user's scales, so a stale one cannot spoil the amax.
    No sum exceeds keys * 448 * amax(K), and e4m3's narrow range keeps small ones above underflow.
    """
    largest = keys.amax("largest_key", dq.operand if unit is None else unit)
    share = (
        maximum(largest, _SMALLEST_E4M3)
        * keys.row.extent
        * (FP8_MAX[dq.weight_type] / _HALF_SUM_LIMIT)
    )
    return 1.0 / share if unit is None else apply(Op.ROUNDED, 1.0 / apply(Op.POW2_CEIL, share))
