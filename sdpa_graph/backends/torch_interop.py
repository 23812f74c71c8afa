"""Torch's counterparts of a data type, a stride, a device and a raw stream, and its allocator."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

from sdpa_graph.backends.devices import CPU, current_stream, device_name
from sdpa_graph.backends.torch_private import current_gpu, empty_strided_cuda
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.tensor import Shape, Tensor

Allocator = Callable[[Shape, Shape, torch.dtype], torch.Tensor]


def torch_dtype(dtype: DataType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def torch_stride(stride: Shape) -> Shape:
    """The stride of an axis of size 1 may be negative, which torch forbids."""
    return tuple(map(abs, stride))


def torch_layout(tensor: Tensor) -> tuple[Shape, Shape, torch.dtype]:
    """Its shape, strides and type. Torch counts FP4 in pairs."""
    memory = tensor.in_bytes
    return memory.dim, torch_stride(memory.stride), torch_dtype(tensor.data_type)


def on_stream(stream: int, gpu: torch.device | int) -> AbstractContextManager[object]:
    if stream == 0:
        return torch.cuda.stream(torch.cuda.default_stream(gpu))
    return torch.cuda.stream(torch.cuda.get_stream_from_external(stream, gpu))


def made_current(device: int) -> AbstractContextManager[object]:
    return nullcontext() if device == CPU else torch.cuda.device(device)


def allocator(device: int, stream: int | None = None) -> Allocator:
    """For work on `stream`, the current one by default: torch reuses memory in its order."""
    is_current = stream is None or device == CPU or stream == current_stream(device)
    if is_current and device != CPU and device == current_gpu():
        return empty_strided_cuda

    def allocate(shape: Shape, stride: Shape, dtype: torch.dtype) -> torch.Tensor:
        with nullcontext() if is_current or stream is None else on_stream(stream, device):
            return torch.empty_strided(shape, stride, dtype=dtype, device=device_name(device))

    return allocate


def allocator_beside(tensor: torch.Tensor) -> Allocator:
    """On its device, which may be the meta one."""
    if tensor.is_meta:
        return lambda shape, stride, dtype: tensor.new_empty_strided(shape, stride, dtype=dtype)
    return allocator(tensor.get_device())


def new_workspace(size: int, allocate: Allocator) -> torch.Tensor | None:
    return allocate((size,), (1,), torch.uint8) if size else None
