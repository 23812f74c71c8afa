"""Regions with few queries, which are bound by memory and launches, so a block map does not pay."""

from dataclasses import replace

from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Value, all_of, where
from sdpa_graph.passes.schedule.loops.forward import mask_conditions
from sdpa_graph.passes.schedule.masks.bounds import unsolvable
from sdpa_graph.passes.schedule.rewrites.head_packing import packable_heads
from sdpa_graph.passes.schedule.rewrites.split_kv import Shares
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES
from sdpa_graph.passes.simplify.groups import group_size


def has_few_queries(region: ForwardRegion, wide: Shares, target: Target) -> bool:
    """Whether, even with their heads packed, they leave `wide` tiles or most of the GPU empty."""
    queries, group = region.domain.i.size, packable_heads(region)
    if queries > FEW_QUERIES:
        return False
    # With parts of a given size, the batch must not choose the kernel, since that changes bits.
    if queries * group <= FEW_QUERIES or region.accumulation.summation.part_size is not None:
        return True
    return wide.programs(region.domain, group) < target.processors // 3


def _unsolved(region: ForwardRegion) -> list[Value]:
    return unsolvable(mask_conditions(region), region.domain.j, region.domain.i)


def is_block_sparse(region: ForwardRegion, block_j: int) -> bool:
    """Such a mask is made to hide most tiles, so it keeps its map."""
    return any(group_size(each, region.domain.j) >= block_j for each in _unsolved(region))


def skipping_hidden_keys(region: ForwardRegion) -> ForwardRegion:
    """Keys and values that no query sees, such as a cache's padding, are not read."""
    shared = [each for each in _unsolved(region) if region.domain.i not in each.axes]
    if not shared:
        return region
    is_seen = all_of(shared)
    products = tuple(replace(x, columns=where(is_seen, x.columns, 0)) for x in region.products)
    accumulation = replace(
        region.accumulation, operand=where(is_seen, region.accumulation.operand, 0)
    )
    return replace(region, products=products, accumulation=accumulation)
