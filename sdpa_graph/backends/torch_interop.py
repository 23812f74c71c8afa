"""Torch's counterparts of a data type and of a raw stream."""

from contextlib import AbstractContextManager

import torch

from sdpa_graph.nodes.dtypes import DataType


def torch_dtype(dtype: DataType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


def on_stream(stream: int, gpu: torch.device | int) -> AbstractContextManager[object]:
    if stream == 0:
        return torch.cuda.stream(torch.cuda.default_stream(gpu))
    return torch.cuda.stream(torch.cuda.get_stream_from_external(stream, gpu))
