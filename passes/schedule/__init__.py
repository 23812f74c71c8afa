"""Turns fused work into stages: picks a skeleton and tile sizes, and writes the hooks."""

from dataclasses import replace

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Buffer, Store, Update
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.nodes.regions import (
    BackwardRegion,
    Contraction,
    Filling,
    ForwardRegion,
    FusedProgram,
    Map,
    Reduction,
    Screening,
    Sweep,
    Work,
)
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.auxiliary import checks, generic
from sdpa_graph.passes.schedule.hopper import backward as hopper_backward
from sdpa_graph.passes.schedule.hopper import forward as hopper_forward
from sdpa_graph.passes.schedule.hopper.limits import NotForHopperError
from sdpa_graph.passes.schedule.loops.hook_length import is_long
from sdpa_graph.passes.schedule.portable import backward, forward, sweep


def schedule(fused: FusedProgram, target: Target, portable: bool) -> Plan:
    notes = list(fused.notes)
    screenings = [work for work in fused.work if isinstance(work, Screening)]
    by_work: dict[Work, list[Stage]] = {}
    for work in fused.work:
        if not isinstance(work, Screening):
            by_work |= _stages(work, fused, target, portable, notes)

    totals = _needing_zeros([stage for own in by_work.values() for stage in own])
    stages: list[Stage] = []
    for number, work in enumerate(fused.work):
        if isinstance(work, Screening) and work not in by_work:
            cleared, totals = ([], totals) if stages else (totals, [])
            by_work[work] = [checks.check_stage(work, cleared)]
        names = fused.node_names[work]
        stages += [replace(each, work_number=number, node_names=names) for each in by_work[work]]
    if totals:
        stages.insert(0, generic.clear_stage(totals))
    if target.emulates_fp8 and any(x.dtype in FP8 for stage in stages for x in stage.buffers):
        notes.append(
            f"FP8 is converted to fp16 to be multiplied: {target.name} has other FP8 types"
        )
    messages = {ticket: text for each in screenings for ticket, text in each.messages.items()}
    return Plan(target, tuple(stages), tuple(notes), messages)


def _stages(
    work: Work, fused: FusedProgram, target: Target, portable: bool, notes: list[str]
) -> dict[Work, list[Stage]]:
    """Those of the best family that takes the work, and none for a screening that it hosts."""
    screening = fused.hosts.get(work)

    def in_family(is_portable: bool) -> dict[Work, list[Stage]]:
        family = _portable_stages if is_portable else _hopper_stages
        if screening and (region := checks.hosting(work, screening, is_portable)):
            return {work: family(region, target), screening: []}
        return {work: family(work, target)}

    if target.is_hopper and not portable and isinstance(work, ForwardRegion | BackwardRegion):
        try:
            return in_family(is_portable=False)
        except NotForHopperError as reason:
            name = fused.node_names[work][0]
            notes.append(f"the region of node {name!r} takes the portable kernel: {reason}")
    return in_family(is_portable=True)


def _needing_zeros(stages: list[Stage]) -> list[Buffer]:
    """The buffers whose first write builds on what they hold."""
    first_writes: dict[Buffer, Update] = {}
    for stage in stages:
        for access in stage.accesses:
            if isinstance(access, Store) and access.buffer.span_bytes:
                first_writes.setdefault(access.buffer, access.update)
    return [buffer for buffer, update in first_writes.items() if update is not Update.SET]


def _hopper_stages(work: Work, target: Target) -> list[Stage]:
    if isinstance(work, ForwardRegion | BackwardRegion) and is_long(work):
        raise NotForHopperError("the work on each score is too long for that kernel's tiles")
    if isinstance(work, ForwardRegion):
        return hopper_forward.hopper_stages(work, target)
    assert isinstance(work, BackwardRegion)
    return hopper_backward.hopper_stages(work, target)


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
        case Filling():
            return [generic.fill_stage(work)]
    raise TypeError(f"{type(work).__name__} is scheduled apart")
