"""Finds where a buffer starts, which device holds it and how far it reaches."""

import sys
from typing import Any, TypeAlias

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.frontend.dlpack import read_dlpack

# (address, device, bytes from the address on). A bare address tells neither of the last two.
Memory: TypeAlias = tuple[int, int | None, int | None]


def locate(buffer: Any, label: str) -> Memory:
    """This runs for each tensor of each launch, so it asks torch as little as it can."""
    if type(buffer) is int:
        return buffer, None, None
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(buffer, torch.Tensor):
        if not (buffer.is_cuda or buffer.is_cpu):
            raise ValueError(f"{label} is on {buffer.device}, which is neither a GPU nor the CPU")
        address = buffer.data_ptr()
        if not address:  # it is empty, or its memory has been freed
            return 0, buffer.get_device(), 0
        storage = buffer.untyped_storage()
        return address, buffer.get_device(), storage.data_ptr() + storage.nbytes() - address
    if isinstance(buffer, int) and not isinstance(buffer, bool):
        return int(buffer), None, None
    if hasattr(buffer, "__dlpack__"):
        array = read_dlpack(buffer)
        steps = zip(array.dim, array.stride, strict=True)
        elements = 0 if 0 in array.dim else 1 + sum((n - 1) * max(step, 0) for n, step in steps)
        return array.address, array.device, elements * array.itemsize
    raise wrong_type(label, "a torch tensor, a DLPack array or an address", buffer)
