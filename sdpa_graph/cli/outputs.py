"""The files that a command writes."""

import json
import os
import stat
import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from sdpa_graph.cli.exits import UNUSABLE, stop
from sdpa_graph.cli.graph_file import STANDARD_INPUT
from sdpa_graph.whole_files import check_writable, is_stream, write_whole


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        stop(f"cannot write {path}: {error.strerror or error}", UNUSABLE)


def claim_outputs(
    outputs: list[Path | None], graph_path: Path | None = None, other_input: Path | None = None
) -> None:
    """Before the work starts, so that none is lost, and no file that it needs.

    If one of them is standard output, what the command prints goes to standard error from here on.
    """
    inputs = sys.stdin if graph_path == STANDARD_INPUT else graph_path, other_input
    taken = {_identity(source) for source in inputs}
    for path in filter(None, outputs):
        with writing(path):
            if not path.parent.is_dir():
                stop(f"cannot write {path}: {path.parent} is not a folder", UNUSABLE)
            check_writable(path)
        if (identity := _identity(path)) is None:
            continue
        if identity in taken:
            stop(f"cannot write {path}: the command already uses that file", UNUSABLE)
        taken.add(identity)
        if identity == _identity(sys.stdout):
            sys.stdout = sys.stderr


def _identity(file: Path | TextIO | None) -> Hashable:
    """Equal for all the names of one file. None for what keeps nothing, such as a terminal."""
    if file is None:
        return None
    try:
        status = os.stat(file if isinstance(file, Path) else file.fileno())  # noqa: PTH116
    except OSError:
        return os.path.realpath(file) if isinstance(file, Path) else None
    return None if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)


@contextmanager
def saving(path: Path | None) -> Iterator[Callable[[object], None]]:
    """Gives a function that replaces the file whole, so a run that is killed leaves good JSON.

    What cannot be replaced, such as a pipe, is written once, at the end.
    """
    unsaved: list[bytes] = []

    def save(results: object) -> None:
        if path is None:
            return
        unsaved[:] = [f"{json.dumps(results, indent=2)}\n".encode()]
        with suppress(OSError):  # the run goes on, and the last try reports it
            if not is_stream(path):
                write_whole(path, unsaved[0])
                unsaved.clear()

    try:
        yield save
    finally:
        if path and unsaved:
            with writing(path):
                write_whole(path, unsaved[0])
