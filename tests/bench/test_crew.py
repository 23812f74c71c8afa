"""The jobs are functions of this module, which is kept quick for a worker to import."""

import os
import time
from functools import partial
from itertools import pairwise

import pytest

from sdpa_graph.bench import crew
from sdpa_graph.bench.crew import Crew, Loss


def keep_turn(turn):
    return turn


def use_gpu(turn):
    with turn:
        start = time.monotonic()
        time.sleep(0.02)
        return start, time.monotonic(), os.getpid()


def meet_at(folder, _turn):
    """Returns only once another worker is here too."""
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.01)


def crash(turn):
    with turn:
        os._exit(7)


def hang(turn):
    with turn:
        time.sleep(1000)


def fail(turn):
    with turn:
        raise RuntimeError("illegal address\nand more")


def test_workers_build_together_and_have_the_gpu_one_at_a_time(tmp_path):
    with Crew(keep_turn, {"racing": 2}) as workers:
        for _ in range(2):
            workers.submit("racing", [partial(meet_at, tmp_path), *[use_gpu] * 4])
        turns = sorted(result for job, result in workers.results() if job is use_gpu)
    assert len(turns) == 8
    assert len({pid for *_, pid in turns}) == 2
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(turns))


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (crash, "its process died with status 7"),
        (hang, "it hung, and its process was ended"),
        (fail, "RuntimeError: illegal address"),
    ],
)
def test_a_fault_costs_only_its_job(fault, reason, monkeypatch):
    monkeypatch.setattr(crew, "_TURN_SECONDS", 3.0)
    with Crew(keep_turn, {"racing": 2}) as workers:
        workers.submit("racing", [use_gpu, fault, use_gpu])
        workers.submit("racing", [use_gpu] * 3)
        results = list(workers.results())
    assert [(job, x) for job, x in results if isinstance(x, Loss)] == [(fault, Loss(reason))]
    assert len(results) == 6


def test_a_job_goes_to_its_own_lane_and_may_be_submitted_late():
    with Crew(keep_turn, {"profiling": 1, "racing": 1}) as workers:
        workers.submit("racing", [use_gpu])
        pids = []
        for _, (*_, pid) in workers.results():
            if not pids:
                workers.submit("profiling", [use_gpu])
            pids.append(pid)
    assert len(set(pids)) == 2
