"""Stages for a backward region on Hopper."""

from functools import partial
from operator import is_

from sdpa_graph.nodes.dtypes import FLOAT, FP8, FP8_MAX, DataType
from sdpa_graph.nodes.elements import Update, slot
from sdpa_graph.nodes.plan import Setting, Skeleton, Stage
from sdpa_graph.nodes.regions import BackwardRegion, Domain, Drain, Product
from sdpa_graph.nodes.values import ONE, ZERO, Value, cast, constant, maximum
from sdpa_graph.passes.schedule.backward import convert_stage, epilogue, grid, stage_name
from sdpa_graph.passes.schedule.backward_loop import BackwardLoop
from sdpa_graph.passes.schedule.computed_operands import ComputedOperands
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper.copies import (
    KEY_BLOCK,
    WARPGROUP_ROWS,
    Copies,
    NotForHopperError,
    check_operands,
)
from sdpa_graph.passes.schedule.products import flop
from sdpa_graph.passes.schedule.staging import (
    Staging,
    accumulator_order,
    heads_sharing,
    natural_order,
    paired_order,
)
from sdpa_graph.passes.schedule.workspace_rows import pack_sequences

_MAX_ROW_VECTORS = 8
# fp16 sums of dQ stay under 2**15, half the type's range, which leaves room for rounding.
_HALF_SUM_LIMIT = 2.0**15
# Past this many keys, the rounding of so many fp16 additions would show in an amax.
_MAX_KEYS_FOR_HALF_SUMS = 2**16
_SMALLEST_E4M3 = 2.0**-9


def _attention_parts(region: BackwardRegion) -> tuple[Product, Product, Drain, Drain]:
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

    features = [s.feature, dp.feature]
    activations = [s.rows.dtype, s.columns.dtype, dp.columns.dtype, dv.weight_type]
    gradients = [dp.rows.dtype, dk.weight_type, *([dq.weight_type] if dq else [])]
    if not {check_operands(activations, features), check_operands(gradients, features)} <= set(FP8):
        check_operands([*activations, *gradients], features)
    return s, dp, dv, dk


def _half_sum_scale(dq: Drain, domain: Domain, keys: Staging) -> Value | None:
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


def hopper_stages(region: BackwardRegion) -> list[Stage]:
    operands = ComputedOperands(region.domain)
    region = operands.backward(region)
    s, dp, dv, dk = _attention_parts(region)
    domain, d, dq = region.domain, s.feature, region.dq
    b, i, j = domain.b, domain.i, domain.j
    q, k, do, v = s.rows, s.columns, dp.rows, dp.columns
    is_fp8 = q.dtype in FP8
    loop = BackwardLoop(region, WARPGROUP_ROWS, KEY_BLOCK)
    vectors = loop.row_vectors() or [ONE]
    if len(vectors) > _MAX_ROW_VECTORS:
        raise NotForHopperError(f"it reads {len(vectors)} numbers for each query")

    copies = Copies(domain)
    copies.operand("q", q, i, d, WARPGROUP_ROWS)
    copies.operand("do", do, i, d, WARPGROUP_ROWS)
    # Each warpgroup makes half of dQ's features, so a swizzle must not span both halves of K.
    copies.operand("k", k, j, d, KEY_BLOCK, swizzle_bytes=d.size)
    copies.operand("v", v, j, d, KEY_BLOCK)
    order = accumulator_order if is_fp8 else natural_order
    packing = pack_sequences(b, i, WARPGROUP_ROWS, loop.keep)
    queries = Staging(domain, i, WARPGROUP_ROWS, order, packing=packing)
    packing = pack_sequences(b, j, KEY_BLOCK, loop.keep)
    keys = Staging(domain, j, KEY_BLOCK, paired_order, heads_sharing(k, domain.h), packing)
    copies.workspace("rows", queries.vectors(vectors), (WARPGROUP_ROWS,), queries)
    if is_fp8:
        turned = [("qt", q, queries), ("dot", do, queries), *([("kt", k, keys)] if dq else [])]
        for name, operand, staging in turned:
            transposed = staging.transposed(name, operand, d, WARPGROUP_ROWS)
            copies.workspace(name, transposed, (d.size, WARPGROUP_ROWS), staging)

    hooks = Hooks({i: WARPGROUP_ROWS, j: KEY_BLOCK, d: d.size})
    loop.add_hooks(hooks, queries, lambda n: slot(f"rows[{n}]", i))
    conversion = []
    if dq:
        half_scale = _half_sum_scale(dq, domain, keys)
        scale, sum_type = (ONE, FLOAT) if half_scale is None else (half_scale, DataType.HALF)
        sums = queries.zeros("dq_sums", constant(0.0, sum_type), d)
        copies.workspace("dq", sums, (WARPGROUP_ROWS, d.size // 2), queries)
        hooks.add("dq_term", "u acc", cast(dq.result * scale, sum_type))
        conversion.append(convert_stage(dq, queries, sums, scale))
    settings: dict[str, Setting] = {"is_fp8": is_fp8, "has_dq": dq is not None}
    settings |= {"has_amax": region.amax is not None, "row_vectors": len(vectors)}
    for name, drain in (("dv", dv), ("dk", dk)):
        # A result leaves through the buffer that held dO or Q, so it must have their type.
        copied = copies.result(name, drain.stores, j, d, partial(is_, drain.operand.dtype))
        (result,) = epilogue(drain, [ZERO if copied is None else copied.value])
        others = epilogue(drain, (write for write in drain.stores if write is not copied))
        hooks.add(f"finish_{name}", "b h j d acc", result, others)
        settings[f"copies_{name}"] = copied is not None
    copies.add_hooks(hooks)

    programs, sizes = grid(region, KEY_BLOCK)
    main = Stage(
        stage_name(region),
        Skeleton.HOPPER_BACKWARD,
        programs,
        hooks.finished(),
        settings | {"ring": 3 if is_fp8 else 2, "has_groups": region.group > 1},
        sizes | {"padded_rows": queries.rows},
        copies.maps,
        flop=flop(domain, [s, dp, *region.drains.values()]),
    )
    preparation = [*queries.stages("bwd_dot_do_o"), *keys.stages("bwd_transpose_k")]
    return [*operands.stages("bwd"), *loop.tiles.stages, *preparation, main, *conversion]
