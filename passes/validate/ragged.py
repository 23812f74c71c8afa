"""Rules on ragged tensors, their offsets and their lengths."""

from collections.abc import Iterator

from sdpa_graph.nodes.attention import BATCH
from sdpa_graph.nodes.dtypes import INTEGERS
from sdpa_graph.nodes.errors import Code, Problem, Subject
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.passes.ragged import Extent, Extents


def ragged_problems(
    subject: Subject, graph: Graph, position: int, extents: Extents
) -> Iterator[Problem]:
    tensor = graph.tensors[position]
    multiplier = tensor.ragged_offset_multiplier
    if not 0 < multiplier < 2**62 or (multiplier != 1 and tensor.ragged_offset is None):
        message = f"its ragged_offset_multiplier is {multiplier}"
        fix = "use a positive number, together with ragged_offset"
        yield subject.invalid(Code.RAGGED, message, fix)
    if tensor.ragged_offset is None:
        return
    if len(tensor.dim) != 4 or not tensor.needs_buffer or tensor.is_pass_by_value:
        message = "it is ragged, which only a tensor with 4 axes in device memory can be"
        fix = "give it dim (batch, heads, sequence, features), and a buffer"
        yield subject.invalid(Code.RAGGED, message, fix)
        return

    offsets, entries = graph.tensors[tensor.ragged_offset], tensor.dim[BATCH] + 1
    if offsets.dim not in ((entries,), (entries, 1, 1, 1)) or offsets.data_type not in INTEGERS:
        message = f"its ragged offset is {offsets.data_type.name} with dim {offsets.dim}"
        fix = f"use INT32 or INT64 with dim {(entries, 1, 1, 1)}"
        yield subject.invalid(Code.RAGGED, message, fix)
    found = extents.of(position)
    ports = [(extent.node, extent.length_port) for extent in found if isinstance(extent, Extent)]
    lengths = [node.inputs[port] for node, port in ports if port]
    if not (found or extents.reaches_next_start(position)) or len(lengths) < len(ports):
        message = "it is ragged, but no attention node gives the lengths of its sequences"
        fix = "pass use_padding_mask=True with seq_len_q and seq_len_kv"
        if not extents.has_lengths:
            fix = "let the offsets count rows: set ragged_offset_multiplier to the rows' stride"
        yield subject.invalid(Code.RAGGED_LENGTHS, message, fix)
    elif any(graph.tensors[node.inputs["q"]].dim[:1] != tensor.dim[:1] for node, _ in ports):
        message = f"it is ragged with dim {tensor.dim}, but its attention node has another batch"
        yield subject.invalid(Code.RAGGED, message, "give it a sequence for each of q's")
    if any(
        at in graph.producers or graph.tensors[at].is_ragged
        for at in (tensor.ragged_offset, *lengths)
    ):
        message = "its offsets or lengths are computed in the graph, or are ragged themselves"
        fix = "make them dense inputs; cu_seq_len and the multiplier may help"
        yield subject.unsupported(Code.RAGGED, message, fix)
