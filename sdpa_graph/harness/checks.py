"""Checks on the numbers that a user's inputs hold. They come before outputs are sized by them."""

from collections.abc import Iterator, Mapping

from sdpa_graph.harness.memory import (
    Memory,
    attention_nodes,
    lengths,
    longest,
    total_bound,
)
from sdpa_graph.harness.ragged import buffer_size, sequence_places
from sdpa_graph.nodes.attention import LENGTH_PORTS
from sdpa_graph.nodes.graph import Graph


def input_faults(graph: Graph, memory: Memory, names: Mapping[int, str]) -> list[str]:
    return [*_length_faults(graph, memory, names)] or [*_offset_faults(graph, memory, names)]


def _length_faults(graph: Graph, memory: Memory, names: Mapping[int, str]) -> Iterator[str]:
    for node in attention_nodes(graph):
        for port in LENGTH_PORTS:
            if (position := node.inputs.get(port, -1)) not in memory:
                continue
            side = port.rpartition("_")[2]
            counts, limit = lengths(graph, node, port, memory), longest(graph, node, side)
            if wrong := [count for count in counts if not 0 <= count <= limit]:
                yield f"{names[position]!r} gives a length of {wrong[0]}, outside 0 to {limit}"
            elif sum(counts) > total_bound(node, side):
                yield (
                    f"the lengths in {names[position]!r} add up to {sum(counts)}, "
                    f"but max_total_seq_len_{side} is {total_bound(node, side)}"
                )


def _offset_faults(graph: Graph, memory: Memory, names: Mapping[int, str]) -> Iterator[str]:
    for position, name in names.items():
        tensor = graph.tensors[position]
        if not tensor.is_ragged:
            continue
        for b, place in sequence_places(graph, position, memory).items():
            if place.start < 0 or place.start % tensor.offset_unit:
                yield (
                    f"sequence {b} of {name!r} starts at element {place.start}, "
                    f"which is no multiple of {tensor.offset_unit} from 0 up"
                )
                break
        needed = buffer_size(graph, position, memory)
        if position in memory and len(memory[position]) < needed:
            yield (
                f"{name!r} has {len(memory[position])} elements, "
                f"but its offsets and lengths reach {needed}"
            )
