"""A run from start to finish."""

import importlib.metadata
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import torch
import triton

from sdpa_graph.bench.entrants import OURS, PEERS
from sdpa_graph.bench.measure import overheads
from sdpa_graph.bench.measure.pool import Crash, Job, Pool, Supervisor
from sdpa_graph.bench.measure.race import Race
from sdpa_graph.bench.report.results import Outcome, Report, reason_of
from sdpa_graph.bench.rows.board import Board
from sdpa_graph.harness.launch import Engine
from sdpa_graph.terminal import progress

_BYTES_A_WORKER = 5 * 2**30  # of the GPU's memory


def run(
    report: Report, engine: Engine, rounds: int, with_stages: bool, save: Callable[[object], None]
) -> None:
    """Fills the report in, and saves it after each row."""
    report.machine = _machine(engine, report.board)
    if engine.is_timed:
        _measure_overheads(report, engine)
    save(report.as_json())
    # The groups advance side by side, so that a run which is cut short has some of each.
    rows = dict.fromkeys(filter(None, chain(*zip_longest(*report.board.values()))))
    races = [Race(row, engine, rounds * engine.is_timed) for row in rows]
    with (
        progress(len(races) * (1 + with_stages), is_still=engine.is_timed) as advance,
        Pool(_workers(engine)) as pool,
    ):
        for outcome in outcomes(races, pool):
            report.outcomes[outcome.row] = outcome
            save(report.as_json())
            advance(str(outcome.row))
        rights = (race for race in races if not report.outcomes[race.row].failure)
        profiles: dict[Job, Race] = {race.profile: race for race in rights if with_stages}
        pool.jobs += profiles
        for job, times in _results(pool):
            outcome = report.outcomes[profiles[job].row]
            outcome.stage_microseconds = {} if isinstance(times, Crash) else times
            save(report.as_json())
            advance(str(outcome.row))


def outcomes(races: Sequence[Race], pool: Pool) -> Iterator[Outcome]:
    """After a crash, a row runs again without the setting that was to blame."""
    pool.jobs += races
    tries = Counter[object]()
    for race, result in _results(pool):
        tries[race.row] += 1
        if not isinstance(result, Crash):
            yield result
        elif tries[race.row] == 1 and (not result.suspect or "out of memory" in result.reason):
            pool.jobs.append(race)  # last, when fewer workers hold memory
        elif result.suspect and result.suspect not in race.crashes:
            crashes = {**race.crashes, result.suspect: result.reason}
            pool.jobs.appendleft(replace(race, crashes=crashes))
        else:
            yield Outcome(race.row, refusals={OURS: {OURS: f"the row was lost: {result.reason}"}})


def _results(pool: Pool) -> Iterator[tuple[Any, Any]]:
    """A pool of no workers leaves its jobs to this process."""
    yield from pool.results()
    while pool.jobs:
        job = pool.jobs.popleft()
        yield job, job(Supervisor())


def _workers(engine: Engine) -> int:
    if engine.device == "cpu":
        return 0
    room = torch.cuda.get_device_properties().total_memory // _BYTES_A_WORKER
    return int(max(min(len(os.sched_getaffinity(0)), room), 1))


def _machine(engine: Engine, board: Board) -> dict[str, str]:
    card = "none" if engine.device == "cpu" else torch.cuda.get_device_name()
    facts = {"card": card, "torch": str(torch.__version__), "triton": triton.__version__}
    peers = {name for rows in board.values() for row in rows for name in row.peers}
    for package in (x for name in PEERS if name in peers for x in PEERS[name].packages.split()):
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _measure_overheads(report: Report, engine: Engine) -> None:
    """Before the workers start, while the machine is quiet. A failure must not cost the rows."""
    measures: dict[str, Callable[[], dict[str, float]]] = {
        "host": partial(overheads.execute_microseconds, engine),
        "build": overheads.build_seconds,
    }
    for group in filter(report.board.__contains__, measures):
        try:
            report.overheads[group] = measures[group]()
        except Exception as error:
            report.failures[group] = reason_of(error)
