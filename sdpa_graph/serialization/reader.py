"""Reads a saved graph. Its form is checked here, and its meaning is left to `validate`."""

import warnings
from collections.abc import Iterator
from functools import partial

from sdpa_graph.nodes.errors import LossyDumpWarning
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.serialization.codecs import (
    INTEGER,
    ROOT,
    Codec,
    JsonObject,
    malformed,
    member_path,
    named,
    read_field,
    read_object,
    read_record,
)
from sdpa_graph.serialization.cudnn.reader import read_cudnn_dump
from sdpa_graph.serialization.parsing import parse
from sdpa_graph.serialization.schema import (
    ENVELOPE,
    GRAPH_FIELDS,
    NODE_FIELDS,
    TENSOR_FIELDS,
    VERSION,
    contents,
    known_to,
)

_KIND = named({kind.KIND: kind for kind in NODE_FIELDS})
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
    records = contents(Codec(partial(_read_tensor, version)), Codec(partial(_read_node, version)))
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


def _read_tensor(version: int, value: object, path: str) -> Tensor:
    return Tensor(**read_record(value, path, known_to(version, TENSOR_FIELDS)), source=path)


def _read_node(version: int, value: object, path: str) -> Node:
    kind: type[Node] = read_field(read_object(value, path), path, "kind", _KIND)
    fields = read_record(value, path, {"kind": _KIND} | known_to(version, NODE_FIELDS[kind]))
    del fields["kind"]
    return kind(**fields, source=path)


def _references(graph: Graph) -> Iterator[tuple[str, int]]:
    for tensor in graph.tensors:
        if tensor.ragged_offset is not None:
            yield f"{tensor.source}.ragged_offset", tensor.ragged_offset
    for node in graph.nodes:
        for side, ports in (("inputs", node.inputs), ("outputs", node.outputs)):
            for port, position in ports.items():
                yield member_path(f"{node.source}.{side}", port), position
