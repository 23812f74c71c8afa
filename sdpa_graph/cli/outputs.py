"""The files that a command writes."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sdpa_graph.cli.exits import UNUSABLE, stop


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


@contextmanager
def saving(path: Path | None) -> Iterator[Callable[[object], None]]:
    """Gives a function that replaces the file whole, so a run that is killed leaves good JSON.

    What cannot be replaced, such as a pipe, is written once, at the end.
    """
    unsaved: list[str] = []

    def save(results: object) -> None:
        if path is None:
            return
        unsaved[:] = [json.dumps(results, indent=2) + "\n"]
        if not path.is_symlink() and (path.is_file() or not path.exists()):
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            with suppress(OSError):
                draft.write_text(unsaved[0])
                draft.replace(path)
                unsaved.clear()

    yield save
    if path and unsaved:
        with writing(path):
            path.write_text(unsaved[0])
