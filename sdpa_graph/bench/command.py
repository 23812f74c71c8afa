"""The race against cuDNN from start to finish."""

from collections.abc import Callable, Sequence

from sdpa_graph.bench import report
from sdpa_graph.bench.cases import Case
from sdpa_graph.bench.meet import meeting
from sdpa_graph.bench.results import CUDNN, Entry, Row
from sdpa_graph.harness.launch import Engine
from sdpa_graph.terminal import print_table, progress, say


def run_race(
    engine: Engine,
    cases: Sequence[Case],
    rounds: int,
    with_stages: bool,
    save: Callable[[object], None],
) -> bool:
    """Prints the results, and saves them after each row. Returns whether all were right."""
    entries = [Entry(case, (CUDNN,)) for case in cases]
    finished: dict[Case, Row] = {}
    with (
        progress(1 + len(cases) * (1 + with_stages), is_still=engine.is_timed) as start,
        meeting(engine, entries, with_stages) as meet,
    ):
        facts = meet.machine.describe()
        start("building")
        for row in meet.rows(entries, rounds):
            start(str(row.case))
            finished[row.case] = row
            rows = [finished[case] for case in cases if case in finished]
            save(report.as_json(facts, rows))

    shape = cases[0].shape
    say(report.machine_line(facts))
    say(f"{shape.heads} query heads, {shape.kv_heads} key heads, head size {shape.head_size}")
    print_table(report.results_table(rows) if engine.is_timed else report.untimed_table(rows))
    for kind, mean in report.geometric_means(rows).items():
        say(f"geometric mean, {kind}: {mean:.3f} x cuDNN")
    for note in report.notes(rows):
        say(note)
    if not engine.is_timed:
        say("Checked on the CPU. Speed needs a GPU.")
    if with_stages:
        say("\n".join(report.stages_lines(rows)))
    return not any(row.failures for row in rows)
