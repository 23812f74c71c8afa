"""Reads a saved graph. Its form is checked here, and its meaning is left to `validate`."""

import warnings
from collections.abc import Iterator
from functools import partial

from sdpa_graph.nodes.errors import LossyDumpWarning
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.serialization.codecs import (
    INTEGER,
    ROOT,
    Codec,
    Fields,
    JsonObject,
    malformed,
    member_path,
    named,
    read_field,
    read_object,
    read_record,
)
from sdpa_graph.serialization.cudnn.reader import read_cudnn_dump
from sdpa_graph.serialization.keys import (
    ENVELOPE,
    GRAPH_FIELDS,
    NODE_FIELDS,
    TENSOR_FIELDS,
    VERSION,
    contents,
    kinds_of,
    known_to,
)
from sdpa_graph.serialization.parsing import parse

_DUMP_KEYS = ("json_version", "context")


def read_graph(text: str | bytes) -> Graph:
    """Reads what `write_graph` wrote, or cuDNN's dump. Each `source` is a path in the file."""
    document = read_object(parse(text), ROOT)
    is_dump = "format" not in document and not document.keys().isdisjoint(_DUMP_KEYS)
    graph, losses = read_cudnn_dump(document) if is_dump else (_read_native(document), [])
    if cycle := graph.cycle:
        raise malformed(cycle[0].source, f"there is a cycle: {graph.cycle_path}")
    for loss in losses:
        warnings.warn(loss, LossyDumpWarning, stacklevel=3)
    return graph


def _read_native(document: JsonObject) -> Graph:
    version = _read_version(document)
    read_tensor = partial(_read_tensor, known_to(version, TENSOR_FIELDS))
    read_node = partial(_read_node, version, named(kinds_of(version)))
    records = contents(Codec(read_tensor), Codec(read_node))
    fields = read_record(document, ROOT, ENVELOPE | GRAPH_FIELDS | records)
    graph = Graph(**{key: value for key, value in fields.items() if key not in ENVELOPE})
    for path, position in _references(graph):
        if not 0 <= position < len(graph.tensors):
            count = len(graph.tensors)
            message = f"there is no tensor {position}: the file has {count}, counted from 0"
            raise malformed(path, message)
    return graph


def _read_version(document: JsonObject) -> int:
    """Comes first, because another format or a newer version explains any other surprise."""
    read_field(document, ROOT, "format", ENVELOPE["format"])
    version: int = read_field(document, ROOT, "version", INTEGER)
    if version > VERSION:
        raise malformed(
            f"{ROOT}.version",
            f"version {version} is newer than {VERSION}, which this release reads: "
            "upgrade sdpa_graph",
        )
    if version < 1:
        raise malformed(f"{ROOT}.version", f"there is no version {version}")
    return version


def _read_tensor(fields: Fields, value: object, path: str) -> Tensor:
    return Tensor(**read_record(value, path, fields), source=path)


def _read_node(version: int, kinds: Codec, value: object, path: str) -> Node:
    kind: type[Node] = read_field(read_object(value, path), path, "kind", kinds)
    fields = read_record(value, path, {"kind": kinds} | known_to(version, NODE_FIELDS[kind]))
    del fields["kind"]
    node = kind(**fields, source=path)
    if isinstance(node, ExpandedNode):
        for place, number, count in _step_references(node):
            if not 0 <= number < count:
                message = f"there is no step {number} among the {count} that come first"
                raise malformed(place, message)
    return node


def _step_references(node: ExpandedNode) -> Iterator[tuple[str, int, int]]:
    """The path of each, its step, and how many steps it may refer to. That rules out a cycle."""
    for number, step in enumerate(node.steps):
        for at, operand in enumerate(step.operands):
            yield f"{node.source}.steps[{number}].operands[{at}]", operand, number
    for port, number in node.results.items():
        yield member_path(f"{node.source}.results", port), number, len(node.steps)
    for port, lengths in node.lengths.items():
        for at, (_, number) in enumerate(lengths):
            path = member_path(f"{node.source}.lengths", port)
            yield f"{path}[{at}][1]", number, len(node.steps)


def _references(graph: Graph) -> Iterator[tuple[str, int]]:
    for tensor in graph.tensors:
        if tensor.ragged_offset is not None:
            yield f"{tensor.source}.ragged_offset", tensor.ragged_offset
    for node in graph.nodes:
        for side, ports in (("inputs", node.inputs), ("outputs", node.outputs)):
            for port, position in ports.items():
                yield member_path(f"{node.source}.{side}", port), position
