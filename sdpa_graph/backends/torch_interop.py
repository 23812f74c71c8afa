"""Torch's counterparts of a data type, a stride and a raw stream."""

from contextlib import AbstractContextManager

import torch

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.tensor import Shape


def torch_dtype(dtype: DataType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def torch_stride(stride: Shape) -> Shape:
    """The stride of an axis of size 1 may be negative, which torch forbids."""
    return tuple(map(abs, stride))


def on_stream(stream: int, gpu: torch.device | int) -> AbstractContextManager[object]:
    if stream == 0:
        return torch.cuda.stream(torch.cuda.default_stream(gpu))
    return torch.cuda.stream(torch.cuda.get_stream_from_external(stream, gpu))
