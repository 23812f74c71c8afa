"""Builds every case for both entrants, then times and checks them side by side."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache

from sdpa_graph.bench import timing
from sdpa_graph.bench.cases import Case, Shape
from sdpa_graph.bench.entrants import Built, Entrant, Launch, Refusal
from sdpa_graph.bench.graphs import compiling_in_background
from sdpa_graph.bench.workload import Workload, error_limit, random_operands
from sdpa_graph.nodes.dtypes import DataType

OURS, CUDNN = "sdpa_graph", "cuDNN"


@dataclass(frozen=True)
class Result:
    milliseconds: float | None  # None if nothing was timed
    errors: Mapping[str, float]
    workspace_bytes: int


@dataclass(frozen=True)
class Row:
    case: Case
    family: str | None  # of the kernels that sdpa_graph ran
    results: Mapping[str, Result]
    refusals: Mapping[str, Refusal]

    def tflops(self, entrant: str) -> float | None:
        milliseconds = self.results[entrant].milliseconds if entrant in self.results else None
        return milliseconds and self.case.flop / milliseconds / 1e9

    @property
    def speedup(self) -> float | None:
        ours, theirs = self.tflops(OURS), self.tflops(CUDNN)
        return ours / theirs if ours and theirs else None

    @property
    def failures(self) -> list[str]:
        """What makes the row void. cuDNN may refuse a case, and is not held to its amaxes."""
        failures = [f"{OURS} did not run"] if OURS in self.refusals else []
        for entrant, result in self.results.items():
            for port, error in result.errors.items():
                limit = error_limit(self.case.kind, port)
                is_judged = entrant == OURS or not port.startswith("amax")
                if is_judged and not error <= limit:
                    failures.append(f"{entrant}'s {port} has error {error:.3g}, limit {limit}")
        return failures


class Race:
    def __init__(
        self, cases: Sequence[Case], ours: Entrant, cudnn: Entrant | Refusal, device: str
    ) -> None:
        self._device = device
        # Forward and backward of one shape are neighbours, and share the float64 work.
        self._workload = lru_cache(maxsize=1)(self._make_workload)
        with compiling_in_background(cases) if device != "cpu" else nullcontext():
            theirs = {
                case: cudnn if isinstance(cudnn, Refusal) else cudnn.build(case) for case in cases
            }
        self._graphs = {case: {OURS: ours.build(case), CUDNN: theirs[case]} for case in cases}

    def run(self, case: Case, rounds: int) -> Row:
        """With no rounds, it only checks."""
        graphs = self._graphs[case]
        workload = self._workload(case.shape, case.kind.dtype)
        inputs = workload.inputs(case.kind)
        launches = {name: Launch(g, inputs) for name, g in graphs.items() if isinstance(g, Built)}
        timed = launches if rounds else {}
        stopwatches = {name: timing.cuda_graph_stopwatch(run) for name, run in timed.items()}
        times = timing.interleaved_medians(stopwatches, rounds)
        # Checked after the timing, when the workspace holds what earlier launches left in it.
        results = {
            name: Result(times.get(name), workload.errors(run.fresh_outputs()), run.workspace_bytes)
            for name, run in launches.items()
        }
        ours = graphs[OURS]
        family = ours.graph.get_plan_name_at_index(0) if isinstance(ours, Built) else None
        refusals = {name: g for name, g in graphs.items() if isinstance(g, Refusal)}
        return Row(case, family, results, refusals)

    def stage_microseconds(self, case: Case) -> dict[str, float]:
        ours = self._graphs[case][OURS]
        if isinstance(ours, Refusal):
            return {}
        launch = Launch(ours, self._workload(case.shape, case.kind.dtype).inputs(case.kind))
        stages = [stage.name for stage in ours.graph._plan().stages]
        return timing.stage_microseconds(launch, stages)

    def _make_workload(self, shape: Shape, dtype: DataType) -> Workload:
        return Workload(shape, dtype, random_operands(shape, self._device))
