"""Stages for a forward region in the portable kernel."""

from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import ForwardRegion, flop
from sdpa_graph.nodes.specs.portable import ForwardSpec, PairsSpec
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.auxiliary.scans import Scans
from sdpa_graph.passes.schedule.grids import ranked_grid
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.hooks import prepared
from sdpa_graph.passes.schedule.loops.forward import ForwardLoop, epilogue
from sdpa_graph.passes.schedule.portable.features import Features, live_rows, loading
from sdpa_graph.passes.schedule.portable.fp8_pairs import fp8_pairs
from sdpa_graph.passes.schedule.portable.tilings import forward_tiling, guards_loops
from sdpa_graph.passes.schedule.rewrites.decoding import is_block_sparse, skipping_hidden_keys
from sdpa_graph.passes.schedule.rewrites.head_packing import packable_heads
from sdpa_graph.passes.schedule.rewrites.split_kv import Shares
from sdpa_graph.passes.schedule.rewrites.spreading import sharers, spread
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES, tile_count


def forward_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    tiling = forward_tiling(target, region, packable_heads(region))
    shares = Shares(tiling.resident * sharers(target), tiling.block_i, tiling.block_j)
    return spread(region, shares, partial(_stages, target=target), copies_rows=False)


def _stages(region: ForwardRegion, target: Target) -> list[Stage]:
    is_decoding = region.domain.i.size <= FEW_QUERIES
    if is_decoding:
        region = skipping_hidden_keys(region)
    domain, accumulation = region.domain, region.accumulation
    i, j = domain.i, domain.j
    tiling = forward_tiling(target, region)
    features = Features(region.products, [accumulation], tiling.max_features)
    guards = Guards({i: tiling.block_i, j: tiling.block_j, **features.blocks})
    may_list = not is_decoding or is_block_sparse(region, tiling.block_j)
    loop = ForwardLoop(region, tiling.block_i, tiling.block_j, may_list=may_list)
    # The interior needs no guard for keys that no window reaches, since it ends before them.
    end = None if loop.places.is_listed else live_rows(accumulation.operand, j)
    loop = replace(loop, interior_end=end)
    # A tile of few rows waits for memory, so masks are free, and one loop keeps its pipeline full.
    is_thin = is_decoding and tiling.block_i < FEW_QUERIES
    width = features.width(accumulation.feature)
    pairs = fp8_pairs(region, width) if is_thin and target.has_wgmma else None
    operand = (pairs or accumulation).operand

    shape = domain.b.size, domain.heads, tile_count(i, tiling.block_i), features.slices
    # Under a causal mask, the last rows have the most work.
    grid = ranked_grid(target, shape, loop.places.is_uneven, last_tiles_first=True)
    s, dp = features.specs(guards, domain, j, end)
    scans = Scans(accumulation.stores)
    spec = ForwardSpec(
        work=grid.hook,
        block_i=tiling.block_i,
        block_j=tiling.block_j,
        fp32_precision=target.fp32_precision,
        s=s,
        dp=dp,
        width=width,
        operand=loading(guards, operand, (j, accumulation.feature), j, end),
        pairs=PairsSpec(dtype=pairs.dtype, has_ptx=target.is_nvidia) if pairs else None,
        loop=pairs.adapted(loop.spec()) if pairs else loop.spec(),
        has_interior=not is_thin,
        guards_loops=guards_loops(target),
        checks=scans.spec(tiling.warps),
        finish=Hook(stores=[epilogue(region, write) for write in scans.stores]),
    )
    stage = Stage(
        region.name,
        prepared(spec, guards, domain),
        grid.programs,
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        registers=tiling.registers,
        flop=flop(domain, [*region.products, accumulation]),
    )
    return [*loop.places.stages, stage]
