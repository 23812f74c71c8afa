"""Writes a graph as strict, canonical JSON: equal graphs give equal bytes."""

import json
from collections.abc import Sequence

from sdpa_graph.nodes.graph import Graph
from sdpa_graph.serialization.codecs import write_record
from sdpa_graph.serialization.schema import (
    FORMAT,
    GRAPH_FIELDS,
    NODE_FIELDS,
    TENSOR_FIELDS,
    VERSION,
)


def write_graph(graph: Graph) -> str:
    header = {"format": FORMAT, "version": VERSION, **write_record(graph, GRAPH_FIELDS)}
    tensors = [write_record(tensor, TENSOR_FIELDS) for tensor in graph.tensors]
    nodes = [
        {"kind": node.KIND, **write_record(node, NODE_FIELDS[type(node)])} for node in graph.nodes
    ]
    entries = {key: json.dumps(value) for key, value in header.items()}
    entries |= {"tensors": _one_a_line(tensors), "nodes": _one_a_line(nodes)}
    return "{\n" + ",\n".join(f'  "{key}": {text}' for key, text in entries.items()) + "\n}\n"


def _one_a_line(records: Sequence[object]) -> str:
    """A change to one tensor or node is then one line of a diff."""
    lines = ",\n".join(f"    {json.dumps(record, allow_nan=False)}" for record in records)
    return f"[\n{lines}\n  ]" if records else "[]"
