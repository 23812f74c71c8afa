"""One row: compiles each entrant in each of its settings, checks them, and times them together."""

import gc
import importlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import cast

import torch

from sdpa_graph.bench.data import dropout
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.data.oracle import Oracle, faults
from sdpa_graph.bench.entrants import OUR_ENTRANTS, OURS, PEERS, Entrant
from sdpa_graph.bench.entrants.adapter import Adapter, Launch, Setting, Tensors
from sdpa_graph.bench.measure import contention, stages, timing
from sdpa_graph.bench.measure.pool import Supervisor
from sdpa_graph.bench.report.results import Outcome, Result, reason_of
from sdpa_graph.bench.rows.problem import Pass, Row
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.harness.launch import Engine

# Between two reads of a byte of cache, decoding reads this many times what the GPU's L2 holds.
_L2_TURNOVERS = 4
_FEWEST_DECODING_STEPS = 8  # in a replay, since one step takes little longer than starting it
_BASELINES: dict[str, Setting] = {"dense": {"page_size": 0}, "bf16": {"fp8_module": False}}


def adapter_of(entrant: Entrant) -> Adapter:
    try:
        return cast(Adapter, importlib.import_module(f"sdpa_graph.bench.entrants.{entrant.module}"))
    except ModuleNotFoundError as error:
        advice = "".join(f" (pip install {package})" for package in entrant.packages.split()[:1])
        raise ImportError(f"{error.name} is not installed{advice}") from error


@dataclass
class _Runner:
    """An entrant in one setting."""

    entrant: str
    label: str
    result: Result
    run: Callable[[], Tensors]
    launches: int  # in a run
    oracle: Oracle


@dataclass(frozen=True)
class Race:
    """A job for the pool. With no rounds, it only checks."""

    row: Row
    engine: Engine
    rounds: int
    crashes: Mapping[str, str] = field(default_factory=dict)  # in earlier tries, by label

    def __call__(self, supervisor: Supervisor) -> Outcome:
        with _on_device(self.engine.device):
            return _RaceState(self, supervisor).outcome()

    def profile(self, supervisor: Supervisor) -> dict[str, float]:
        """Another job: the microseconds of each of sdpa_graph's stages."""
        row, adapter = self.row, adapter_of(OUR_ENTRANTS[self.row.ours])
        with _on_device(self.engine.device):
            inputs = Inputs(row.problem, self.engine.device, self.engine.backend)
            if row.problem.fp8:
                Oracle(inputs, row.timed != Pass.FORWARD)
            launch = adapter.bind(inputs, row.timed, **adapter.settings(row)[0])
            plans = (compilation_of(graph).plan.kernels for graph in launch.graphs)
            names = [stage.name for plan in plans for stage in plan.stages]
            stages.stage_microseconds(launch.run, names)  # the profiler's first use is slow
            with supervisor.alone():
                return stages.stage_microseconds(launch.run, names)


@contextmanager
def _on_device(device: str) -> Iterator[None]:
    if device == "cpu":
        yield
        return
    torch.set_num_threads(1)
    with torch.cuda.stream(timing.capturing_stream()):
        yield
    gc.collect()  # here, or a CUDA graph might be collected while another is being captured
    torch.cuda.empty_cache()


