"""Stages for a forward region in the portable kernel."""

from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion, flop
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.auxiliary.scans import Scans
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.loops.forward import FINISH, ForwardLoop, epilogue
from sdpa_graph.passes.schedule.portable.features import Features, add_operand, live_rows
from sdpa_graph.passes.schedule.portable.fp8_pairs import fp8_pairs
from sdpa_graph.passes.schedule.portable.order import ranking
from sdpa_graph.passes.schedule.portable.tilings import forward_tiling
from sdpa_graph.passes.schedule.rewrites.decoding import is_block_sparse, skipping_hidden_keys
from sdpa_graph.passes.schedule.rewrites.head_packing import packable_heads
from sdpa_graph.passes.schedule.rewrites.split_kv import Shares
from sdpa_graph.passes.schedule.rewrites.spreading import sharers, spread
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES, tile_count


def portable_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    tiling = forward_tiling(target, region, packable_heads(region))
    shares = Shares(tiling.resident * sharers(target), tiling.block_i, tiling.block_j)
    return spread(region, shares, partial(_portable, target=target), copies_rows=False)


def _portable(name: str, region: ForwardRegion, target: Target) -> list[Stage]:
    is_decoding = region.domain.i.size <= FEW_QUERIES
    if is_decoding:
        region = skipping_hidden_keys(region)
    domain, accumulation = region.domain, region.accumulation
    i, j = domain.i, domain.j
    tiling = forward_tiling(target, region)
    features = Features(region.products, [accumulation], tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks}, domain)
    may_list = not is_decoding or is_block_sparse(region, tiling.block_j)
    loop = ForwardLoop(name, region, tiling.block_i, tiling.block_j, may_list=may_list)
    # The interior needs no guard for keys that no window reaches, since it ends before them.
    end = None if loop.places.is_listed else live_rows(accumulation.operand, j)
    loop = replace(loop, interior_end=end)
    settings = features.add_hooks(hooks, domain, j, end)
    # A tile of few rows waits for memory, so masks are free, and one loop keeps its pipeline full.
    is_thin = is_decoding and tiling.block_i < FEW_QUERIES
    v_width = features.width(accumulation.feature)
    pairs = fp8_pairs(region, v_width) if is_thin and target.is_hopper else None
    add_operand(
        hooks,
        "v",
        pairs.operand if pairs else accumulation.operand,
        (j, accumulation.feature),
        j,
        end,
    )
    settings |= loop.add_hooks(hooks)
    if not region.softmax:
        loop.add_shortcuts(hooks)
    scans = Scans(accumulation.stores)
    settings |= scans.add_hooks(hooks, tiling.warps)
    hooks.add("finish", f"{FINISH} found", stores=[epilogue(region, x) for x in scans.stores])

    settings |= {
        "block_i": tiling.block_i,
        "block_j": tiling.block_j,
        "slices": features.slices,
        "v_width": v_width,
        "weight_type": accumulation.weight_type,
        "has_interior": not is_thin,
        "has_pairs": pairs is not None,
        **(pairs.settings if pairs else {}),
    }
    programs, sizes = ranking(
        target, domain.b.size, domain.heads, tile_count(i, tiling.block_i), loop.places.is_uneven
    )
    stage = Stage(
        name,
        Skeleton.FORWARD,
        programs * features.slices,
        hooks.finished(),
        settings,
        sizes,
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        registers=tiling.registers,
        flop=flop(domain, [*region.products, accumulation]),
    )
    return [*loop.places.stages, stage]
