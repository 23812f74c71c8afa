"""Stages for a backward region: one pass over the keys, with dQ summed in workspace."""

from collections.abc import Iterable
from functools import partial
from operator import is_

from sdpa_graph.nodes.dtypes import FLOAT, FP8, FP8_MAX, DataType
from sdpa_graph.nodes.elements import Buffer, Update, load, slot, store
from sdpa_graph.nodes.plan import Setting, Skeleton, Stage
from sdpa_graph.nodes.regions import BackwardRegion, Domain, Drain, Product
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ONE, ZERO, Value, cast, constant, maximum, substitute
from sdpa_graph.passes.schedule.backward_loop import BackwardLoop
from sdpa_graph.passes.schedule.computed_operands import ComputedOperands
from sdpa_graph.passes.schedule.generic import map_stage
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper import (
    KEY_BLOCK,
    WARPGROUP_ROWS,
    Copies,
    NotForHopperError,
    check_operands,
)
from sdpa_graph.passes.schedule.products import Features, flop
from sdpa_graph.passes.schedule.staging import (
    Staging,
    accumulator_order,
    heads_sharing,
    natural_order,
    paired_order,
)
from sdpa_graph.passes.schedule.tile_sizes import (
    backward_tiling,
    feature_block,
    tile_count,
    whole_rows,
)
from sdpa_graph.passes.schedule.workspace_rows import pack_sequences
from sdpa_graph.passes.simplify.factors import fold_factors

_ROW_BLOCK = 64
_MAX_ROW_VECTORS = 8
# fp16 sums of dQ stay under 2**15, half the type's range, which leaves room for rounding.
_HALF_SUM_LIMIT = 2.0**15
# Past this many keys, the rounding of so many fp16 additions would show in an amax.
_MAX_KEYS_FOR_HALF_SUMS = 2**16
_SMALLEST_E4M3 = 2.0**-9


def _grid(region: BackwardRegion, block_j: int) -> tuple[int, dict[str, int]]:
    domain = region.domain
    groups, key_tiles = domain.h.size // region.group, tile_count(domain.j, block_j)
    sizes = {"groups": groups, "group": region.group, "key_tiles": key_tiles}
    return domain.b.size * groups * key_tiles, sizes


def _epilogue(drain: Drain, values: Iterable[Value]) -> list[Value]:
    return [fold_factors(value, drain.feature) for value in values]


def _stage_name(region: BackwardRegion) -> str:
    return "bwd_dq_dk_dv" if region.dq else "bwd_dk_dv"


def _convert_stage(dq: Drain, queries: Staging, sums: Buffer, scale: Value) -> Stage:
    b, h, i, d = queries.region.b, queries.region.h, queries.row, dq.feature
    total = load(sums, (queries.sequence, h, queries.place(i), d), queries.holds(i))
    unscaled = cast(total, FLOAT) / scale
    stores = _epilogue(dq, (substitute(write, {dq.result: unscaled}) for write in dq.stores))
    blocks = {i: whole_rows(d, _ROW_BLOCK), d: feature_block(d)}
    return map_stage("bwd_convert_dq", Domain(b, h, i, d), stores, blocks)


def portable_stages(region: BackwardRegion, target: Target) -> list[Stage]:
    operands = ComputedOperands(region.domain)
    region = operands.backward(region)
    domain, drains = region.domain, region.drains
    b, h, i, j = domain.b, domain.h, domain.i, domain.j
    tiling = backward_tiling(target, region)
    features = Features(region.products, list(drains.values()), tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks})
    settings = features.add_hooks(hooks, domain)
    settings |= {f"{name}_width": 0 for name in ("dv", "dk", "dq")}
    for name, drain in drains.items():
        summed = j if name == "dq" else i
        operand = hooks.within(drain.operand, [summed, drain.feature], 0)
        hooks.add(f"{name}_operand", f"b h {summed.name} d", operand)
        settings |= {
            f"{name}_width": features.width(drain.feature),
            f"{name}_type": drain.weight_type,
        }
        if name != "dq":
            hooks.add(f"finish_{name}", "b h j d acc", stores=_epilogue(drain, drain.stores))

    loop = BackwardLoop(region, tiling.block_i, tiling.block_j)
    queries = Staging(domain, i, _ROW_BLOCK, packing=pack_sequences(b, i, _ROW_BLOCK, loop.keep))
    head, row = (queries.sequence, h), queries.place(i)
    rows = queries.vectors(loop.row_vectors())
    loop.add_hooks(hooks, queries, lambda n: load(rows, (*head, constant(n), row)))
    conversion = []
    if dq := region.dq:
        sums = queries.zeros("dq_sums", constant(0.0), dq.feature)
        mask = i.in_range & dq.feature.in_range
        addition = store(sums, (*head, row, dq.feature), dq.result, Update.ADD, mask)
        hooks.add("add_dq", "b h i d acc", stores=[addition])
        conversion.append(_convert_stage(dq, queries, sums, ONE))

    settings |= {"block_i": tiling.block_i, "block_j": tiling.block_j}
    programs, sizes = _grid(region, tiling.block_j)
    main = Stage(
        _stage_name(region),
        Skeleton.BACKWARD,
        programs * features.slices,
        hooks.finished(),
        settings | {"has_amax": region.amax is not None, "slices": features.slices},
        sizes,
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        flop=flop(domain, [*region.products, *drains.values()]),
    )
    return [
        *operands.stages("bwd"),
        *loop.tiles.stages,
        *queries.stages("bwd_dot_do_o"),
        main,
        *conversion,
    ]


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
        conversion.append(_convert_stage(dq, queries, sums, scale))
    settings: dict[str, Setting] = {"is_fp8": is_fp8, "has_dq": dq is not None}
    settings |= {"has_amax": region.amax is not None, "row_vectors": len(vectors)}
    for name, drain in (("dv", dv), ("dk", dk)):
        # A result leaves through the buffer that held dO or Q, so it must have their type.
        copied = copies.result(name, drain.stores, j, d, partial(is_, drain.operand.dtype))
        (result,) = _epilogue(drain, [ZERO if copied is None else copied.value])
        others = _epilogue(drain, (write for write in drain.stores if write is not copied))
        hooks.add(f"finish_{name}", "b h j d acc", result, others)
        settings[f"copies_{name}"] = copied is not None
    copies.add_hooks(hooks)

    programs, sizes = _grid(region, KEY_BLOCK)
    main = Stage(
        _stage_name(region),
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
