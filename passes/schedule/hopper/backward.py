"""Stages for a backward region on Hopper."""

import math
from collections.abc import Iterable

from sdpa_graph.nodes.dtypes import FLOAT, FP8, FP8_MAX, DataType
from sdpa_graph.nodes.elements import Axis, Update, slot
from sdpa_graph.nodes.plan import Hook, Setting, Skeleton, Stage
from sdpa_graph.nodes.regions import Accumulation, BackwardRegion, Domain, Product, flop
from sdpa_graph.nodes.targets import HOPPER_ONE_PASS_FEATURES, Target
from sdpa_graph.nodes.values import ONE, ZERO, Value, all_of, cast, constant, maximum
from sdpa_graph.passes.schedule.auxiliary.staging import Staging, natural_order
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import pack_sequences
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper.backward_tiling import fit_backward
from sdpa_graph.passes.schedule.hopper.copies import Copies, bias_stand_in
from sdpa_graph.passes.schedule.hopper.limits import (
    WARPGROUP_ROWS,
    NotForHopperError,
    check_operands,
    check_transposable,
    padded_size,
    parts_of,
)
from sdpa_graph.passes.schedule.hopper.row_orders import (
    accumulator_order,
    conflict_free_order,
    paired_order,
)
from sdpa_graph.passes.schedule.hopper.work import Sharing, may_write
from sdpa_graph.passes.schedule.loops.backward import BackwardLoop
from sdpa_graph.passes.schedule.loops.backward_results import convert_stage, epilogue, stage_name
from sdpa_graph.passes.schedule.masks.bounds import FIRST, prefix_length
from sdpa_graph.passes.schedule.rewrites.precomputing import Precomputing
from sdpa_graph.passes.simplify.groups import heads_sharing
from sdpa_graph.passes.simplify.identities import conjuncts

_MAX_ROW_VECTORS = 8
# Unless this many of a head's key tiles run together, dQ's additions go all the way to memory.
_NEIGHBOURS = 4
# fp16 sums of dQ stay under 2**15, half the type's range, which leaves room for rounding.
_HALF_SUM_LIMIT = 2.0**15
# Past this many keys, the rounding of so many fp16 additions would show in an amax.
_MAX_KEYS_FOR_HALF_SUMS = 2**16
_SMALLEST_E4M3 = 2.0**-9


def _attention_parts(region: BackwardRegion) -> tuple[Product, Product, Accumulation, Accumulation]:
    """The Hopper kernel loads four operands, and uses up to three of them twice."""
    dv, dk, dq = region.dv, region.dk, region.dq
    if len(region.products) < 2 or not (dv and dk):
        raise NotForHopperError("it does not compute both dK and dV")
    s, dp = region.products
    reused = [(dv.operand, dp.rows), (dk.operand, s.rows)]
    if dq:
        reused += [(dq.operand, s.columns), (dq.weight, dk.weight)]
    if any(a is not b for a, b in reused):
        raise NotForHopperError("its matmuls do not share operands as attention's do")

    operands = [s.rows, s.columns, dp.rows, dp.columns]
    weight_types = [accumulation.weight_type for accumulation in region.accumulations.values()]
    check_operands([*weight_types, *(x.dtype for x in operands)], [s.feature, dp.feature])
    if dv.weight_type is not s.rows.dtype or set(weight_types[1:]) != {dp.rows.dtype}:
        raise NotForHopperError("P is not rounded to the type of Q, or dS to that of dO")
    return s, dp, dv, dk


def _half_sum_scale(dq: Accumulation, domain: Domain, keys: Staging) -> Value | None:
    """A scale under which dQ can be summed in fp16, or None if it needs fp32.

    It comes from the data, never from the user's scales, so a stale one cannot spoil the amax.
    No sum exceeds keys * 448 * amax(K), and e4m3's narrow range keeps small ones above underflow.
    """
    results = [write.buffer.dtype for write in dq.stores if write.update is Update.SET]
    is_e4m3 = dq.weight_type is dq.operand.dtype is DataType.FP8_E4M3
    is_coarse = is_e4m3 and all(dtype in FP8 for dtype in results)
    if not is_coarse or domain.j.size > _MAX_KEYS_FOR_HALF_SUMS:
        return None
    largest_key = maximum(keys.amax("largest_key", dq.operand), _SMALLEST_E4M3)
    return _HALF_SUM_LIMIT / FP8_MAX[dq.weight_type] / (largest_key * domain.j.extent)


