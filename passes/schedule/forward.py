"""Stages for a forward region."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.plan import Skeleton, Stage
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.computed_operands import ComputedOperands
from sdpa_graph.passes.schedule.forward_loop import FINISH, ForwardLoop, epilogue
from sdpa_graph.passes.schedule.head_packing import packable_heads, packed
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.products import Features, flop
from sdpa_graph.passes.schedule.split_kv import part_count, split
from sdpa_graph.passes.schedule.tile_sizes import forward_tiling, tile_count

_QUERY_BLOCK = 128
# A processor holds one Hopper program, and about two portable ones.
_PORTABLE_OCCUPANCY = 2


def portable_stages(region: ForwardRegion, target: Target) -> list[Stage]:
    capacity = _PORTABLE_OCCUPANCY * sharers(target)
    return spread(region, capacity, partial(_portable, target=target), copies_rows=False)


def sharers(target: Target) -> int:
    """How many processors a split of the keys is to fill."""
    return target.processors if target.splits_keys else 0


def spread(
    region: ForwardRegion,
    capacity: int,
    kernel: Callable[[str, ForwardRegion], list[Stage]],
    copies_rows: bool,
) -> list[Stage]:
    """Packs and splits a region that has few queries. `kernel` gives the stages of what results."""
    drain, products = region.drain, region.products
    is_dq = drain.summation.is_repeatable or (
        len(products) > 1 and drain.operand is products[0].columns
    )
    domain, name = region.domain, "bwd_dq" if is_dq else "fwd"
    group = packable_heads(region)
    programs = domain.b.size * domain.h.size // group * -(-domain.i.size * group // _QUERY_BLOCK)
    remarks, combining = [], []
    if name == "fwd" and (parts := part_count(region, programs, capacity)):
        region, stage = split(region, parts)
        combining.append(stage)
        remarks.append(f"the keys in {parts} part{'s' * (parts > 1)}")
    if group > 1:
        region = packed(region, group)
        remarks.append(f"the queries of {group} heads in each tile")
    # The copy engine needs evenly spaced rows, which packed ones are not.
    also = [region.products[0].rows] if copies_rows and group > 1 else []
    operands = ComputedOperands(region.domain, also)
    *preparation, main = kernel(name, operands.forward(region))
    main = replace(main, name="fwd_splitkv" if combining else name, remarks=tuple(remarks))
    return [*operands.stages(name), *preparation, main, *combining]


def _portable(name: str, region: ForwardRegion, target: Target) -> list[Stage]:
    domain, drain = region.domain, region.drain
    i, j = domain.i, domain.j
    tiling = forward_tiling(target, region)
    features = Features(region.products, [drain], tiling.max_features)
    hooks = Hooks({i: tiling.block_i, j: tiling.block_j, **features.blocks}, domain)
    settings = features.add_hooks(hooks, domain)
    hooks.add("v", "b h j d", hooks.within(drain.operand, [j, drain.feature], 0))
    loop = ForwardLoop(name, region, tiling.block_i, tiling.block_j)
    settings |= loop.add_hooks(hooks, holds_q=settings["s_steps"] == 1)
    hooks.add("finish", FINISH, stores=[epilogue(region, write) for write in drain.stores])
    settings |= {"v_width": features.width(drain.feature), "weight_type": drain.weight_type}
    row_tiles = tile_count(i, tiling.block_i)
    stage = Stage(
        name,
        Skeleton.FORWARD,
        domain.b.size * domain.heads * row_tiles * features.slices,
        hooks.finished(),
        settings | {"block_i": tiling.block_i, "block_j": tiling.block_j},
        {"heads": domain.heads, "row_tiles": row_tiles, "column_tiles": features.slices},
        warps=tiling.warps,
        pipeline_depth=tiling.pipeline_depth,
        flop=flop(domain, [*region.products, drain]),
    )
    return [*loop.tiles.stages, stage]
