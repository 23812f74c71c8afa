"""What sdpa_graph costs the host: a warm `execute`, and a build with and without the cache."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial

import torch

from sdpa_graph.bench import timing
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape
from sdpa_graph.bench.graph_entrants import GraphPlan
from sdpa_graph.bench.machine import Machine
from sdpa_graph.bench.results import CUDNN, OURS, Refusal
from sdpa_graph.bench.workload import Workload, random_operands

# One stage, and so small that the GPU is never behind.
_SMALL = Case(Pass.BF16_FORWARD, Shape(2, 4, 4, 128, 64, Mask.CAUSAL, 0.125))
_CALLS, _ROUNDS = 100, 9
_PATIENCE_SECONDS = 300


@dataclass(frozen=True)
class BuildTime:
    seconds: float  # with all that building imports
    with_start_up: float  # of Python, and `import sdpa_graph`


def execute_microseconds(machine: Machine) -> dict[str, float]:
    """By entrant. The buffers are torch tensors."""
    case, device = _SMALL, machine.engine.device
    workload = Workload(case.shape, case.kind.dtype, random_operands(case.shape, device))
    stopwatches = {}
    for name in (OURS, CUDNN):
        entrant = machine.entrants[name]
        ways = entrant if isinstance(entrant, Refusal) else entrant.build(case)
        if not isinstance(ways, Refusal) and isinstance(built := ways[0], GraphPlan):
            launch = built(workload.inputs(case.kind))
            execute = partial(built.graph.execute, launch.pack, launch.workspace, built.handle)
            stopwatches[name] = partial(_mean_microseconds, execute)
    return timing.interleaved_medians(stopwatches, _ROUNDS)


def _mean_microseconds(call: partial[None]) -> float:
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / _CALLS


def build_times() -> tuple[BuildTime, BuildTime]:
    """With an empty cache, and then with what that left in it. Each has a new process."""
    command = [sys.executable, "-m", "sdpa_graph.bench.board.first_build"]
    with tempfile.TemporaryDirectory() as cache:
        run = partial(
            subprocess.run,
            env={**os.environ, "SDPA_GRAPH_CACHE_DIR": cache},
            capture_output=True,
            text=True,
            timeout=_PATIENCE_SECONDS,
        )
        first, cached = (_reported(run(command)) for _ in range(2))
    return first, cached


def _reported(process: subprocess.CompletedProcess[str]) -> BuildTime:
    if process.returncode:
        raise RuntimeError(f"a build in a new process failed: {process.stderr.strip()[-300:]}")
    return BuildTime(*json.loads(process.stdout))