class _RaceState:
    def __init__(self, race: Race, supervisor: Supervisor) -> None:
        self._race, self._row, self._supervisor = race, race.row, supervisor
        self._is_on_gpu = race.engine.device != "cpu"
        self._inputs = Inputs(race.row.problem, race.engine.device, race.engine.backend)
        self._oracle = Oracle(self._inputs, race.row.timed != Pass.FORWARD)
        self._caches = self._rotation()
        self._runners: list[_Runner] = []
        self._outcome = Outcome(race.row)

    def outcome(self) -> Outcome:
        row, outcome, ours = self._row, self._outcome, OUR_ENTRANTS[self._row.ours]
        self._enter(OURS, ours, self._caches)
        if row.baseline:
            plainer = replace(row.problem, **_BASELINES.get(row.baseline, {}))
            self._enter(row.baseline, ours, [self._inputs.copy_for(plainer)])
        for name in row.peers if self._race.rounds else ():
            if not PEERS[name].lacks(row.features):
                self._enter(name, PEERS[name], self._caches)
        for runner in self._runners:
            with self._watching(runner.label):
                self._check(runner)
        right = [runner for runner in self._runners if not runner.result.fault]
        if right and self._race.rounds:
            self._time(right, outcome)
        # The fastest of each entrant's settings is the last to be written.
        for runner in sorted(self._runners, key=lambda x: -(x.result.milliseconds or math.inf)):
            outcome.results[runner.entrant] = runner.result
        return outcome

    def _rotation(self) -> list[Inputs]:
        """A model's other layers push each cache out of L2, so decoding rotates among copies."""
        p = self._row.problem
        if not (p.is_decoding and self._is_on_gpu):
            return [self._inputs]
        l2_bytes = torch.cuda.get_device_properties().L2_cache_size
        copies = math.ceil(_L2_TURNOVERS * l2_bytes / p.cache_bytes) - 1
        return [self._inputs, *(self._inputs.copy_for(p) for _ in range(copies))]

    @contextmanager
    def _watching(self, label: str) -> Iterator[None]:
        """Waits for the work, so that a fault on the GPU is pinned on its entrant."""
        with self._supervisor.watching(label):
            yield
            if self._is_on_gpu:
                torch.cuda.synchronize()

    @contextmanager
    def _trying(self, name: str, label: str) -> Iterator[None]:
        with (
            self._watching(label),
            self._supervisor.watching(label, is_compiling=True),
            # The peers' compilers warn by the hundred.
            warnings.catch_warnings(action="ignore" if name in PEERS else None),
        ):
            try:
                yield
            except torch.OutOfMemoryError:
                raise  # other workers may have had the memory
            except Exception as error:  # a peer may raise anything
                self._outcome.refusals.setdefault(name, {})[label] = reason_of(error)

    def _enter(self, name: str, entrant: Entrant, caches: list[Inputs]) -> None:
        settings: list[Setting] = []
        with self._trying(name, name):
            self._recall_crash(name)
            adapter = adapter_of(entrant)
            settings = [{**each, **entrant.fixed} for each in adapter.settings(self._row)]
        for setting in settings:
            label = " ".join([name, *(f"{key}={value}" for key, value in setting.items())])
            with self._trying(name, label):
                self._recall_crash(label)
                self._runners.append(self._prepare(name, label, adapter, setting, caches))

    def _recall_crash(self, label: str) -> None:
        if label in self._race.crashes:
            raise RuntimeError(f"it crashed: {self._race.crashes[label]}")

    def _prepare(
        self, name: str, label: str, adapter: Adapter, setting: Setting, caches: list[Inputs]
    ) -> _Runner:
        row, oracle = self._row, self._oracle
        if row.problem.dropout:
            kept = dropout.kept_scores(caches[0], adapter, setting)
            oracle = Oracle(caches[0], row.timed != Pass.FORWARD, kept=kept)
        bind = partial(adapter.bind, timed=row.timed, **setting)
        torch.manual_seed(0)  # so that dropout's mask is the one that was read back
        first, peak_bytes = self._with_peak(label, bind, caches[0])
        launches = [first, *map(bind, caches[1:])]
        if row.problem.is_decoding and self._is_on_gpu:
            launches *= math.ceil(_FEWEST_DECODING_STEPS / len(launches))

        def run_all() -> Tensors:
            for launch in launches[1:]:
                launch.run()
            return first.run()

        run: Callable[[], Tensors] = run_all
        if row.busy_processors and name != row.baseline and self._is_on_gpu:
            run = contention.beside_another_stream(row, run_all)
        run()
        plans = "+".join(dict.fromkeys(compilation_of(x).plan.name for x in first.graphs))
        result = Result(label, kernels=plans or None, peak_bytes=peak_bytes)
        return _Runner(name, label, result, run, len(launches), oracle)

    def _with_peak(
        self, label: str, bind: Callable[[Inputs], Launch], inputs: Inputs
    ) -> tuple[Launch, int | None]:
        """The peak is of the inputs, and of all that a warm launch holds or allocates."""
        if not self._is_on_gpu:
            return bind(inputs), None
        before = torch.cuda.memory_allocated()
        launch = bind(inputs)
        launch.run()
        torch.cuda.reset_peak_memory_stats()
        with self._watching(label):
            launch.run()
        peak = torch.cuda.max_memory_allocated() - before
        torch.cuda.empty_cache()
        unread = ["dO"] * (self._row.timed == Pass.FORWARD) + ["v"] * inputs.problem.latent
        read = inputs.tensors.keys() & {"q", "k", "v", "dO", "bias"} - {*unread}
        return launch, peak + sum(inputs.tensors[port].nbytes for port in read)

    def _check(self, runner: _Runner) -> None:
        """It checks the very CUDA graph that is timed, over a used workspace and outputs of NaN."""
        if self._is_on_gpu:
            runner.run = timing.Captured(runner.run)
        for output in runner.run().values():
            output.detach().fill_(math.nan)
        dO = self._inputs.tensors["dO"]
        whole = dO.clone()
        dO.copy_(runner.oracle.sampled_dO())
        torch.manual_seed(0)
        errors = runner.oracle.errors(runner.run())
        dO.copy_(whole)
        if fault := "; ".join(faults(self._row.problem, errors)):
            runner.result.fault = self._outcome.wrong[runner.label] = fault
        # JSON has no NaN.
        runner.result.errors = {x: e if math.isfinite(e) else None for x, e in errors.items()}

    def _time(self, runners: list[_Runner], outcome: Outcome) -> None:
        work: dict[str, Callable[[], object]] = {runner.label: runner.run for runner in runners}
        if self._row.problem.is_decoding:
            work["copy"] = timing.large_copy(self._inputs.device)

        def watched(label: str) -> timing.Stopwatch:
            with self._watching(label):
                stopwatch = timing.stopwatch(work[label])
            return self._watching(label)(stopwatch)

        with self._supervisor.alone():
            times = timing.interleaved_medians({x: watched(x) for x in work}, self._race.rounds)
        for runner in runners:
            runner.result.milliseconds = times[runner.label] / runner.launches
            outcome.milliseconds_by_setting[runner.label] = runner.result.milliseconds
        if "copy" in times:
            outcome.copy_bytes_a_second = timing.COPY_TRAFFIC_BYTES / times["copy"] * 1e3
        if self._row.busy_processors and self._is_on_gpu:
            outcome.lost_milliseconds = contention.lost_milliseconds(self._row)
