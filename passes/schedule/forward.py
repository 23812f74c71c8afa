"""Stages for a forward region."""

from sdpa_graph.nodes.dtypes import FLOAT, FP8, FP8_HEADROOM_BITS
from sdpa_graph.nodes.elements import Store, Update, slot, store
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import INFINITY, ONE, ZERO, Value, all_of, walk, where
from sdpa_graph.passes.schedule.bounds import FIRST, LAST, loop_bounds, tile_mask
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.hopper import KEY_BLOCK, WARPGROUP_ROWS, Copies, check_operands
from sdpa_graph.passes.schedule.masks import assuming, support, visible
from sdpa_graph.passes.schedule.staging import Staging, accumulator_order, heads_sharing
from sdpa_graph.passes.schedule.tile_sizes import feature_block, forward_tiling, tile_count
from sdpa_graph.passes.simplify.factors import fold_factors, split_factor
from sdpa_graph.passes.simplify.identities import simplify

_FINISH = "b h i d acc peak total unit"


def _loop_hooks(region: ForwardRegion, hooks: Hooks) -> dict[str, int]:
    """The hooks that both families call in the loop over keys."""
    i, j, s = region.domain.i, region.domain.j, region.product.result
    weight, softmax = region.drain.weight, region.softmax
    score: Value = s
    factor: Value = ONE
    conditions = visible(softmax.score) if softmax else support([weight])
    keep = all_of([*conditions, j.in_range])
    weight = fold_factors(assuming(weight, conditions, i, j), i, j)
    has_plain_scores = False
    if softmax:
        score = fold_factors(assuming(softmax.score, conditions, i, j), i, j)
        core, core_factor = split_factor(score, i, j)
        has_plain_scores = core is s and s not in walk([weight])
        if has_plain_scores:
            score, factor = core, core_factor

    hooks.add("factor", "b h", factor)
    hooks.add("bounds", "b h first last", loop_bounds(keep, j, i))
    mask = tile_mask(keep, j, i)
    hooks.add("score", "u b h i j s", where(mask, score, -INFINITY), interior=score)
    is_bare = softmax is not None and weight is softmax.e
    hooks.add(
        "weight", "u b h i j s e", weight if is_bare else where(mask, weight, 0.0), interior=weight
    )
    return {
        "has_softmax": softmax is not None,
        "has_plain_scores": has_plain_scores,
        "headroom_bits": FP8_HEADROOM_BITS if region.drain.dtype in FP8 else 0,
    }


def _epilogue(region: ForwardRegion, value: Value) -> Value:
    return fold_factors(value, region.drain.feature) if region.softmax else value


def _amax_by_rows(region: ForwardRegion, write: Store) -> Store:
    """An amax of the scaled sums needs only each row's largest sum, which the kernel supplies."""
    core, factor = split_factor(simplify(write.value), region.drain.feature)
    if write.update is not Update.AMAX or core is not region.drain.result:
        return write
    largest = slot("largest", region.domain.i)
    return store(write.buffer, write.indices, largest * factor, write.update)


def _flop(region: ForwardRegion) -> int:
    domain, features = region.domain, region.product.feature.size + region.drain.feature.size
    return 2 * domain.b.size * domain.h.size * domain.i.size * domain.j.size * features


def portable_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    domain, product, drain = region.domain, region.product, region.drain
    i, j = domain.i, domain.j
    d_qk, d_v = feature_block(product.feature), feature_block(drain.feature)
    widest_type = FLOAT if FLOAT in (product.rows.dtype, drain.dtype) else drain.dtype
    tiling = forward_tiling(target, widest_type, max(d_qk, d_v))
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, product.feature: d_qk, drain.feature: d_v})
    hooks.add("q", "b h i d", hooks.within(product.rows, [i, product.feature], 0))
    hooks.add("k", "b h j d", hooks.within(product.columns, [j, product.feature], 0))
    hooks.add("v", "b h j d", hooks.within(drain.operand, [j, drain.feature], 0))
    settings = _loop_hooks(region, hooks)
    hooks.add("finish", _FINISH, stores=[_epilogue(region, write) for write in drain.stores])
    row_tiles = tile_count(i, tiling.block_i)
    stage = Stage(
        "fwd",
        Skeleton.FORWARD,
        domain.b.size * domain.h.size * row_tiles,
        hooks.finished(),
        settings | {"block_i": tiling.block_i, "block_j": tiling.block_j, "d_qk": d_qk, "d_v": d_v},
        {"heads": domain.h.size, "row_tiles": row_tiles},
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        flop=_flop(region),
    )
    return [stage]


def hopper_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    domain, product, drain = region.domain, region.product, region.drain
    i, j, d = domain.i, domain.j, drain.feature
    dtype, _ = check_operands([product.rows, product.columns, drain.operand], [product.feature, d])
    copies = Copies(domain)
    copies.operand("q", product.rows, i, d, WARPGROUP_ROWS)
    copies.operand("k", product.columns, j, d, KEY_BLOCK)
    group = heads_sharing(drain.operand, domain.h)
    staging = Staging(domain, j, KEY_BLOCK, accumulator_order, group)
    if dtype in FP8:
        transposed = staging.transposed("v_transposed", drain.operand, d, KEY_BLOCK)
        copies.workspace("v", transposed, (d.size, KEY_BLOCK), group)
    else:
        copies.operand("v", drain.operand, j, d, KEY_BLOCK)
    copied = copies.result("o", drain.stores, i, d, lambda t: t.is_float and t.itemsize <= 2)

    block_i = 2 * WARPGROUP_ROWS
    hooks = Hooks({i: block_i, j: KEY_BLOCK, d: d.size})
    copies.add_hooks(hooks)
    settings = _loop_hooks(region, hooks)
    others = [_amax_by_rows(region, write) for write in drain.stores if write is not copied]
    hooks.add(
        "finish",
        f"{_FINISH} largest",
        ZERO if copied is None else _epilogue(region, copied.value),
        [_epilogue(region, write) for write in others],
    )

    # Where the work varies from tile to tile, a program takes a long one and a short one together.
    (bounds,) = (hook for hook in hooks.finished() if hook.name == "bounds")
    tiles = domain.b.size * domain.h.size * tile_count(i, block_i)
    is_uneven = not {FIRST, LAST}.isdisjoint(walk(bounds.roots))
    run = 2 if is_uneven and tiles > target.processors else 1
    settings |= {"copies_o": copied is not None, "ring": 2 if dtype.itemsize * d.size > 128 else 4}
    # FP8 has a second accumulator, which leaves no registers for Q at the larger head size.
    q_in_registers = not (dtype in FP8 and d.size == 128)
    # A Q that stays in shared memory is in use to the end, so the next one needs blocks of its own.
    settings |= {"q_in_registers": q_in_registers, "q_ring": 2 if q_in_registers else 4}
    stage = Stage(
        "fwd",
        Skeleton.HOPPER_FORWARD,
        min(target.processors, -(-tiles // run)),
        hooks.finished(),
        settings,
        {"heads": domain.h.size, "row_tiles": tile_count(i, block_i), "tiles": tiles, "run": run},
        copies.maps,
        flop=_flop(region),
    )
    return [*staging.stages("fwd_transpose_v"), stage]
