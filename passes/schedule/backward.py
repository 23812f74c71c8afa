"""Stages for a backward region: one pass over the keys, with dQ summed in workspace."""

from collections.abc import Iterable

from sdpa_graph.nodes.dtypes import FLOAT, FP8, FP8_MAX, DataType
from sdpa_graph.nodes.elements import Buffer, Update, load, slot, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import BackwardRegion, Domain, Drain, Product
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import ONE, ZERO, Value, cast, constant, maximum, substitute
from sdpa_graph.passes.schedule.backward_loop import BackwardLoop
from sdpa_graph.passes.schedule.generic import map_stage
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper import (
    KEY_BLOCK,
    WARPGROUP_ROWS,
    Copies,
    NotForHopperError,
    check_operands,
)
from sdpa_graph.passes.schedule.staging import (
    Staging,
    accumulator_order,
    heads_sharing,
    natural_order,
    paired_order,
)
from sdpa_graph.passes.schedule.tile_sizes import backward_tiling, feature_block, tile_count
from sdpa_graph.passes.simplify.factors import fold_factors

_ROW_BLOCK = 64
_MAX_ROW_VECTORS = 8
# fp16 sums of dQ stay under 2**15, half the type's range, which leaves room for rounding.
_HALF_SUM_LIMIT = 2.0**15
# Past this many keys, the rounding of so many fp16 additions would show in an amax.
_MAX_KEYS_FOR_HALF_SUMS = 2**16
_SMALLEST_E4M3 = 2.0**-9


def _flop(region: BackwardRegion) -> int:
    domain = region.domain
    matmuls = [each for each in (*region.products, region.dv, region.dk, region.dq) if each]
    features = sum(matmul.feature.size for matmul in matmuls)
    return 2 * domain.b.size * domain.h.size * domain.i.size * domain.j.size * features


def _grid(region: BackwardRegion, block_j: int) -> tuple[int, dict[str, int]]:
    domain = region.domain
    groups, key_tiles = domain.h.size // region.group, tile_count(domain.j, block_j)
    sizes = {"groups": groups, "group": region.group, "key_tiles": key_tiles}
    return domain.b.size * groups * key_tiles, sizes


def _epilogue(drain: Drain, values: Iterable[Value]) -> list[Value]:
    return [fold_factors(value, drain.feature) for value in values]


def _convert_stage(domain: Domain, dq: Drain, sums: Buffer, scale: Value) -> Stage:
    d = dq.feature
    total = cast(load(sums, (domain.b, domain.h, domain.i, d)), FLOAT) / scale
    stores = _epilogue(dq, (substitute(write, {dq.result: total}) for write in dq.stores))
    blocks = {domain.i: _ROW_BLOCK, d: feature_block(d)}
    return map_stage("bwd_convert_dq", Domain(domain.b, domain.h, domain.i, d), stores, blocks)


def portable_stages(region: BackwardRegion, target: Target) -> list[Stage]:
    domain = region.domain
    b, h, i, j = domain.b, domain.h, domain.i, domain.j
    products = dict(zip(("s", "dp"), region.products, strict=False))
    named_drains = {"dv": region.dv, "dk": region.dk, "dq": region.dq}
    drains = {name: drain for name, drain in named_drains.items() if drain}
    matmuls: dict[str, Product | Drain] = {**products, **drains}
    features = {matmul.feature: feature_block(matmul.feature) for matmul in matmuls.values()}
    dtypes = [p.rows.dtype for p in region.products] + [drain.dtype for drain in drains.values()]
    tiling = backward_tiling(target, max(dtypes, key=lambda t: t.itemsize), max(features.values()))

    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features})
    for name, product in products.items():
        d = product.feature
        hooks.add(f"{name}_rows", "b h i d", hooks.within(product.rows, [i, d], 0))
        hooks.add(f"{name}_columns", "b h j d", hooks.within(product.columns, [j, d], 0))
    for name, drain in drains.items():
        summed = j if name == "dq" else i
        operand = hooks.within(drain.operand, [summed, drain.feature], 0)
        hooks.add(f"{name}_operand", f"b h {summed.name} d", operand)
        if name != "dq":
            hooks.add(f"finish_{name}", "b h j d acc", stores=_epilogue(drain, drain.stores))

    loop, staging = BackwardLoop(region), Staging(domain, i, _ROW_BLOCK)
    rows = staging.vectors(loop.row_vectors())
    loop.add_hooks(hooks, staging, lambda n: load(rows, (b, h, constant(n), i)))
    conversion = []
    if dq := region.dq:
        sums = staging.zeros("dq_sums", constant(0.0), dq.feature)
        addition = store(sums, (b, h, i, dq.feature), dq.result, Update.ADD)
        hooks.add("add_dq", "b h i d acc", stores=[addition])
        conversion.append(_convert_stage(domain, dq, sums, ONE))

    settings = {
        "block_i": tiling.block_i,
        "block_j": tiling.block_j,
        "has_amax": region.amax is not None,
    }
    for name in ("s", "dp", *named_drains):  # an absent matmul has no features
        settings[f"{name}_features"] = features[matmuls[name].feature] if name in matmuls else 0
    programs, sizes = _grid(region, tiling.block_j)
    main = Stage(
        "bwd_dq_dk_dv",
        Skeleton.BACKWARD,
        programs,
        hooks.finished(),
        settings,
        sizes,
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        flop=_flop(region),
    )
    return [*staging.stages("bwd_dot_do_o"), main, *conversion]


