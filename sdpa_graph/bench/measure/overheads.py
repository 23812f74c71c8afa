"""What sdpa_graph costs the host: a warm `execute`, and a build with and without the store."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants import OURS, graph
from sdpa_graph.bench.measure import timing
from sdpa_graph.bench.rows.drawing import shape
from sdpa_graph.harness.launch import Engine

# One stage, and so small that the GPU is never behind.
_SMALL = shape((4, 4, 64), 2, 128, causal=True, layout="bhsd")
_CALLS, _ROUNDS = 100, 9
_PATIENCE_SECONDS = 300


def execute_microseconds(engine: Engine) -> dict[str, float]:
    """By entrant. The buffers are torch tensors."""
    inputs = Inputs(_SMALL, engine.device, engine.backend)
    built = {OURS: graph.build(_SMALL, engine.backend, "A", stats=True, is_backward=False)}
    with suppress(ImportError):
        from sdpa_graph.bench.entrants import cudnn

        built["cudnn"] = cudnn.build(_SMALL, plan=0, stats=True, is_backward=False)

    def stopwatch(x: graph.Execution) -> timing.Stopwatch:
        return partial(_mean_microseconds, partial(x.graph.execute, x.pack, x.workspace, x.handle))

    executions = {name: graph.Execution(x, inputs, inputs.tensors) for name, x in built.items()}
    return timing.interleaved_medians({n: stopwatch(x) for n, x in executions.items()}, _ROUNDS)


def _mean_microseconds(call: Callable[[], object]) -> float:
    call()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
    return (time.perf_counter() - start) * 1e6 / _CALLS


def build_seconds() -> dict[str, float]:
    """With an empty kernel store, and then with what that left in it. Each has a new process."""
    command, seconds = [sys.executable, "-m", "sdpa_graph.bench.measure.first_build"], {}
    with tempfile.TemporaryDirectory() as store:
        for name in ("first", "stored"):
            process = subprocess.run(
                command,
                env={**os.environ, "SDPA_GRAPH_CACHE_DIR": store},
                capture_output=True,
                text=True,
                timeout=_PATIENCE_SECONDS,
            )
            if process.returncode:
                raise RuntimeError(f"a new process failed: {process.stderr.strip()[-200:]}")
            seconds[name], seconds[f"{name} from Python's start"] = json.loads(process.stdout)
    return seconds
