"""The passes, in their one order."""

from functools import partial

from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.plan import Plan
from sdpa_graph.nodes.primitives import Program
from sdpa_graph.nodes.regions import FusedProgram
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.expand import expand
from sdpa_graph.passes.fuse import fuse
from sdpa_graph.passes.infer import infer
from sdpa_graph.passes.schedule import schedule
from sdpa_graph.passes.schedule.families import families_for


def lower(graph: Graph) -> Program:
    """`graph` must have passed `validate`."""
    return expand(infer(graph))


def make_plan(program: Program, target: Target, *, portable: bool = False) -> Plan:
    """Uses the target's tuned kernels wherever they apply, unless `portable` is set."""
    return scheduled(fused(program, target, portable), target, portable)


def fused(program: Program, target: Target, portable: bool) -> FusedProgram:
    leading = families_for(target, portable)[0]
    return fuse(program, target, partial(leading.prefers_two_passes, target))


def scheduled(work: FusedProgram, target: Target, portable: bool) -> Plan:
    return schedule(work, target, families_for(target, portable))
