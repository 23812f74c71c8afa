"""Handles, each of which names the stream that a graph is launched on."""

from itertools import count

from sdpa_graph.backends.devices import DEFAULT_STREAM, current_stream
from sdpa_graph.frontend.arguments import as_int

_streams: dict[int, int] = {}
_unused_handles = count(1)


def create_handle() -> int:
    handle = next(_unused_handles)
    _streams[handle] = DEFAULT_STREAM
    return handle


def destroy_handle(handle: int) -> None:
    get_stream(handle)
    del _streams[handle]


def set_stream(handle: int, stream: int) -> None:
    """`stream` is a raw stream, such as `torch.cuda.current_stream().cuda_stream`."""
    get_stream(handle)
    _streams[handle] = as_int(stream, "stream")


def get_stream(handle: int) -> int:
    try:
        return _streams[handle]
    except (KeyError, TypeError):
        raise RuntimeError(
            f"handle {handle!r} was destroyed, or did not come from create_handle()"
        ) from None


def checked_handle(handle: int | None) -> int | None:
    if handle is not None:
        get_stream(handle)
    return handle


def stream_of(handle: int | None, device: int) -> int:
    return current_stream(device) if handle is None else get_stream(handle)
