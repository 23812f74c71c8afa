"""Builds a case for each entrant, then times and checks them side by side."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TypeVar

import torch
from torch import Tensor

from sdpa_graph.bench import dropout, timing
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape, Variant
from sdpa_graph.bench.crew import Turn
from sdpa_graph.bench.entrants import Built, Launch
from sdpa_graph.bench.graph_entrants import GraphPlan
from sdpa_graph.bench.machine import Machine
from sdpa_graph.bench.results import FLASH, FLASH_3, OURS, Entry, Refusal, Result, Row
from sdpa_graph.bench.workload import Workload, random_operands
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.dtypes import DataType

Done = TypeVar("Done")

_COPY = "copy"
# Between two reads of a byte of cache, decoding reads this many times what the GPU's L2 holds.
_L2_TURNOVERS = 4
_FEWEST_DECODING_STEPS = 8  # in a replay, since one step takes little longer than starting it
_WARM_UP_SHAPE = Shape(2, 4, 2, 2048, 128, Mask.CAUSAL, 128**-0.5)


@dataclass(frozen=True)
class _Runner:
    launches: Sequence[Launch]
    stopwatch: timing.Stopwatch | None
    workload: Workload
    input_bytes: int

    def result(self, milliseconds: float | None) -> Result:
        launch = self.launches[0]
        outputs, workspace = launch.fresh_outputs(), launch.workspace_bytes
        peak = None if workspace is None else self.input_bytes + _bytes(outputs) + workspace
        return Result(milliseconds, self.workload.errors(outputs), launch.plan, workspace, peak)


class Race:
    def __init__(self, machine: Machine, turn: Turn) -> None:
        self._machine, self._turn = machine, turn
        self._device = machine.engine.device
        # Forward and backward of one shape are neighbours, and share the float64 work.
        self._workload = lru_cache(maxsize=1)(self._make_workload)
        self._build = lru_cache(maxsize=2 * len(machine.entrants))(self._make_ways)

    def run(self, entry: Entry, rounds: int) -> Row:
        """With no rounds, it only checks."""
        names = OURS, *entry.peers
        ways = {name: self._as(name, self._build, name, entry.case) for name in names}
        with self._on_gpu():
            return self._race(entry.case, ways, rounds)

    def warm_up(self) -> None:
        """Loads what a first case would load during its turn. It takes none, so time nothing."""
        with torch.cuda.stream(timing.capturing_stream()):
            for kind in Pass:
                case = Case(kind, _WARM_UP_SHAPE)
                workload = self._workload(case.shape, kind.dtype)
                inputs = workload.inputs(kind)
                workload.errors({"o": inputs["q"]})
                for name in self._machine.entrants.keys() & {FLASH, FLASH_3}:
                    self._runner(case, workload, [inputs], True, name, self._build(name, case))
        torch.cuda.synchronize()

    def stage_microseconds(self, case: Case) -> dict[str, float]:
        """The profiler slows every launch that follows it, so this process may time no more."""
        ways = self._build(OURS, case)
        if isinstance(ways, Refusal):
            return {}
        (ours,) = ways
        assert isinstance(ours, GraphPlan)
        stages = [stage.name for stage in compilation_of(ours.graph).plan.kernels.stages]
        with self._on_gpu():
            launch = ours(self._workload(case.shape, case.kind.dtype).inputs(case.kind))
            return timing.stage_microseconds(launch, stages)

    @contextmanager
    def _on_gpu(self) -> Iterator[None]:
        if self._device == "cpu":
            yield
            return
        with self._turn, torch.cuda.stream(timing.capturing_stream()):
            yield
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _race(self, case: Case, ways: Mapping[str, Sequence[Built] | Refusal], rounds: int) -> Row:
        workload = self._workload(case.shape, case.kind.dtype)
        inputs = workload.inputs(case.kind)
        is_cached = case.shape.is_decoding and self._device != "cpu"
        input_sets = _rotation(case, inputs) if is_cached else [inputs]
        enter = partial(self._runner, case, workload, input_sets, rounds > 0)
        entered = {name: self._as(name, enter, name, offered) for name, offered in ways.items()}
        runners = {name: x for name, x in entered.items() if isinstance(x, _Runner)}
        refusals = {name: x for name, x in entered.items() if isinstance(x, Refusal)}
        stopwatches: dict[str, timing.Stopwatch] = {
            name: partial(self._as, name, x.stopwatch) for name, x in runners.items() if x.stopwatch
        }
        if rounds and case.shape.is_decoding:
            stopwatches[_COPY] = timing.copy_stopwatch(self._device)
        times = timing.interleaved_medians(stopwatches, rounds)
        copy_rate = timing.COPY_TRAFFIC_BYTES / times[_COPY] * 1e3 if _COPY in times else None
        # Checked after the timing, when the workspace holds what earlier launches left in it.
        results = {name: self._as(name, x.result, times.get(name)) for name, x in runners.items()}
        return Row(case, results, refusals, copy_rate)

    def _as(self, name: str, work: Callable[..., Done], *arguments: object) -> Done:
        """Does an entrant's work, and waits for it, so that a fault is pinned on that entrant."""
        with self._turn.suspecting(name):
            done = work(*arguments)
            if self._device != "cpu":
                torch.cuda.synchronize()
        return done

    def _make_ways(self, name: str, case: Case) -> Sequence[Built] | Refusal:
        entrant = self._machine.entrants[name]
        try:
            return entrant if isinstance(entrant, Refusal) else entrant.build(case)
        except Exception as error:  # a peer may raise anything
            return Refusal.of(error)

    def _make_workload(self, shape: Shape, dtype: DataType, kept: Tensor | None = None) -> Workload:
        return Workload(shape, dtype, random_operands(shape, self._device), kept)

    def _runner(
        self,
        case: Case,
        workload: Workload,
        input_sets: Sequence[Mapping[str, Tensor]],
        is_timed: bool,
        name: str,
        ways: Sequence[Built] | Refusal,
    ) -> _Runner | Refusal:
        """The fastest of an entrant's ways. Some only refuse a case when they are called."""
        if isinstance(ways, Refusal):
            return ways
        runners, refusal = [], Refusal("it offers no way")
        try:
            if case.shape.variant is Variant.DROPOUT:
                workload = self._with_own_dropout(name, case, input_sets[0])
                input_sets = [workload.inputs(case.kind)]
        except Exception as error:
            return Refusal.of(error)
        for way in ways:
            try:
                runners.append(_ready(case, way, workload, input_sets, is_timed))
            except Exception as error:
                refusal = Refusal.of(error)
        if len(runners) > 1:
            return min(runners, key=lambda runner: runner.stopwatch() if runner.stopwatch else 0)
        return runners[0] if runners else refusal

    def _with_own_dropout(self, name: str, case: Case, inputs: Mapping[str, Tensor]) -> Workload:
        """Backward is held to the mask of the same entrant's forward pass."""
        forward = replace(case, kind=Pass.BF16_FORWARD)
        ways = self._build(name, forward)
        if isinstance(ways, Refusal):
            raise RuntimeError(ways.reason)
        inputs = {port: x for port, x in inputs.items() if port not in ("o", "dO", "stats")}
        kept = dropout.kept_scores(case.shape, ways[0], inputs)
        return self._make_workload(case.shape, case.kind.dtype, kept)


def _rotation(case: Case, inputs: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """A model's other layers push each cache out of L2, so decoding rotates among copies."""
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    others = math.ceil(_L2_TURNOVERS * l2_bytes / case.cache_bytes) - 1
    copies = ({port: inputs[port].clone() for port in ("k", "v")} for _ in range(others))
    return [inputs, *(inputs | cache for cache in copies)]


def _ready(
    case: Case,
    way: Built,
    workload: Workload,
    input_sets: Sequence[Mapping[str, Tensor]],
    is_timed: bool,
) -> _Runner:
    launches, stopwatch = [*map(way, input_sets)], None
    for launch in launches:
        launch()
    if is_timed:
        laps = math.ceil(_FEWEST_DECODING_STEPS / len(launches)) if case.shape.is_decoding else 1
        stopwatch = timing.cuda_graph_stopwatch(launches * laps)
    return _Runner(launches, stopwatch, workload, _bytes(input_sets[0]))


def _bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(x.nbytes for x in tensors.values())
