"""Spreads a forward region over the GPU, for either family: packs its heads and splits its keys."""

from collections.abc import Callable
from dataclasses import replace

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import TRUE, all_of
from sdpa_graph.passes.schedule.loops.forward import mask_conditions
from sdpa_graph.passes.schedule.rewrites.head_packing import packable_heads, packed
from sdpa_graph.passes.schedule.rewrites.precomputing import Precomputing
from sdpa_graph.passes.schedule.rewrites.split_kv import Shares, part_count, split


def sharers(target: Target) -> int:
    """How many processors a split of the keys is to fill."""
    return target.processors if target.splits_keys else 0


def spread(
    region: ForwardRegion,
    shares: Shares,
    kernel: Callable[[ForwardRegion], list[Stage]],
    copies_rows: bool,
) -> list[Stage]:
    """Packs and splits a region that has few queries. `kernel` gives the stages of what results."""
    name, group = region.name, packable_heads(region)
    remarks, combining = [], []
    if group > 1:
        region = packed(region, group)
        remarks.append(f"the queries of {group} heads in each tile")
    if not region.is_dq and (parts := part_count(region, shares)):
        region, stage = split(region, parts, shares.keys)
        combining.append(stage)
        remarks.insert(0, f"the keys in {parts} part{'s' * (parts > 1)}")
    # TMA needs evenly spaced rows, which packed ones are not.
    also = [region.products[0].rows] if copies_rows and group > 1 else []
    is_staged = copies_rows and region.accumulation.operand.dtype in FP8
    keep = TRUE if copies_rows else all_of(mask_conditions(region))
    operands = Precomputing(region.domain, also, only_products=is_staged, keep=keep)
    *preparation, main = kernel(operands.forward(region))
    main = replace(main, name="fwd_splitkv" if combining else name, remarks=tuple(remarks))
    return [*operands.stages(name), *preparation, main, *combining]
