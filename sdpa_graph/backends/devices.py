"""How devices and streams are numbered. Nothing here imports torch."""

import sys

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
    stream: int = torch._C._cuda_getCurrentRawStream(device)
    return stream
