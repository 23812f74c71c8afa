"""Writes a graph as strict, canonical JSON: equal graphs give equal bytes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from sdpa_graph.nodes.graph import Graph
from sdpa_graph.serialization.codecs import write_record
from sdpa_graph.serialization.keys import (
    FORMAT,
    GRAPH_FIELDS,
    NODE_FIELDS,
    TENSOR_FIELDS,
    VERSION,
)

_INDENT = "  "
_ENCODER = json.JSONEncoder(allow_nan=False)


def write_graph(graph: Graph) -> str:
    header = {"format": FORMAT, "version": VERSION, **write_record(graph, GRAPH_FIELDS)}
    tensors = [write_record(tensor, TENSOR_FIELDS) for tensor in graph.tensors]
    nodes = [
        {"kind": node.KIND, **write_record(node, NODE_FIELDS[type(node)])} for node in graph.nodes
    ]
    entries = {key: _ENCODER.encode(value) for key, value in header.items()}
    entries |= {"tensors": _one_a_line(tensors, 1), "nodes": _one_a_line(nodes, 1)}
    lines = (f'{_INDENT}"{key}": {text}' for key, text in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _one_a_line(records: Sequence[Mapping[str, Any]], depth: int) -> str:
    """A change to one tensor, node or step is then one line of a diff."""
    lines = ",\n".join(_INDENT * (depth + 1) + _line(record, depth + 1) for record in records)
    return f"[\n{lines}\n{_INDENT * depth}]" if records else "[]"


def _line(record: Mapping[str, Any], depth: int) -> str:
    if "steps" not in record:
        return _ENCODER.encode(record)
    rest = _ENCODER.encode({key: value for key, value in record.items() if key != "steps"})
    return f'{rest[:-1]}, "steps": {_one_a_line(record["steps"], depth)}}}'
