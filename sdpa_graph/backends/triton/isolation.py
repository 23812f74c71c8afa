"""Triton 3.6 converts FP8 for every AMD target as it did for the first that the process compiled.

gfx942 then gets instructions that it lacks, and gfx950 slow ones. So a second target's kernels are
each compiled in a new process.
"""

import pickle
import subprocess
import sys
from contextlib import redirect_stdout

from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.triton import toolchain
from sdpa_graph.backends.triton.request import Request
from sdpa_graph.nodes.targets import TARGETS

_SCRIPT = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as own; own.serve()"

_first: dict[str, str] = {}


def build(key: str, request: Request) -> Binary:
    is_affected = toolchain.VERSION.startswith("3.6.") and not TARGETS[request.target].is_nvidia
    if not is_affected or _first.setdefault("target", request.target) == request.target:
        return toolchain.build(key, request)
    command, job = [sys.executable, "-c", _SCRIPT, *sys.path], pickle.dumps((key, request))
    finished = subprocess.run(command, input=job, capture_output=True, check=False)
    if finished.returncode:
        raise RuntimeError(finished.stderr.decode(errors="replace"))
    binary: Binary = pickle.loads(finished.stdout)
    return binary


def serve() -> None:
    with redirect_stdout(sys.stderr):  # Triton may print its dumps
        binary = toolchain.build(*pickle.load(sys.stdin.buffer))
    pickle.dump(binary, sys.stdout.buffer)