def hopper_stages(region: BackwardRegion, target: Target) -> list[Stage]:
    operands = Precomputing(region.domain)
    region = operands.backward(region)
    s, dp, dv, dk = _attention_parts(region)
    domain, dq = region.domain, region.dq
    b, i, j = domain.b, domain.i, domain.j
    is_wide = max(s.feature.size, dp.feature.size) > HOPPER_ONE_PASS_FEATURES
    if is_wide and (dq or region.amax is not None or s.rows.dtype in FP8):
        raise NotForHopperError(f"in FP8 or with dQ, heads stop at {HOPPER_ONE_PASS_FEATURES}")
    loop = BackwardLoop(region, WARPGROUP_ROWS, WARPGROUP_ROWS * (1 if is_wide else 2))
    key_count = loop.places.tiles.own
    if loop.vector_count > _MAX_ROW_VECTORS:
        raise NotForHopperError(f"it reads {loop.vector_count} numbers for each query")

    copies = Copies(domain)
    order = accumulator_order if s.rows.dtype in FP8 else natural_order
    packing = pack_sequences(b, i, WARPGROUP_ROWS, loop.keep)
    queries = Staging(domain, i, WARPGROUP_ROWS, order, packing=packing)
    packing = pack_sequences(b, j, key_count, loop.keep)
    keys = Staging(domain, j, key_count, paired_order, heads_sharing(s.columns, domain.h), packing)
    _map_operands(copies, region, queries, keys)
    copies.workspace("rows", queries.vectors(loop.row_vectors()), (WARPGROUP_ROWS,), queries)

    half_scale = _half_sum_scale(dq, domain, keys) if dq else None
    scale, sum_type = (ONE, FLOAT) if half_scale is None else (half_scale, DataType.HALF)
    tiling = fit_backward(region, target, loop, sum_type, copies.find_bias(loop.interior))
    if (bias := tiling.bias) is not None:
        copies.operand("bias", bias, i, j, (WARPGROUP_ROWS, WARPGROUP_ROWS))
    features = {each.feature: math.prod(parts_of(each.feature)) for each in (s, dp)}
    hooks = Hooks(
        {i: WARPGROUP_ROWS, j: key_count, **features}, stand_ins=bias_stand_in(bias, domain)
    )
    loop.add_hooks(hooks, queries, lambda n: slot(f"rows[{n % loop.vector_count}]", i))
    conversion = []
    if dq:
        sums = queries.zeros("dq_sums", constant(0.0, sum_type), dq.feature)
        copies.workspace("dq", sums, (WARPGROUP_ROWS, padded_size(dq.feature) // 2), queries)
        hooks.add("dq_term", "u acc", cast(dq.result * scale, sum_type))
        places = conflict_free_order if sum_type is FLOAT else natural_order
        conversion.append(convert_stage(dq, queries, sums, scale, places))
    settings = dict(tiling.settings)
    for name, accumulation in (("dv", dv), ("dk", dk)):
        settings |= _add_epilogue(hooks, copies, name, accumulation, tiling.outbox_bytes)
    copies.add_hooks(hooks)

    sharing = Sharing(loop.places, domain.h.size // region.group, target, bias, _NEIGHBOURS)
    sharing.add_hooks(hooks, may_write((*dv.stores, *dk.stores), j) | _may_see(loop, b, j))
    finished = hooks.finished()
    settings |= {
        "group": region.group,
        "interleaved": _interleaved_heads(region, finished) if loop.places.only_start_moves else 1,
    }
    main = Stage(
        stage_name(region),
        Skeleton.HOPPER_WIDE_BACKWARD if is_wide else Skeleton.HOPPER_BACKWARD,
        sharing.programs,
        finished,
        settings,
        {"total": sharing.total, "padded_rows": queries.rows},
        copies.maps,
        flop=flop(domain, [s, dp, *region.accumulations.values()]),
    )
    preparation = [*queries.stages("bwd_dot_do_o"), *keys.stages("bwd_transpose_k")]
    return [*operands.stages("bwd"), *loop.places.stages, *preparation, main, *conversion]


def _add_epilogue(
    hooks: Hooks, copies: Copies, name: str, accumulation: Accumulation, outbox_bytes: int
) -> dict[str, Setting]:
    parts, width = parts_of(accumulation.feature)
    copied = copies.result(
        name, accumulation.stores, copies.domain.j, accumulation.feature, width, outbox_bytes
    )
    (result,) = epilogue(accumulation, [ZERO if copied is None else copied.value])
    others = epilogue(accumulation, (write for write in accumulation.stores if write is not copied))
    hooks.add(f"finish_{name}", "b h j d acc", result, others)
    return {f"copies_{name}": copied is not None, f"{name}_parts": parts, f"{name}_width": width}


def _interleaved_heads(region: BackwardRegion, hooks: Iterable[Hook]) -> int:
    """A group's heads take each tile of queries in turn, if they agree on all that is done once."""
    once = (x for hook in hooks if hook.name in ("uniforms", "bounds", "tile") for x in hook.roots)
    return math.gcd(region.group, *(heads_sharing(x, region.domain.h) for x in once))


def _may_see(loop: BackwardLoop, b: Axis, j: Axis) -> Value:
    """False if the keys from FIRST on lie past their sequence's end."""
    lengths = (prefix_length(each, j) for each in conjuncts(loop.keep) if each.axes <= {b, j})
    return all_of(length > FIRST for length in lengths if length is not None)


def _map_operands(copies: Copies, region: BackwardRegion, queries: Staging, keys: Staging) -> None:
    (s, dp), i, j = region.products, region.domain.i, region.domain.j
    d, d_v = padded_size(s.feature), padded_size(dp.feature)
    copies.operand("q", s.rows, i, s.feature, (WARPGROUP_ROWS, d))
    copies.operand("do", dp.rows, i, dp.feature, (WARPGROUP_ROWS, d_v))
    # Each warpgroup makes half of dQ's features, so a swizzle must not span both halves of K.
    copies.operand("k", s.columns, j, s.feature, (keys.block, d), swizzle_bytes=min(d, 128))
    copies.operand("v", dp.columns, j, dp.feature, (keys.block, d_v))
    if s.rows.dtype not in FP8:
        return
    if s.feature is not dp.feature:
        raise NotForHopperError("its FP8 heads have two sizes")
    check_transposable(s.feature)
    turned = [("qt", s.rows, queries), ("dot", dp.rows, queries)]
    for name, operand, staging in turned + [("kt", s.columns, keys)] * (region.dq is not None):
        transposed = staging.transposed(name, operand, s.feature, WARPGROUP_ROWS)
        copies.workspace(name, transposed, (d, WARPGROUP_ROWS), staging)
