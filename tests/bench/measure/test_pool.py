"""The jobs are functions of this module, which is kept quick for a worker to import."""

import os
import time
from functools import partial

import pytest

from sdpa_graph.bench.measure import pool
from sdpa_graph.bench.measure.pool import Crash, Pool


def tick(folder, _supervisor):
    """The moments at which it was running, until the other job has finished."""
    moments = []
    while not (folder / "finished").exists():
        moments.append(time.monotonic())
        (folder / "started").touch()
        time.sleep(0.002)
    return moments


def be_alone(folder, supervisor):
    while not (folder / "started").exists():
        time.sleep(0.01)
    with supervisor.alone(), supervisor.watching("peer"):
        start = time.monotonic()
        time.sleep(0.2)
        end = time.monotonic()
    (folder / "finished").touch()
    return start, end


def finish(supervisor):
    with supervisor.alone():
        return os.getpid()


def fault(act, supervisor):
    with supervisor.alone(), supervisor.watching("peer"):
        act()


def fail():
    raise RuntimeError("illegal address\nand more")


def test_workers_run_together_but_while_one_is_alone(tmp_path):
    with Pool(2) as workers:
        workers.jobs += [partial(tick, tmp_path), partial(be_alone, tmp_path)]
        results = {job.func: result for job, result in workers.results()}
    start, end = results[be_alone]
    assert min(results[tick]) < start
    assert not [moment for moment in results[tick] if start < moment < end]


@pytest.mark.parametrize(
    ("act", "reason"),
    [
        (partial(os._exit, 7), "its process died with status 7"),
        (partial(time.sleep, 1000), "it hung, and its process was ended"),
        (fail, "RuntimeError: illegal address"),
    ],
)
def test_a_fault_is_pinned_on_its_suspect_and_costs_only_its_job(act, reason, monkeypatch):
    monkeypatch.setattr(pool, "_RUNNING_SECONDS", 2.0)
    with Pool(2) as workers:
        workers.jobs += [finish, partial(fault, act), finish, finish]
        results = [result for _, result in workers.results()]
    assert [x for x in results if isinstance(x, Crash)] == [Crash(reason, "peer")]
    assert len(results) == 4
