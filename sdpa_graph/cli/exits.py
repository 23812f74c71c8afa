"""How a command ends when it cannot do its work: with the cause, and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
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
    except OSError as error:
        stop(f"{error.filename or subject}: {error.strerror or error}", UNUSABLE)
    except MemoryError:
        stop(f"{subject}: out of memory", FAILED)
