"""Turns fused work into stages: picks a skeleton and tile sizes, and writes the hooks."""

from dataclasses import replace

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Buffer, Store, Update
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.nodes.regions import (
    BackwardRegion,
    Contraction,
    ForwardRegion,
    FusedProgram,
    Map,
    Reduction,
    Sweep,
    Work,
)
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule import generic
from sdpa_graph.passes.schedule.hopper import backward as hopper_backward
from sdpa_graph.passes.schedule.hopper import forward as hopper_forward
from sdpa_graph.passes.schedule.hopper.limits import NotForHopperError
from sdpa_graph.passes.schedule.portable import backward, forward, sweep


def schedule(fused: FusedProgram, target: Target, portable: bool) -> Plan:
    stages: list[Stage] = []
    notes = list(fused.notes)
    for number, work in enumerate(fused.work):
        names = fused.node_names[work]
        own: list[Stage] = []
        if target.is_hopper and not portable:
            try:
                own = _hopper_stages(work, target)
            except NotForHopperError as reason:
                notes.append(f"the region of node {names[0]!r} takes the portable kernel: {reason}")
        stages += [
            replace(each, work_number=number, node_names=names)
            for each in own or _portable_stages(work, target)
        ]

    if totals := _needing_zeros(stages):
        stages.insert(0, generic.clear_stage(totals))
    if target.emulates_fp8 and any(x.dtype in FP8 for stage in stages for x in stage.buffers):
        notes.append(
            f"FP8 is converted to fp16 to be multiplied: {target.name} has other FP8 types"
        )
    return Plan(target, tuple(stages), tuple(notes))


def _needing_zeros(stages: list[Stage]) -> list[Buffer]:
    """The buffers whose first write builds on what they hold."""
    first_writes: dict[Buffer, Update] = {}
    for stage in stages:
        for access in stage.accesses:
            if isinstance(access, Store) and access.buffer.span_bytes:
                first_writes.setdefault(access.buffer, access.update)
    return [buffer for buffer, update in first_writes.items() if update is not Update.SET]


def _hopper_stages(work: Work, target: Target) -> list[Stage]:
    if isinstance(work, ForwardRegion):
        return hopper_forward.hopper_stages(work, target)
    return hopper_backward.hopper_stages(work, target) if isinstance(work, BackwardRegion) else []


def _portable_stages(work: Work, target: Target) -> list[Stage]:
    match work:
        case ForwardRegion():
            return forward.portable_stages(work, target)
        case BackwardRegion():
            return backward.portable_stages(work, target)
        case Sweep():
            return [sweep.sweep_stage(work, target)]
        case Map():
            return [generic.pointwise_stage(work)]
        case Reduction():
            return [generic.reduction_stage(work)]
        case Contraction():
            return [generic.matmul_stage(work)]
