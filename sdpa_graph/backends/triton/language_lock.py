"""Keeps interpreting and compiling apart, since the interpreter patches `triton.language`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_state = threading.Condition()
_compilers = 0


@contextmanager
def compiling() -> Iterator[None]:
    """Any number of threads may compile at once."""
    global _compilers
    with _state:
        _compilers += 1
    try:
        yield
    finally:
        with _state:
            _compilers -= 1
            _state.notify_all()


@contextmanager
def interpreting() -> Iterator[None]:
    with _state:
        _state.wait_for(lambda: _compilers == 0)
        yield
