"""How a command ends when it cannot do its work: with the cause, and no traceback."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import typer

from sdpa_graph.nodes.errors import cudnnGraphNotSupportedError
from sdpa_graph.terminal import say

FAILED = 1
# Typer gives this status to a malformed command line too.
UNUSABLE = 2


def stop(message: str, status: int) -> NoReturn:
    say(f"error: {message}", "red", stderr=True)
    raise typer.Exit(status)


@contextmanager
def reporting_failures(subject: object) -> Iterator[None]:
    """For the errors that building and running a graph are documented to raise."""
    try:
        yield
    except typer.Exit:  # which is a RuntimeError
        raise
    except (ValueError, RuntimeError, cudnnGraphNotSupportedError) as error:
        stop(f"{subject}: {error}", FAILED)
    except MemoryError:
        stop(f"{subject}: out of memory", FAILED)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        stop(f"cannot write {path}: {error.strerror or error}", UNUSABLE)


def check_outputs(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """Before the work starts, so that none is lost, and no file that it needs."""
    taken = {os.path.realpath(path) for path in inputs if path}
    for path in filter(None, outputs):
        if os.path.realpath(path) in taken:
            stop(f"cannot write {path}: the command already uses that file", UNUSABLE)
        taken.add(os.path.realpath(path))
        with writing(path):
            if not path.parent.is_dir():
                stop(f"cannot write {path}: {path.parent} is not a folder", UNUSABLE)
            with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
                pass
