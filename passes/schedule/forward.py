"""Stages for a forward region."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import walk
from sdpa_graph.passes.schedule.computed_operands import ComputedOperands
from sdpa_graph.passes.schedule.decoding import is_block_sparse, skipping_hidden_keys
from sdpa_graph.passes.schedule.forward_loop import FINISH, ForwardLoop, epilogue
from sdpa_graph.passes.schedule.head_packing import packable_heads, packed
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.products import Features, add_operand, flop, ranking
from sdpa_graph.passes.schedule.split_kv import Shares, part_count, split
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES, tile_count
from sdpa_graph.passes.schedule.tilings import forward_tiling, is_looked_up


def portable_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    tiling = forward_tiling(target, region, packable_heads(region))
    shares = Shares(tiling.resident * sharers(target), tiling.block_i, tiling.block_j)
    return spread(region, shares, partial(_portable, target=target), copies_rows=False)


def sharers(target: Target) -> int:
    """How many processors a split of the keys is to fill."""
    return target.processors if target.splits_keys else 0


def spread(
    region: ForwardRegion,
    shares: Shares,
    kernel: Callable[[str, ForwardRegion], list[Stage]],
    copies_rows: bool,
) -> list[Stage]:
    """Packs and splits a region that has few queries. `kernel` gives the stages of what results."""
    drain, products = region.drain, region.products
    is_dq = drain.summation.is_repeatable or (
        len(products) > 1 and any(drain.operand is each.columns for each in products)
    )
    name, group = "bwd_dq" if is_dq else "fwd", packable_heads(region)
    remarks, combining = [], []
    if group > 1:
        region = packed(region, group)
        remarks.append(f"the queries of {group} heads in each tile")
    if name == "fwd" and (parts := part_count(region, shares)):
        region, stage = split(region, parts, shares.keys)
        combining.append(stage)
        remarks.insert(0, f"the keys in {parts} part{'s' * (parts > 1)}")
    # The copy engine needs evenly spaced rows, which packed ones are not.
    also = [region.products[0].rows] if copies_rows and group > 1 else []
    operands = ComputedOperands(region.domain, also)
    *preparation, main = kernel(name, operands.forward(region))
    main = replace(main, name="fwd_splitkv" if combining else name, remarks=tuple(remarks))
    return [*operands.stages(name), *preparation, main, *combining]


def _portable(name: str, region: ForwardRegion, target: Target) -> list[Stage]:
    is_decoding = region.domain.i.size <= FEW_QUERIES
    if is_decoding:
        region = skipping_hidden_keys(region)
    domain, drain = region.domain, region.drain
    i, j = domain.i, domain.j
    tiling = forward_tiling(target, region)
    features = Features(region.products, [drain], tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks}, domain)
    settings = features.add_hooks(hooks, domain, j)
    add_operand(hooks, "v", drain.operand, (j, drain.feature), j)
    may_list = not is_decoding or is_block_sparse(region, tiling.block_j)
    loop = ForwardLoop(name, region, tiling.block_i, tiling.block_j, may_list=may_list)
    settings |= loop.add_hooks(hooks)
    if not region.softmax:
        loop.add_shortcuts(hooks)
    hooks.add("finish", FINISH, stores=[epilogue(region, write) for write in drain.stores])

    # A tile of few rows waits for memory, so masks are free, and one loop keeps its pipeline full.
    is_thin = is_decoding and tiling.block_i < FEW_QUERIES
    # Hopper widens FP8 for such a tile anyway. Each copy looks its page up, so copies must be wide.
    is_fp8 = any(x.dtype in FP8 for x in walk([drain.operand]))
    widens_v = is_thin and is_fp8 and target.is_hopper and is_looked_up(drain.operand, j)
    settings |= {
        "block_i": tiling.block_i,
        "block_j": tiling.block_j,
        "slices": features.slices,
        "v_width": features.width(drain.feature),
        "weight_type": drain.weight_type,
        "has_interior": not is_thin,
        "widens_v": widens_v,
        "guards_loops": target.guards_loops,
    }
    programs, sizes = ranking(
        target, domain.b.size, domain.heads, tile_count(i, tiling.block_i), loop.tiles.is_uneven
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
        flop=flop(domain, [*region.products, drain]),
    )
    return [*loop.tiles.stages, stage]
