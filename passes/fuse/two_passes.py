"""Decides when a backward region sums along j in a pass of its own."""

from dataclasses import replace

from sdpa_graph.nodes.dtypes import SIXTEEN_BIT
from sdpa_graph.nodes.targets import HOPPER_MAX_FEATURES, HOPPER_ONE_PASS_FEATURES, Target
from sdpa_graph.passes.fuse.backward import Backward
from sdpa_graph.passes.fuse.forward import Forward
from sdpa_graph.passes.fuse.tiles import Outlet


def in_passes(
    region: Forward | Backward, target: Target, portable: bool
) -> list[Forward | Backward]:
    """The sum along j may leave the region, for a kernel that takes it row by row."""
    outlet = region.along_j if isinstance(region, Backward) else None
    if isinstance(region, Forward) or not outlet or not _wants_own_pass(outlet, target, portable):
        return [region]
    rest = tuple(other for other in region.outlets if other is not outlet)
    # That kernel reads its row sums from memory, so the rest need not compute them again.
    others = (
        in_passes(replace(region, outlets=rest, foldable=set()), target, portable) if rest else []
    )
    return [Forward(outlet, {}), *others]


def _wants_own_pass(outlet: Outlet, target: Target, portable: bool) -> bool:
    """On Hopper, two more products can cost less than the atomic additions.

    A portable program waits for those. A wide head leaves any program so few keys that they would
    swamp the cache.
    """
    widest = max(product.depth for product in outlet.sources)
    is_wide = HOPPER_ONE_PASS_FEATURES < widest <= HOPPER_MAX_FEATURES
    is_quicker = target.is_hopper and outlet.tile.dtype in SIXTEEN_BIT and (portable or is_wide)
    return outlet.matmul.summation.is_repeatable or is_quicker
