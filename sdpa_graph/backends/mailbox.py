"""Where kernels report bad lengths, starts and page ids, with no wait on either side.

A GPU writes to host memory that is mapped for it, and the next launch raises what it finds there.
"""

import ctypes
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sdpa_graph.backends.driver import Driver
from sdpa_graph.nodes.checks import in_sequence
from sdpa_graph.nodes.reports import ticket_and_sequence

_messages: dict[int, str] = {}
_gpu_words: list[ctypes.c_int64] = []  # one, once it is first needed
_opening = threading.Lock()
_postponing = threading.local()


def expect(messages: Mapping[int, str]) -> None:
    """Makes known what each ticket says."""
    _messages.update(messages)


def message_of(word: int) -> str:
    ticket, sequence = ticket_and_sequence(word)
    return in_sequence(sequence, _messages[ticket])


def gpu_address(driver: Driver, ordinal: int) -> int:
    """Of the word that all GPUs share."""
    with _opening:
        if not _gpu_words:
            address = driver.allocate_mapped(ordinal, ctypes.sizeof(ctypes.c_int64))
            _gpu_words.append(ctypes.c_int64.from_address(address))
    return ctypes.addressof(_gpu_words[0])


def raise_pending() -> None:
    """Raises what a kernel has reported since this last raised. It waits for no GPU."""
    for word in _gpu_words:
        if (found := word.value) and not getattr(_postponing, "depth", 0):
            word.value = 0
            raise ValueError(f"an earlier call on the GPU gave NaN: {message_of(found)}")


@contextmanager
def postponed() -> Iterator[None]:
    """Within this, the thread raises no report, as when other ranks would be left waiting."""
    _postponing.depth = getattr(_postponing, "depth", 0) + 1
    try:
        yield
    finally:
        _postponing.depth -= 1
