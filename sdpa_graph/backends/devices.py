"""How devices and streams are numbered. Nothing here is the first to import torch."""

import sys
from collections.abc import Callable
from functools import cache

# Devices are GPU ordinals, or this, as in torch's `get_device`.
CPU = -1
DEFAULT_STREAM = 0


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def current_stream(device: int) -> int:
    """Torch's, if torch is using a GPU."""
    torch = sys.modules.get("torch")
    if device == CPU or torch is None or not torch.cuda.is_initialized():
        return DEFAULT_STREAM
    return _stream_finder()(device)


@cache
def _stream_finder() -> Callable[[int], int]:
    from sdpa_graph.backends.torch_private import current_raw_stream

    return current_raw_stream