def _attention_parts(region: BackwardRegion) -> tuple[Product, Product, Drain, Drain, Drain]:
    """The Hopper kernel loads four operands, and uses three of them twice."""
    dv, dk, dq = region.dv, region.dk, region.dq
    if len(region.products) < 2 or not (dv and dk and dq):
        raise NotForHopperError("it does not compute all of dQ, dK and dV")
    s, dp = region.products
    reused = (dv.operand, dp.rows), (dk.operand, s.rows), (dq.operand, s.columns)
    if dq.weight is not dk.weight or any(a is not b for a, b in reused):
        raise NotForHopperError("its five matmuls do not share operands as attention's do")
    return s, dp, dv, dk, dq


def _half_sum_scale(dq: Drain, domain: Domain, keys: Staging) -> Value | None:
    """A scale under which dQ can be summed in fp16, or None if it needs fp32.

    It comes from the data, never from the user's scales, so a stale one cannot spoil the amax.
    No sum exceeds keys * 448 * amax(K), and e4m3's narrow range keeps small ones above underflow.
    """
    results = [write.buffer.dtype for write in dq.stores if write.update is Update.SET]
    is_coarse = dq.dtype is DataType.FP8_E4M3 and all(dtype in FP8 for dtype in results)
    if not is_coarse or domain.j.size > _MAX_KEYS_FOR_HALF_SUMS:
        return None
    largest_key = maximum(keys.amax("largest_key", dq.operand), _SMALLEST_E4M3)
    return _HALF_SUM_LIMIT / FP8_MAX[dq.dtype] / (largest_key * domain.j.extent)


def hopper_stages(region: BackwardRegion) -> list[Stage]:
    s, dp, dv, dk, dq = _attention_parts(region)
    domain, d = region.domain, s.feature
    i, j = domain.i, domain.j
    q, k, do, v = s.rows, s.columns, dp.rows, dp.columns
    dtype, _ = check_operands([q, k, do, v], [d, dp.feature])
    is_fp8 = dtype in FP8
    loop = BackwardLoop(region)
    vectors = loop.row_vectors() or [ONE]
    if len(vectors) > _MAX_ROW_VECTORS:
        raise NotForHopperError(f"it reads {len(vectors)} numbers for each query")

    copies = Copies(domain)
    copies.operand("q", q, i, d, WARPGROUP_ROWS)
    copies.operand("do", do, i, d, WARPGROUP_ROWS)
    # Each warpgroup makes half of dQ's features, so a swizzle must not span both halves of K.
    copies.operand("k", k, j, d, KEY_BLOCK, swizzle_bytes=d.size)
    copies.operand("v", v, j, d, KEY_BLOCK)
    queries = Staging(domain, i, WARPGROUP_ROWS, accumulator_order if is_fp8 else natural_order)
    keys = Staging(domain, j, KEY_BLOCK, paired_order, heads_sharing(k, domain.h))
    copies.workspace("rows", queries.vectors(vectors), (WARPGROUP_ROWS,))
    if is_fp8:
        for name, operand, staging in (("qt", q, queries), ("dot", do, queries), ("kt", k, keys)):
            transposed = staging.transposed(name, operand, d, WARPGROUP_ROWS)
            copies.workspace(name, transposed, (d.size, WARPGROUP_ROWS), staging.group)
    half_scale = _half_sum_scale(dq, domain, keys)
    scale, sum_type = (ONE, FLOAT) if half_scale is None else (half_scale, DataType.HALF)
    sums = queries.zeros("dq_sums", constant(0.0, sum_type), d)
    copies.workspace("dq", sums, (WARPGROUP_ROWS, d.size // 2))

    hooks = Hooks({i: WARPGROUP_ROWS, j: KEY_BLOCK, d: d.size})
    loop.add_hooks(hooks, queries, lambda n: slot(f"rows[{n}]", i))
    hooks.add("dq_term", "u acc", cast(dq.result * scale, sum_type))
    settings = {"is_fp8": is_fp8, "has_amax": region.amax is not None, "row_vectors": len(vectors)}
    for name, drain in (("dv", dv), ("dk", dk)):
        # A result leaves through the buffer that held Q or dO, so it must have their type.
        copied = copies.result(name, drain.stores, j, d, lambda result: result is dtype)
        (result,) = _epilogue(drain, [ZERO if copied is None else copied.value])
        others = _epilogue(drain, (write for write in drain.stores if write is not copied))
        hooks.add(f"finish_{name}", "b h j d acc", result, others)
        settings[f"copies_{name}"] = copied is not None
    copies.add_hooks(hooks)

    programs, sizes = _grid(region, KEY_BLOCK)
    main = Stage(
        "bwd_dq_dk_dv",
        Skeleton.HOPPER_BACKWARD,
        programs,
        hooks.finished(),
        settings | {"ring": 3 if is_fp8 else 2, "has_groups": region.group > 1},
        sizes | {"padded_rows": sums.shape[2]},
        copies.maps,
        flop=_flop(region),
    )
    preparation = [*queries.stages("bwd_dot_do_o"), *keys.stages("bwd_transpose_k")]
    return [*preparation, main, _convert_stage(domain, dq, sums, scale)]
