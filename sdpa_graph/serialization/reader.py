"""Reads a saved graph. Its form is checked here, and its meaning is left to `validate`."""

import json
from collections.abc import Iterator, Mapping
from functools import partial

from sdpa_graph.nodes.errors import GraphFormatError
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.serialization.codecs import (
    INTEGER,
    STRING,
    Codec,
    JsonObject,
    array_of,
    malformed,
    one_of,
    read_field,
    read_object,
    read_record,
)
from sdpa_graph.serialization.schema import (
    FORMAT,
    GRAPH_FIELDS,
    NODE_FIELDS,
    TENSOR_FIELDS,
    VERSION,
)

_ROOT = "$"
_BYTE_ORDER_MARK = "\ufeff"
_NODE_KINDS = {kind.KIND: kind for kind in NODE_FIELDS}


def read_graph(text: str | bytes) -> Graph:
    document = read_object(_parse(text), _ROOT)
    version = _read_version(document)
    envelope = {"format": STRING, "version": INTEGER}
    readers = {"tensors": _read_tensor, "nodes": _read_node}
    contents = {key: array_of(Codec(partial(read, version))) for key, read in readers.items()}
    fields = read_record(document, _ROOT, envelope | GRAPH_FIELDS | contents)
    graph = Graph(**{key: value for key, value in fields.items() if key not in envelope})
    _check_references(graph)
    return graph


def _parse(text: str | bytes) -> object:
    if not isinstance(text, str | bytes | bytearray):
        raise TypeError(
            f"a saved graph is str or bytes, not {type(text).__name__}: pass the file's contents"
        )
    if isinstance(text, str):
        text = text.removeprefix(_BYTE_ORDER_MARK)  # in bytes, json finds the encoding itself
    try:
        return json.loads(text, object_pairs_hook=JsonObject)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise malformed(where, f"not JSON: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise malformed(f"byte {error.start}", "not UTF-8, UTF-16 or UTF-32 text") from None
    except (ValueError, RecursionError) as error:
        raise GraphFormatError(f"the JSON cannot be read: {error}") from None


def _read_version(document: JsonObject) -> int:
    """Comes first, because another format or a newer version explains any other surprise."""
    if "format" not in document and "json_version" in document:
        raise malformed(_ROOT, "this is cuDNN frontend's JSON; only what to_json writes is read")
    read_field(document, _ROOT, "format", one_of([FORMAT]))
    version: int = read_field(document, _ROOT, "version", INTEGER)
    if version > VERSION:
        raise malformed(
            f"{_ROOT}.version",
            f"version {version} is newer than {VERSION}, which this release reads: "
            "upgrade sdpa_graph",
        )
    if version < 1:
        raise malformed(f"{_ROOT}.version", f"there is no version {version}")
    return version


def _known_to(version: int, fields: Mapping[str, Codec]) -> dict[str, Codec]:
    return {key: codec for key, codec in fields.items() if codec.first_version <= version}


def _read_tensor(version: int, value: object, path: str) -> Tensor:
    return Tensor(**read_record(value, path, _known_to(version, TENSOR_FIELDS)))


def _read_node(version: int, value: object, path: str) -> Node:
    kind = _NODE_KINDS[read_field(read_object(value, path), path, "kind", one_of(_NODE_KINDS))]
    fields = read_record(value, path, {"kind": STRING} | _known_to(version, NODE_FIELDS[kind]))
    del fields["kind"]
    return kind(**fields)


def _references(graph: Graph) -> Iterator[tuple[str, int]]:
    for index, tensor in enumerate(graph.tensors):
        if tensor.ragged_offset is not None:
            yield f"tensors[{index}].ragged_offset", tensor.ragged_offset
    for index, node in enumerate(graph.nodes):
        for side, ports in (("inputs", node.inputs), ("outputs", node.outputs)):
            yield from ((f"nodes[{index}].{side}.{port}", at) for port, at in ports.items())


def _check_references(graph: Graph) -> None:
    for path, position in _references(graph):
        if not 0 <= position < len(graph.tensors):
            raise malformed(
                f"{_ROOT}.{path}",
                f"there is no tensor {position}: the file has {len(graph.tensors)}, counted from 0",
            )
