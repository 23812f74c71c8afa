"""Turns fused work into stages: picks a family and tile sizes, and fills in the specs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from sdpa_graph.nodes.dtypes import FP8
from sdpa_graph.nodes.elements import Buffer, Store, Update
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.nodes.regions import (
    BackwardRegion,
    Contraction,
    Filling,
    ForwardRegion,
    FusedProgram,
    GenericWork,
    Map,
    Reduction,
    Screening,
    SideBySide,
    Sweep,
    Work,
)
from sdpa_graph.nodes.targets import Target
from sdpa_graph.passes.schedule.auxiliary import checks, generic
from sdpa_graph.passes.schedule.family import DeclinedError, Family
from sdpa_graph.passes.schedule.portable.sweep import sweep_stage


def schedule(fused: FusedProgram, target: Target, families: Sequence[Family]) -> Plan:
    """Each region goes to the first of the families that takes it."""
    notes = list(fused.notes)
    screenings = [work for work in fused.work if isinstance(work, Screening)]
    by_work: dict[Work, list[Stage]] = {}
    for work in fused.work:
        if isinstance(work, ForwardRegion | BackwardRegion):
            by_work |= _region_stages(work, fused, target, families, notes)
        elif not isinstance(work, Screening):
            by_work[work] = [_other_stage(work, target)]

    totals = _needing_zeros([stage for own in by_work.values() for stage in own])
    stages: list[Stage] = []
    for number, work in enumerate(fused.work):
        if isinstance(work, Screening) and work not in by_work:
            cleared, totals = ([], totals) if stages else (totals, [])
            by_work[work] = [checks.check_stage(work, cleared, target)]
        names = fused.node_names[work]
        stages += [replace(each, work_number=number, node_names=names) for each in by_work[work]]
    if totals:
        stages.insert(0, generic.clear_stage(totals))
    for_target = partial(replace, holds_fp8_as_bytes=not target.has_fp8, has_ptx=target.is_nvidia)
    stages = [*map(for_target, stages)]
    if target.emulates_fp8 and any(x.dtype in FP8 for stage in stages for x in stage.buffers):
        notes.append(
            f"FP8 is converted to fp16 to be multiplied: {target.name} has other FP8 types"
        )
    messages = {ticket: text for each in screenings for ticket, text in each.messages.items()}
    return Plan(target, tuple(stages), tuple(notes), messages)


def _region_stages(
    region: ForwardRegion | BackwardRegion,
    fused: FusedProgram,
    target: Target,
    families: Sequence[Family],
    notes: list[str],
) -> dict[Work, list[Stage]]:
    """With none for a check that the region hosts. `notes` gains why any family declined."""
    check = fused.hosts.get(region)

    def stages_in(family: Family) -> dict[Work, list[Stage]]:
        if isinstance(region, BackwardRegion):
            return {region: family.backward(region, target)}
        if check and not check.spoils_all and family.hosts(region, check):
            return {region: family.forward(checks.hosting(region, check), target), check: []}
        return {region: family.forward(region, target)}

    for family, following in pairwise(families):
        try:
            return stages_in(family)
        except DeclinedError as reason:
            name = fused.node_names[region][0]
            notes.append(f"the region of node {name!r} takes the {following.name} kernel: {reason}")
    return stages_in(families[-1])


def _needing_zeros(stages: list[Stage]) -> list[Buffer]:
    """The buffers whose first write builds on what they hold."""
    first_writes: dict[Buffer, Update] = {}
    for stage in stages:
        for access in stage.accesses:
            if isinstance(access, Store) and access.buffer.span_bytes:
                first_writes.setdefault(access.buffer, access.update)
    return [buffer for buffer, update in first_writes.items() if update is not Update.SET]


def _other_stage(work: Sweep | GenericWork, target: Target) -> Stage:
    match work:
        case Sweep():
            return sweep_stage(work, target)
        case Map():
            return generic.pointwise_stage(work)
        case SideBySide():
            return generic.shared_stage(work)
        case Reduction():
            return generic.reduction_stage(work)
        case Contraction():
            return generic.matmul_stage(work, target)
        case Filling():
            return generic.fill_stage(work)
