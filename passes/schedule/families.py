"""The kernel families, the best first."""

from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.family import Family
from sdpa_graph.passes.schedule.hopper import HOPPER_FAMILY
from sdpa_graph.passes.schedule.portable import PORTABLE_FAMILY

_TUNED = (HOPPER_FAMILY,)


def families_for(target: Target, only_portable: bool) -> list[Family]:
    """The last one takes every region."""
    tuned = [] if only_portable else [family for family in _TUNED if family.runs_on(target)]
    return [*tuned, PORTABLE_FAMILY]
