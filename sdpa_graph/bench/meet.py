"""Gets many cases raced: on a GPU by a crew of processes, and on a CPU by this one."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import torch

from sdpa_graph.bench import timing
from sdpa_graph.bench.crew import Crew, Loss, Turn
from sdpa_graph.bench.machine import Machine, find_machine
from sdpa_graph.bench.race import Race
from sdpa_graph.bench.results import CUDNN, OURS, Entry, Refusal, Row
from sdpa_graph.harness.launch import Engine

_RACING, _PROFILING = "racing", "profiling"
_RACERS_A_PROFILER = 8
_BYTES_A_WORKER = 5 * 2**30  # of the GPU's memory


@dataclass(frozen=True)
class _Run:
    entry: Entry
    rounds: int
    crashes: Mapping[str, Refusal] = field(default_factory=dict)  # of peers, in earlier tries

    def __call__(self, race: Race) -> Row:
        row = race.run(self.entry, self.rounds)
        return replace(row, refusals={**row.refusals, **self.crashes})

    def without(self, loss: Loss) -> "_Run":
        """Another try, without the peer that lost this one."""
        peers = tuple(peer for peer in self.entry.peers if peer != loss.suspect)
        crashes = {**self.crashes, str(loss.suspect): Refusal(f"it crashed: {loss.reason}")}
        return _Run(replace(self.entry, peers=peers), self.rounds, crashes)

    def lost(self, loss: Loss) -> Row:
        what = "it crashed" if loss.suspect == OURS else "the row was lost"
        return Row(self.entry.case, {}, {**self.crashes, OURS: Refusal(f"{what}: {loss.reason}")})


@dataclass(frozen=True)
class _Profile:
    row: Row

    def __call__(self, race: Race) -> Row:
        return replace(self.row, stage_microseconds=race.stage_microseconds(self.row.case))


class _InProcess:
    """A crew of none."""

    def __init__(self, race: Race) -> None:
        self._race = race
        self._jobs: list[Callable[[Race], Row]] = []

    def submit(self, _lane: str, chain: Sequence[Callable[[Race], Row]]) -> None:
        self._jobs += chain

    def results(self) -> Iterator[tuple[object, Row]]:
        while self._jobs:
            job = self._jobs.pop(0)
            yield job, job(self._race)


class Meet:
    def __init__(self, machine: Machine, crew: Crew | _InProcess, with_stages: bool) -> None:
        self.machine, self._crew, self._with_stages = machine, crew, with_stages

    def rows(self, entries: Sequence[Entry], rounds: int) -> Iterator[Row]:
        """As they finish. A row comes a second time when its stages have been timed."""
        rounds = rounds if self.machine.engine.is_timed else 0
        for _, sharers in groupby(entries, lambda x: (x.case.shape, x.case.kind.dtype)):
            self._crew.submit(_RACING, [_Run(entry, rounds) for entry in sharers])
        for job, outcome in self._crew.results():
            if isinstance(job, _Run) and isinstance(outcome, Loss):
                if outcome.suspect in job.entry.peers:
                    self._crew.submit(_RACING, [job.without(outcome)])
                else:
                    yield job.lost(outcome)
            elif isinstance(outcome, Row):
                if self._with_stages and isinstance(job, _Run):
                    self._crew.submit(_PROFILING, [_Profile(outcome)])
                yield outcome


@contextmanager
def meeting(engine: Engine, entries: Sequence[Entry], with_stages: bool) -> Iterator[Meet]:
    """Its workers have started and are idle, so the machine is quiet until rows are asked for."""
    peers = [*dict.fromkeys([CUDNN, *(peer for entry in entries for peer in entry.peers)])]
    if engine.device == "cpu":
        machine = find_machine(engine, peers)
        yield Meet(machine, _InProcess(Race(machine, Turn())), with_stages)
        return
    room = torch.cuda.get_device_properties().total_memory // _BYTES_A_WORKER
    shapes = len({(entry.case.shape, entry.case.kind.dtype) for entry in entries})
    racers = max(min(shapes, len(os.sched_getaffinity(0)) - 1, room), 1)
    lanes = {_PROFILING: math.ceil(racers / _RACERS_A_PROFILER) * with_stages, _RACING: racers}
    with Crew(partial(_new_race, engine, peers), lanes) as crew:
        for lane, size in lanes.items():
            for _ in range(size):
                crew.submit(lane, [partial(_warm_up, lane)])
        machine = find_machine(engine, peers)
        for _, outcome in crew.results():
            if isinstance(outcome, Loss):
                raise RuntimeError(f"a worker could not start: {outcome.reason}")
        yield Meet(machine, crew, with_stages)


def _new_race(engine: Engine, peers: Sequence[str], turn: Turn) -> Race:
    torch.set_num_threads(1)
    return Race(find_machine(engine, peers, turn), turn)


def _warm_up(lane: str, race: Race) -> None:
    race.warm_up()
    if lane == _PROFILING:
        timing.stage_microseconds(torch.ones(1, device="cuda").neg, ())
