"""What the scheduler and fusion ask of a family of attention kernels."""

from collections.abc import Callable
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import BackwardRegion, ForwardRegion, Screening
from sdpa_graph.nodes.targets import Target


class DeclinedError(Exception):
    """Why a family leaves a region to the next one."""


@dataclass(frozen=True)
class Family:
    name: str
    runs_on: Callable[[Target], bool]
    # The stages of a region. Either may decline it.
    forward: Callable[[ForwardRegion, Target], list[Stage]]
    backward: Callable[[BackwardRegion, Target], list[Stage]]
    # Whether a check costs less inside its forward kernel than in a launch of its own.
    hosts: Callable[[ForwardRegion, Screening], bool]
    # Whether dQ is quicker in a pass of its own, for a type of weights and a head size.
    prefers_two_passes: Callable[[Target, DataType, int], bool]
