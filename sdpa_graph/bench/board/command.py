"""The board from start to finish."""

from collections.abc import Callable
from pathlib import Path

from sdpa_graph.bench import report
from sdpa_graph.bench.board import overheads, tables
from sdpa_graph.bench.board.rows import Board, Group, running_order
from sdpa_graph.bench.board.targets import Findings, standings
from sdpa_graph.bench.machine import Machine
from sdpa_graph.bench.meet import meeting
from sdpa_graph.bench.results import Refusal
from sdpa_graph.harness.launch import Engine
from sdpa_graph.terminal import progress, say


def run_board(
    engine: Engine,
    board: Board,
    rounds: int,
    with_stages: bool,
    save: Callable[[object], None],
    chart_path: Path | None,
) -> bool:
    """Prints the results, and saves them after each row. Returns whether all were right."""
    findings, entries = Findings(board), running_order(board)
    with (
        progress(1 + len(entries) * (1 + with_stages), is_still=engine.is_timed) as start,
        meeting(engine, entries, with_stages) as meet,
    ):
        facts = meet.machine.describe()
        start("building")
        if engine.is_timed:
            _measure_overheads(meet.machine, findings)
        save(tables.as_json(facts, findings))
        for row in meet.rows(entries, rounds):
            start(str(row.case))
            findings.rows[row.case] = row
            save(tables.as_json(facts, findings))

    say(report.machine_line(facts) + "\n")
    if with_stages:
        say("\n".join(report.stages_lines(findings.rows_of(*board))) + "\n")
    say(tables.markdown(findings, engine.is_timed))
    if not engine.is_timed:
        say("\nChecked on the CPU, at small sizes. Speed needs a GPU.")
    if chart_path:
        from sdpa_graph.bench.board.chart import draw

        draw(standings(findings), facts, chart_path)
    return not (findings.failures or any(row.failures for row in findings.rows.values()))


def _measure_overheads(machine: Machine, findings: Findings) -> None:
    """A failure here must not cost the rows."""
    for group in filter(findings.board.__contains__, (Group.HOST, Group.BUILD)):
        try:
            if group is Group.HOST:
                findings.execute_microseconds = overheads.execute_microseconds(machine)
            else:
                findings.builds = overheads.build_times()
        except Exception as error:
            findings.failures.append(f"{group}: {Refusal.of(error).reason}")
