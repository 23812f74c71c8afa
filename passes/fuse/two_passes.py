"""Decides when a backward region sums along j in a pass of its own."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.passes.fuse.backward import Backward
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
