"""A graph's tensors as flat buffers on the CPU, by their positions in the graph. FP4 is bytes."""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch

from sdpa_graph.backends.torch_interop import torch_dtype, torch_layout
from sdpa_graph.nodes.attention import COLUMNS, ROWS, AttentionNode
from sdpa_graph.nodes.dtypes import FP4, FP4_MAGNITUDES
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Tensor, may_overlap, span
from sdpa_graph.passes.infer import port_dims

Memory = dict[int, torch.Tensor]

SIDES = {"q": ROWS, "kv": COLUMNS}


def shaped(buffer: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    """A view with the declared dim and strides. A ragged tensor has none, and stays flat."""
    if tensor.is_ragged:
        return buffer
    dim, stride, _ = torch_layout(tensor)
    return buffer.as_strided(dim, stride)


def laid_out(values: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    """The buffer that holds `values` under the declared type and strides."""
    tensor = tensor.in_bytes
    values = values.to(torch_dtype(tensor.data_type))
    if tensor.is_ragged:
        return values.flatten().clone()
    buffer = values.new_zeros(span(tensor.dim, tensor.stride))
    values = values.reshape(tensor.dim)
    if may_overlap(tensor.dim, tensor.stride):
        places = shaped(torch.arange(len(buffer)), tensor)
        as_bytes(buffer)[places.flatten()] = as_bytes(values)
    else:
        shaped(buffer, tensor).copy_(values)
    return buffer


def as_bytes(values: torch.Tensor) -> torch.Tensor:
    """A row for each element. Torch cannot index or compare every type itself."""
    return values.contiguous().view(-1, 1).view(torch.uint8)


def widened(values: torch.Tensor, tensor: Tensor) -> torch.Tensor:
    """The two numbers in each byte of an FP4 tensor, along a new axis. Others stay as they are."""
    if tensor.data_type is not FP4:
        return values
    magnitudes = torch.tensor(FP4_MAGNITUDES)
    return torch.cat([magnitudes, -magnitudes])[torch.stack([values & 15, values >> 4], -1).long()]


def attention_nodes(graph: Graph) -> Iterator[AttentionNode]:
    return (node for node in graph.ordered_nodes if isinstance(node, AttentionNode))


def longest(graph: Graph, node: AttentionNode, side: str) -> int:
    return node.score_shape(port_dims(node, graph.tensors))[SIDES[side]]


def total_bound(node: AttentionNode, side: str) -> float:
    bound = node.max_total_seq_len(side)
    return math.inf if bound is None else bound


def lengths(graph: Graph, node: AttentionNode, port: str, memory: Memory) -> list[int]:
    position = node.inputs[port]
    entries: list[int] = shaped(memory[position], graph.tensors[position]).flatten().tolist()
    return [end - start for start, end in pairwise(entries)] if port.startswith("cu_") else entries
