"""The portable family, in `triton.language`: every region, on every target."""

from sdpa_graph.nodes.dtypes import SIXTEEN_BIT, DataType
from sdpa_graph.nodes.regions import ForwardRegion, Screening
from sdpa_graph.nodes.specs.spec import PORTABLE
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.family import Family
from sdpa_graph.passes.schedule.portable.backward import backward_stages
from sdpa_graph.passes.schedule.portable.forward import forward_stages
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES


def _hosts(region: ForwardRegion, check: Screening) -> bool:
    """Each hook works out anew the lengths that take arithmetic, which only decoding can afford."""
    return region.domain.i.size <= FEW_QUERIES or not check.table


def _prefers_two_passes(target: Target, weights: DataType, _features: int) -> bool:
    """A program waits for its atomic additions, and with wgmma two more products take less."""
    return target.has_wgmma and weights in SIXTEEN_BIT


PORTABLE_FAMILY = Family(
    PORTABLE, lambda _: True, forward_stages, backward_stages, _hosts, _prefers_two_passes
)
