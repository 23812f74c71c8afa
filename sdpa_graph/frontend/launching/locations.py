"""Finds where a buffer starts, which device holds it and how far it reaches."""

import sys
from typing import Any, TypeAlias

from sdpa_graph.backends.dlpack import read_dlpack
from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.nodes.dtypes import DataType

# (address, device, bytes from the address on). A bare address tells neither of the last two.
Location: TypeAlias = tuple[int, int | None, int | None]


_BYTES = DataType.UINT8.torch_name, DataType.INT8.torch_name


def locate(
    buffer: Any, label: str, declared: DataType | None = None, is_written: bool = False
) -> Location:
    """This runs for each tensor of each launch, so it asks torch as little as it can.

    A buffer that has a type must have the `declared` one, or be of bytes.
    """
    if type(buffer) is int:
        return buffer, None, None
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(buffer, torch.Tensor):
        if not (buffer.is_cuda or buffer.is_cpu):
            raise ValueError(f"{label} is on {buffer.device}, which is neither a GPU nor the CPU")
        if declared is not None:
            _check_type(label, str(buffer.dtype).removeprefix("torch."), declared)
        address = buffer.data_ptr()
        if not address:  # it is empty, or its memory has been freed
            return 0, buffer.get_device(), 0
        storage = buffer.untyped_storage()
        return address, buffer.get_device(), storage.data_ptr() + storage.nbytes() - address
    if isinstance(buffer, int) and not isinstance(buffer, bool):
        return int(buffer), None, None
    if hasattr(buffer, "__dlpack__"):
        array = read_dlpack(buffer)
        if declared is not None:
            known = array.data_type.torch_name if array.data_type else None
            _check_type(label, known or str(getattr(buffer, "dtype", "unknown")), declared)
        if is_written and array.is_read_only:
            raise ValueError(f"{label} is an output, but its array is read-only")
        steps = zip(array.dim, array.stride, strict=True)
        elements = 0 if 0 in array.dim else 1 + sum((n - 1) * max(step, 0) for n, step in steps)
        return array.address, array.device, elements * array.itemsize
    raise wrong_type(label, "a torch tensor, a DLPack array or an address", buffer)


def _check_type(label: str, name: str, declared: DataType) -> None:
    if name != declared.torch_name and name not in _BYTES:
        raise ValueError(
            f"{label} has dtype {name}, but is declared as {declared.torch_name} "
            f"({declared.name}): convert it, or pass a uint8 view to have its bytes taken as such"
        )
