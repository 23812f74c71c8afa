"""Moves tensors between (batch, heads, rows, features) and the way that a case stores them."""

from dataclasses import replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.bench import ports
from sdpa_graph.bench.cases import Shape, Variant
from sdpa_graph.nodes.dtypes import DataType

Device = str | torch.device


def allocate(shape: Shape, dtype: DataType, name: str, device: Device) -> Tensor:
    """A packed tensor is one sequence of all the tokens."""
    port = ports.describe(shape, dtype, name)
    if _is_packed(shape, name):
        port = replace(port, dims=(1, port.dims[1], sum(shape.lengths), port.dims[3]))
    return torch.empty_strided(
        port.dims, port.strides, dtype=torch_dtype(port.dtype), device=device
    )


def stored(shape: Shape, dtype: DataType, port: str, x: Tensor) -> Tensor:
    if _is_packed(shape, port):
        x = x.transpose(1, 2)[live_rows(shape, x.device)].transpose(0, 1)[None]
    elif shape.page_size and port in ("k", "v"):
        x = F.pad(x, (0, 0, 0, -shape.length % shape.page_size))
        pages = x.unflatten(2, (-1, shape.page_size)).transpose(1, 2).flatten(0, 1)
        x = pages[page_table(shape, x.device).flatten().argsort()]
    return allocate(shape, dtype, port, x.device).copy_(x)


def unstored(shape: Shape, port: str, x: Tensor) -> Tensor:
    """Of a result, with zeros in the rows past each sequence's end."""
    if not shape.is_uneven or port not in ports.TOKEN_PORTS:
        return x
    live = live_rows(shape, x.device)
    if not _is_packed(shape, port):
        return x.where(live[:, None, :, None], 0)
    dense = x.new_zeros(shape.dims(port))
    dense.transpose(1, 2)[live] = x[0].transpose(0, 1)
    return dense


def live_rows(shape: Shape, device: Device) -> Tensor:
    """(batch, length): whether a row is within its sequence."""
    lengths = torch.tensor(shape.lengths, device=device)
    return torch.arange(shape.length, device=device) < lengths[:, None]


def sequence_starts(shape: Shape, device: Device) -> Tensor:
    return torch.tensor([0, *accumulate(shape.lengths)], dtype=torch.int32, device=device)


def page_table(shape: Shape, device: Device) -> Tensor:
    """The pages are scattered, as they are in a cache that has been in use."""
    pages = shape.batch * ports.pages_a_sequence(shape)
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    return order.view(shape.batch, -1).to(device)


def _is_packed(shape: Shape, port: str) -> bool:
    return shape.variant is Variant.PACKED and port in ports.TOKEN_PORTS
