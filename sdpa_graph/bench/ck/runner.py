"""Runs, times and validates one problem."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from sdpa_graph.bench.ck.data import Data
from sdpa_graph.bench.ck.graphs import CkGraph
from sdpa_graph.bench.ck.oracle import Deviation, deviations
from sdpa_graph.bench.ck.problem import CkProblem
from sdpa_graph.bench.ck.request import Request
from sdpa_graph.bench.measure import timing
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.harness.launch import Engine
from sdpa_graph.nodes.plan import Plan

# The reference back end holds several tensors of all the scores at once.
_SCORES_AT_ONCE = 2**25


@dataclass(frozen=True)
class CkOutcome:
    problem: CkProblem
    plan: Plan
    milliseconds: float | None
    deviations: Mapping[str, Deviation] | None  # None if it was not validated
    pieces: int

    @property
    def failed(self) -> bool:
        return any(deviation.wrong for deviation in (self.deviations or {}).values())

    @property
    def tflops(self) -> float | None:
        return self.milliseconds and self.problem.flop / 1e9 / self.milliseconds

    @property
    def gigabytes_a_second(self) -> float | None:
        return self.milliseconds and self.problem.bytes_moved / 1e6 / self.milliseconds


def pieces_of(problem: CkProblem, engine: Engine) -> list[CkProblem]:
    is_too_large = engine.backend == "reference" and problem.scores > _SCORES_AT_ONCE
    return list(problem.pieces()) if is_too_large else [problem]


def run_problem(
    problem: CkProblem, request: Request, engine: Engine, start: Callable[[str], None]
) -> CkOutcome:
    """Calls `start` once for each piece."""
    declare = partial(CkGraph, backend=engine.backend)
    whole = declare(problem).measured()
    whole.graph.validate()
    pieces, milliseconds = pieces_of(problem, engine), None
    found: dict[str, Deviation] = defaultdict(Deviation)
    for piece in pieces:
        measured = whole if piece is problem else declare(piece).measured()
        engine.check_room(compilation_of(measured.graph).inferred)
        start(str(problem))
        data = Data(piece, engine.device)
        dumps_dropout = request.validates and piece.dropout.probability > 0
        if dumps_dropout or not piece.is_forward:
            data.bind(declare(piece).forward(dumps_dropout=dumps_dropout))()
        launch = data.bind(measured)
        if engine.is_timed:
            counts = request.warmup, request.repeat
            if request.timer == "cpu":
                milliseconds = timing.host_milliseconds(launch, *counts)
            else:
                launch()
                milliseconds = timing.gpu_milliseconds(timing.Captured(launch), *counts)
        if request.validates:
            # After the timing, when the workspace holds what earlier launches left in it.
            data.poison(measured.outputs)
            launch()
            for port, deviation in deviations(data):
                found[port] += deviation
    verdicts = found if request.validates else None
    return CkOutcome(
        problem, compilation_of(whole.graph).plan.kernels, milliseconds, verdicts, len(pieces)
    )
