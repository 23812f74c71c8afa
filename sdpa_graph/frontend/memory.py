"""Finds where a buffer starts, which device holds it and how far it reaches."""

import sys
from typing import Any, TypeAlias

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.frontend.dlpack import CPU, read_dlpack

# (address, device, bytes from the address on). A bare address tells neither of the last two.
Memory: TypeAlias = tuple[int, int | None, int | None]


def locate(buffer: Any, needed_bytes: int, label: str) -> Memory:
    """This runs for each tensor of each launch, so it stops counting once `needed_bytes` fit."""
    torch = sys.modules.get("torch")
    if torch and isinstance(buffer, torch.Tensor):
        if buffer.is_cuda:
            device = buffer.get_device()
        elif buffer.is_cpu:
            device = CPU
        else:
            raise ValueError(f"{label} is on {buffer.device}, which is neither a GPU nor the CPU")
        address, size = buffer.data_ptr(), buffer.nbytes
        if size and (size < needed_bytes or not buffer.is_contiguous()):
            storage = buffer.untyped_storage()
            size = storage.data_ptr() + storage.nbytes() - address
        return address, device, size
    if isinstance(buffer, int) and not isinstance(buffer, bool):
        return buffer, None, None
    if hasattr(buffer, "__dlpack__"):
        array = read_dlpack(buffer)
        steps = zip(array.dim, array.stride, strict=True)
        elements = 0 if 0 in array.dim else 1 + sum((n - 1) * max(step, 0) for n, step in steps)
        return array.address, array.device, elements * array.itemsize
    raise wrong_type(label, "a torch tensor, a DLPack array or an address", buffer)
