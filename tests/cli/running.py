"""Runs the command, in this process or in a fresh one."""

import os
import re
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from sdpa_graph.cli import app

ROOT = Path(__file__).parents[2]
DUMPS = ROOT / "tests/serialization/cudnn_dumps"


def cli(*parts, **options):
    """Strings are split into words, and paths are kept whole. A traceback fails the test."""
    words = [word for x in parts for word in (x.split() if isinstance(x, str) else [str(x)])]
    return CliRunner().invoke(app, words, catch_exceptions=False, **options)


def fresh_process(*words, **environment):
    """The finished process, and the top-level modules that it imported."""
    command = [sys.executable, "-X", "importtime", "-m", "sdpa_graph", *map(str, words)]
    finished = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False
    )
    return finished, set(re.findall(r"^import time:.*\| +(\w+)", finished.stderr, re.MULTILINE))
