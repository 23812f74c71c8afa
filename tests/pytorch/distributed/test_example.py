import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pytorch.distributed.processes import LOOPBACK, TIME_LIMIT
from tests.support.sweeps import slow

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize("processes", [slow(2), pytest.param(1, marks=pytest.mark.gpu)])
def test_the_example_starts_with_torchrun_and_learns(processes):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    options = ["--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    with subprocess.Popen(
        [*torchrun, *options, "examples/context_parallel.py"],
        cwd=ROOT,
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as launcher:
        try:
            printed, _ = launcher.communicate(timeout=TIME_LIMIT)
        finally:
            launcher.terminate()  # which torchrun passes on to its workers
    assert launcher.returncode == 0, printed
    losses = [tuple(map(float, x)) for x in re.findall(r"loss (\S+), whole (\S+),", printed)]
    sharded, whole = zip(*losses, strict=True)
    assert sharded == pytest.approx(whole, abs=2e-3)
    assert sharded[-1] < sharded[0] - 0.1
