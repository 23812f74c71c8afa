"""A plan as tables in a terminal."""

from rich.table import Table

from sdpa_graph.explain.text import addressed_bytes, headline, quantity, type_and_shape
from sdpa_graph.nodes.plan import Plan, Stage
from sdpa_graph.terminal import ABSENT, add_row, new_table, print_table, say


def print_plan(plan: Plan) -> None:
    say(f"{headline(plan)}, {plan.target.processors} processors\n", "bold")
    print_table(_stages(plan))
    for table in (_fused_nodes(plan), _work(plan), _workspace(plan)):
        if table.rows:
            say()
            print_table(table, wrap=True)
    for note in plan.notes:
        say(f"\nnote: {note}")


def regions(plan: Plan) -> list[dict[int, Stage]]:
    """The stages of each piece of fused work, by their numbers."""
    found: list[dict[int, Stage]] = []
    first: Stage | None = None
    for number, stage in enumerate(plan.stages, 1):
        if first is None or not _continues(first, stage):
            found.append({})
            first = stage
        found[-1][number] = stage
    return found


def _continues(first: Stage, stage: Stage) -> bool:
    only_finishes = stage.name == "bwd_reduce_dkv" and {*stage.node_names} <= {*first.node_names}
    return only_finishes or stage.work_number == first.work_number


def _stages(plan: Plan) -> Table:
    table = new_table(("", "stage", "kernel"), ("programs", "FLOP before masks", "bytes addressed"))

    def costs(*stages: Stage) -> tuple[str, str]:
        flop, size = sum(stage.flop for stage in stages), sum(map(addressed_bytes, stages))
        return quantity(flop, "FLOP") if flop else ABSENT, quantity(size, "B")

    for number, stage in enumerate(plan.stages, 1):
        add_row(table, number, stage.name, stage.skeleton.family, stage.programs, *costs(stage))
    if len(plan.stages) > 1:
        add_row(table, "", "total", "", "", *costs(*plan.stages))
    return table


def _fused_nodes(plan: Plan) -> Table:
    table = new_table(("stages", "fused nodes"))
    for stages in regions(plan):
        first, last = min(stages), max(stages)
        if names := stages[first].node_names:
            add_row(table, f"{first}-{last}" if last > first else first, ", ".join(names))
    return table


def _work(plan: Plan) -> Table:
    table = new_table(("stage", "work"))
    for number, stage in enumerate(plan.stages, 1):
        if stage.remarks:
            add_row(table, number, ", ".join(stage.remarks))
    return table


def _workspace(plan: Plan) -> Table:
    table = new_table(("workspace", "holds", "stages"), ("size",))
    users: dict[object, list[str]] = {buffer: [] for buffer in plan.buffers}
    for number, stage in enumerate(plan.stages, 1):
        for buffer in stage.buffers:
            users[buffer].append(str(number))
    for buffer in plan.workspace_offsets:
        holds, size = type_and_shape(buffer.dtype, buffer.shape), quantity(buffer.span_bytes, "B")
        add_row(table, buffer.name, holds, ", ".join(users[buffer]), size)
    return table
