"""Gives a page a process of its own, so that it works with only what it imports and sets up."""

import os
import signal
import subprocess
import sys

from tests.docs.pages import ROOT

TIME_LIMIT = 900


def read(page, folder, *options, **environment):
    """The exit status of reader.py, and its output."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen(
        [sys.executable, "-m", "tests.docs.reader", page, *options],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path} | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            printed, _ = process.communicate(timeout=TIME_LIMIT)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)  # with whatever the page has started
            raise
    return process.returncode, printed
