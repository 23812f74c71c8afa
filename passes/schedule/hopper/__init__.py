"""The Hopper family, in Gluon: persistent, warp-specialised kernels for sm_90."""

from sdpa_graph.nodes.dtypes import FP8, SIXTEEN_BIT, DataType
from sdpa_graph.nodes.regions import ForwardRegion, Screening
from sdpa_graph.nodes.specs.hopper import HOPPER
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.auxiliary.scans import scans_in
from sdpa_graph.passes.schedule.family import Family
from sdpa_graph.passes.schedule.hopper.backward import backward_stages
from sdpa_graph.passes.schedule.hopper.forward import forward_stages
from sdpa_graph.passes.schedule.hopper.limits import MAX_FEATURES, ONE_PASS_FEATURES
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES


def _hosts(region: ForwardRegion, check: Screening) -> bool:
    """The kernel has no registers to spare, and mostly has a launch to share with the check."""
    return region.domain.i.size <= FEW_QUERIES and not scans_in([check.code]) and not check.table


def _prefers_two_passes(_target: Target, weights: DataType, features: int) -> bool:
    """A wide head leaves a program so few keys that its additions would swamp the cache."""
    return weights in (*SIXTEEN_BIT, *FP8) and ONE_PASS_FEATURES < features <= MAX_FEATURES


HOPPER_FAMILY = Family(
    HOPPER, lambda x: x.has_wgmma, forward_stages, backward_stages, _hosts, _prefers_two_passes
)
