"""Reads a dump of either version."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, repeat
from typing import Any

from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import IndexNode, Node, PointwiseNode, ReshapeNode, SliceNode
from sdpa_graph.serialization.codecs import (
    INTEGER,
    ROOT,
    STRING,
    UNREAD,
    Codec,
    Fields,
    JsonObject,
    array_of,
    excerpt,
    if_present,
    malformed,
    one_of,
    optional,
    read_field,
    read_object,
    read_record,
)
from sdpa_graph.serialization.cudnn.keys import (
    BUILD_OPTIONS,
    BY_NAME,
    BY_UID,
    CONTEXT_FIELDS,
    FIELD_NAMES,
    GEN_INDEX,
    OMISSIONS,
    PARAMETER_NAMES,
    TAGS,
)
from sdpa_graph.serialization.cudnn.losses import restore
from sdpa_graph.serialization.cudnn.tensors import TensorTable
from sdpa_graph.serialization.limits import MAX_NODES

_TAG = one_of(TAGS)


def read_cudnn_dump(document: JsonObject) -> tuple[Graph, list[str]]:
    """The graph, and a sentence on each thing that the dump has lost."""
    version = read_field(document, ROOT, "json_version", STRING)
    if version not in (BY_NAME, BY_UID):
        message = f"cuDNN's version {excerpt(version)!r} is neither {BY_NAME} nor {BY_UID}"
        raise malformed(f"{ROOT}.json_version", f"{message}: if it is newer, upgrade sdpa_graph")
    if OMISSIONS in document:
        if omitted := read_field(document, ROOT, OMISSIONS, array_of(STRING)):
            message = f"cuDNN's format cannot hold {'; '.join(map(repr, omitted))}"
            raise malformed(f"{ROOT}.{OMISSIONS}", f"{message}: save this graph with to_json")

    table = read_field(document, ROOT, "tensors", Codec(partial(TensorTable, version)))
    nodes = _NodeReader(table)
    record = read_record(document, ROOT, _top_level(Codec(nodes.read)))
    context = {key: record["context"].get(key, "") for key in CONTEXT_FIELDS}
    losses = nodes.losses + table.link_offsets()
    graph = Graph(**context, tensors=tuple(table.tensors), nodes=record["nodes"])
    if OMISSIONS in document:
        return graph, losses
    graph, more_losses = restore(graph, version)
    return graph, losses + more_losses


def _top_level(node: Codec) -> Fields:
    """The keys that are UNREAD here have been read already."""
    return {
        "context": Codec(partial(read_record, fields=CONTEXT_FIELDS | BUILD_OPTIONS)),
        "json_version": UNREAD,
        "cudnn_backend_version": if_present(STRING),
        "cudnn_frontend_version": if_present(INTEGER),
        "gid": if_present(INTEGER),
        "tensors": UNREAD,
        "nodes": optional(array_of(node, limit=MAX_NODES), ()),
        OMISSIONS: if_present(UNREAD),
    }


class _NodeReader:
    def __init__(self, table: TensorTable) -> None:
        self._table = table
        self.losses: list[str] = []

    def read(self, value: object, path: str) -> Node:
        tag = TAGS[read_field(read_object(value, path), path, "tag", _TAG)]
        common = {
            "tag": _TAG,
            "name": if_present(STRING),
            "inputs": Codec(partial(self._read_ports, tag.inputs)),
            "outputs": Codec(partial(self._read_ports, tag.outputs)),
        }
        record = read_record(value, path, {**common, **tag.fields, **tag.extras})
        own = ("name", "inputs", "outputs", *tag.fields)
        fields = {FIELD_NAMES.get(key, key): record[key] for key in own if key in record}
        fields = {"name": "", "source": path} | fields
        if "rescale_threshold" in record:
            self.losses.append(f"{path}.rescale_threshold: it tunes cuDNN's kernel, and is dropped")
        if tag.kind is PointwiseNode:
            return _pointwise(record, fields)
        if tag.kind is SliceNode:
            steps = chain(record.get("slice_strides", ()), repeat(1))
            fields["slices"] = tuple((*ends, next(steps)) for ends in record["slices"])
        if tag.kind is ReshapeNode and "output" in record["outputs"]:
            self._default_layout(record["outputs"]["output"], record)
        return tag.kind(**fields)

    def _read_ports(self, names: Mapping[str, str], value: object, path: str) -> dict[str, int]:
        references = dict.fromkeys(names, if_present(Codec(self._table.position)))
        positions = read_record(value, path, references)
        ports = {names[port]: position for port, position in positions.items()}
        if len(ports) < len(positions):
            raise malformed(path, "it has one port under two names")
        return ports

    def _default_layout(self, position: int, record: dict[str, Any]) -> None:
        result = self._table.tensors[position]
        self._table.tensors[position] = replace(
            result, dim=result.dim or record["dim"], stride=result.stride or record["stride"]
        )


def _pointwise(record: dict[str, Any], fields: dict[str, Any]) -> Node:
    if record["mode"] == GEN_INDEX:
        ports = record["inputs"].items()
        fields["inputs"] = {"input" if port == "in_0" else port: at for port, at in ports}
        axis = INTEGER.read(record["axis"], f"{fields['source']}.axis")
        return IndexNode(**fields, axis=axis)
    given = {name: record.get(key) for key, name in PARAMETER_NAMES.items()}
    parameters = {name: number for name, number in given.items() if number is not None}
    return PointwiseNode(**fields, mode=record["mode"], parameters=parameters)
