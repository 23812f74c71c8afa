import json

import pytest

from sdpa_graph.bench.entrants import OURS
from sdpa_graph.bench.report.results import Outcome, Report, Result
from sdpa_graph.bench.report.targets import standings
from sdpa_graph.bench.rows.board import board
from sdpa_graph.bench.rows.problem import Pass


def report_of(group, results, **facts):
    rows = board([group])
    outcomes = {row: Outcome(row, results(row), **facts) for row in rows[group]}
    return Report(rows, 0, {"card": "Test card"}, outcomes)


def test_forward_plus_backward_adds_the_times():
    def results(row):
        ours, theirs = (3.0, 3.0) if row.timed == Pass.BACKWARD else (1.0, 5.0)
        return {OURS: Result("", ours), "flex": Result("", theirs)}

    both, *_ = standings(report_of("mods", results))
    assert (both.samples, both.verdict) == ([2.0] * 8, "met")


def test_long_rows_show_what_grows_faster_than_the_work():
    def results(row):
        return {OURS: Result("", row.flop, peak_bytes=row.problem.batch * row.problem.keys**2)}

    time, memory, *_ = standings(report_of("long", results))
    assert (time.samples, time.verdict) == (pytest.approx([1.0] * 4), "met")
    assert (memory.samples, memory.verdict) == (pytest.approx([8.0] * 4), "missed")


def test_a_shared_gpu_is_held_to_the_time_alone_and_what_the_processors_cost():
    results = {OURS: Result("", 3.0), "alone": Result("", 1.75)}
    (standing,) = standings(report_of("shared-gpu", lambda _: results, lost_milliseconds=0.25))
    assert (standing.figure, standing.verdict) == (1.5, "missed")


def test_the_json_holds_the_whole_report_even_of_a_run_cut_short():
    report = report_of("mixed", lambda _: {OURS: Result("a", 1.0), "fa4": Result("b", 2.0)})
    report.outcomes.popitem()
    assert Report.from_json(json.loads(json.dumps(report.as_json()))) == report
    assert [(x.figure, x.verdict) for x in standings(report)] == [(2.0, "incomplete")]
