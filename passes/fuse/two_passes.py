"""Decides when a backward region sums along j in a pass of its own, and which goes first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.passes.fuse.backward import Backward
from sdpa_graph.passes.fuse.cluster import Cluster
from sdpa_graph.passes.fuse.dataflow import Dataflow
from sdpa_graph.passes.fuse.forward import Forward

# Whether two more products cost less than atomic additions, for a type of weights and a head size.
PrefersTwoPasses: TypeAlias = Callable[[DataType, int], bool]


def in_passes(
    region: Forward | Backward, prefers_two: PrefersTwoPasses
) -> list[Forward | Backward]:
    """The sum along j may leave the region, for a kernel that takes it row by row."""
    if isinstance(region, Forward) or not (outlet := region.along_j):
        return [region]
    widest = max(product.depth for product in outlet.sources)
    if not (outlet.matmul.summation.is_repeatable or prefers_two(outlet.tile.dtype, widest)):
        return [region]
    rest = tuple(other for other in region.outlets if other is not outlet)
    # That kernel reads its row sums from memory, so the rest need not compute them again.
    others = in_passes(replace(region, outlets=rest, foldable=set()), prefers_two) if rest else []
    return [Forward(outlet, {}), *others]


def row_sums_first(clusters: Sequence[Cluster], flow: Dataflow) -> list[Cluster]:
    """The pass along j waits for its region's row sum where it can, for its epilogue to read."""
    order = list(clusters)
    for region in (each for each in clusters if isinstance(each, Backward) and each.row_sum):
        for other in (each for each in clusters if isinstance(each, Forward)):
            start, end = order.index(other), order.index(region)
            passed = (member for each in order[start + 1 : end + 1] for member in each.members)
            is_free = all(flow.anchors[member].isdisjoint(other.members) for member in passed)
            if start < end and is_free and other.outlet.sources.keys() <= region.sources.keys():
                order.insert(end, order.pop(start))
    return order
