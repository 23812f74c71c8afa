from collections import deque
from types import SimpleNamespace

import pytest

from sdpa_graph.bench import command
from sdpa_graph.bench.entrants import OURS
from sdpa_graph.bench.measure.pool import Crash, Supervisor
from sdpa_graph.bench.measure.race import Race
from sdpa_graph.bench.rows.drawing import shape
from sdpa_graph.bench.rows.problem import Pass, Row
from tests.bench import stand_ins

ROW = Row(shape((2, 2, 16), 1, 16), Pass.FORWARD, "graph", ("cudnn", "torch"))


def outcome_after(crashes, monkeypatch):
    """The first tries of the row end in `crashes`."""
    stand_ins.install(monkeypatch)
    stand_ins.use_clock(monkeypatch)
    jobs, crashes = deque(), iter(crashes)

    def results():
        while jobs:
            job = jobs.popleft()
            yield job, next(crashes, None) or job(Supervisor())

    pool = SimpleNamespace(jobs=jobs, results=results)
    (outcome,) = command.outcomes([Race(ROW, stand_ins.ENGINE, 1)], pool)
    return outcome


@pytest.mark.parametrize(("name", "label"), [("cudnn", "cudnn plan=0"), (OURS, OURS)])
def test_a_row_runs_again_without_what_crashed(name, label, monkeypatch):
    outcome = outcome_after([Crash("it died", label)], monkeypatch)
    assert outcome.refusals == {name: {label: "it crashed: it died"}}
    assert outcome.results.keys() == {OURS, "cudnn", "torch"} - {name}
    assert bool(outcome.failure) == (name == OURS)


def test_nobody_is_blamed_for_memory_that_other_workers_held(monkeypatch):
    outcome = outcome_after([Crash("CUDA out of memory", "cudnn plan=0")], monkeypatch)
    assert (outcome.refusals, len(outcome.results)) == ({}, 3)


def test_a_row_that_keeps_crashing_is_lost_and_fails(monkeypatch):
    outcome = outcome_after([Crash("it died", None)] * 5, monkeypatch)
    assert outcome.refusals == {OURS: {OURS: "the row was lost: it died"}}
    assert outcome.failure
