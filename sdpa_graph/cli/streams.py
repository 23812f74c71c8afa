"""Ends a command with status 2 if what it prints is lost. Python, typer and rich would give 1."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO, cast

from typer.core import TyperGroup

from sdpa_graph.cli.exits import UNUSABLE
from sdpa_graph.terminal import say


class GuardedCommands(TyperGroup):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        with (
            _guarded(sys.stderr, "standard error") as errors,
            redirect_stderr(errors),
            _guarded(sys.stdout, "standard output") as results,
            redirect_stdout(results),
        ):
            return super().main(*args, **kwargs)


@contextmanager
def _guarded(stream: TextIO | None, name: str) -> Iterator[TextIO | None]:
    if stream is None:  # it was closed before the command started, so nobody wants it
        yield None
        return
    if isinstance(stream, io.TextIOWrapper):  # a name may have letters that the locale lacks
        stream.reconfigure(errors="backslashreplace")
    guard = _Guard(stream, name)
    try:
        yield cast(TextIO, guard)
    finally:
        guard.flush()


class _Guard:
    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._ending_on_failure():
            return self._stream.write(text)

    def flush(self) -> None:
        with self._ending_on_failure():
            self._stream.flush()

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes once more as it exits, and would fail again.
            with suppress(OSError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            # A reader that has had enough, as `head` has, needs no message.
            if self is not cast(object, sys.stderr) and not isinstance(error, BrokenPipeError):
                say(f"error: cannot write {self._name}: {error.strerror}", "red", stderr=True)
            raise SystemExit(UNUSABLE) from None
