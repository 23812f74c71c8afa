"""Where a ragged tensor's sequences lie, given the offsets and lengths in a graph's inputs."""

from dataclasses import replace
from functools import lru_cache

import torch

from sdpa_graph.backends.reference import ReferenceExecutable
from sdpa_graph.harness.memory import Memory, shaped
from sdpa_graph.nodes.attention import BATCH
from sdpa_graph.nodes.checks import UNKNOWN_BYTES
from sdpa_graph.nodes.dtypes import INT64
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.primitives import Input
from sdpa_graph.nodes.tensor import Tensor, span
from sdpa_graph.nodes.values import Value, walk
from sdpa_graph.passes.expand import expand

_program = lru_cache(maxsize=1)(expand)


def addressing_inputs(graph: Graph, position: int) -> list[int]:
    """Those that say where a tensor's elements are. A dense tensor has none."""
    if not graph.tensors[position].is_ragged:
        return []
    ragged = _program(graph).ragged[position]
    values = walk([ragged.start, *ragged.lengths.values()])
    return [value.position for value in values if isinstance(value, Input)]


def sequence_spans(graph: Graph, position: int, memory: Memory) -> list[int]:
    """For each sequence, the elements from its first to its last. It needs no offsets."""
    tensor = graph.tensors[position]
    dims = [list(tensor.dim) for _ in range(tensor.dim[BATCH])]
    for axis, length in _program(graph).ragged[position].lengths.items():
        for dim, count in zip(dims, _per_sequence(graph, length, len(dims), memory), strict=True):
            dim[axis] = min(dim[axis], count)
    return [span(tuple(dim[1:]), tensor.stride[1:]) if min(dim) > 0 else 0 for dim in dims]


def sequence_places(graph: Graph, position: int, memory: Memory) -> dict[int, range]:
    """Empty sequences are left out."""
    sizes = sequence_spans(graph, position, memory)
    tensor = graph.tensors[position]
    assert tensor.ragged_offset is not None
    offsets = shaped(memory[tensor.ragged_offset], graph.tensors[tensor.ragged_offset])
    starts = [offset * tensor.ragged_offset_multiplier for offset in offsets.flatten().tolist()]
    return {b: range(starts[b], starts[b] + size) for b, size in enumerate(sizes) if size}


def buffer_size(graph: Graph, position: int, memory: Memory) -> int:
    """In elements, of a ragged tensor or a dense one."""
    tensor = graph.tensors[position].in_bytes
    if not tensor.is_ragged:
        return span(tensor.dim, tensor.stride)
    return max([1, *(place.stop for place in sequence_places(graph, position, memory).values())])


def _per_sequence(graph: Graph, value: Value, batch: int, memory: Memory) -> list[int]:
    result, position = torch.zeros(batch, dtype=torch.int64), len(graph.tensors)
    tensors = *graph.tensors, Tensor(dim=(batch, 1, 1, 1), stride=(1, 1, 1, 1), data_type=INT64)
    program = replace(_program(graph), tensors=tensors, outputs={position: value})
    # At the start of an endless buffer, no sequence is cut short.
    offsets = {tensors[at].ragged_offset for at in program.ragged} - memory.keys()
    zeros = {
        at: torch.zeros(tensors[at].span_bytes, dtype=torch.uint8)
        for at in offsets
        if at is not None
    }
    buffers = memory | zeros | {position: result}
    addresses = {at: buffer.data_ptr() for at, buffer in buffers.items()}
    addresses |= {~at: UNKNOWN_BYTES for at in program.ragged}
    ReferenceExecutable(program, "cpu").run(addresses, workspace=0, stream=0)
    return result.tolist()
