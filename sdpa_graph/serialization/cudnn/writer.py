"""Writes a graph as a dump of version 2.0, with a list of all that the format could not say."""

import json
import struct
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any

from sdpa_graph.nodes.attention import CALLBACK_ARGUMENTS, Sdpa, SdpaBackward
from sdpa_graph.nodes.block_scales import MxAttention
from sdpa_graph.nodes.dtypes import FLOAT, DataType
from sdpa_graph.nodes.enums import ScalarType
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import (
    IndexNode,
    Node,
    PointwiseNode,
    SliceNode,
)
from sdpa_graph.nodes.tensor import VECTOR_BYTES, Tensor
from sdpa_graph.passes.infer import infer, with_uids
from sdpa_graph.passes.validate.structure import structure_problems
from sdpa_graph.passes.validate.tensors import SCALAR_TYPES
from sdpa_graph.serialization.codecs import excerpt, write_record
from sdpa_graph.serialization.cudnn.keys import (
    BY_UID,
    CONTEXT_FIELDS,
    FIELD_NAMES,
    MODES,
    OMISSIONS,
    PARAMETER_NAMES,
    TAGS,
    TENSOR_FIELDS,
)
from sdpa_graph.serialization.cudnn.scalars import CONSTANT, RUNTIME_SCALAR
from sdpa_graph.serialization.limits import MAX_ENTRIES

_TAG_NAMES = {tag.kind: name for name, tag in TAGS.items()} | {IndexNode: "POINTWISE"}
_DEFAULTS = {"alignment": VECTOR_BYTES, "ragged_offset_multiplier": 1}
# cuDNN's own reader needs these keys, whether or not a node has a use for them.
_UNUSED = {
    **dict.fromkeys(("axis", "elu_alpha", "softplus_beta", *PARAMETER_NAMES)),
    "is_deterministic": False,
    **dict.fromkeys(("dim", "stride"), ()),
    "implementation": "UNIFIED",
    "padding_value": 0.0,
}
# A node's fields that are written in another form, or say nothing of what it computes.
_APART = (
    "name",
    "inputs",
    "outputs",
    "source",
    "mode",
    "parameters",
    "axis",
    "slices",
    "implementation",
    "transpose",
)


def write_cudnn_dump(graph: Graph) -> str:
    """One line. Any graph can be written, and one with omissions is refused when it is read."""
    is_inferable = not any(structure_problems(graph))
    dump = _Dump(infer(graph) if is_inferable else replace(graph, tensors=with_uids(graph.tensors)))
    return json.dumps(dump.document(), sort_keys=True, separators=(",", ":"))


class _Dump:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._omissions: list[str] = []

    def document(self) -> dict[str, Any]:
        graph = self._graph
        nodes = [record for node in graph.nodes if (record := self._node(node))]
        tensors = [self._tensor(position) for position in range(len(graph.tensors))]
        return {
            "context": write_record(graph, CONTEXT_FIELDS),
            "gid": 0,
            "json_version": BY_UID,
            "nodes": nodes,
            "tensors": tensors,
            OMISSIONS: self._omissions[:MAX_ENTRIES],
        }

    def _omit(self, what: str, node: Node) -> None:
        self._omissions.append(f"{what} of {node.KIND} node {excerpt(node.name)}")

    def _tensor(self, position: int) -> dict[str, Any]:
        tensor = self._graph.tensors[position]
        written = write_record(tensor, TENSOR_FIELDS)
        record = {k: v for k, v in written.items() if k not in _DEFAULTS or v != _DEFAULTS[k]}
        record |= {"uid": tensor.uid, "pass_by_value": None}
        if tensor.ragged_offset is not None:
            offsets = self._graph.tensors[tensor.ragged_offset]
            record |= {"ragged_offset_uid": offsets.uid, "ragged_offset_name": offsets.name}
        if (scalar := _scalar(tensor)) is None:
            self._omissions.append(f"the value of tensor {tensor.uid}")
        return record | (scalar or {})

    def _node(self, node: Node) -> dict[str, Any] | None:
        is_unknown_mode = isinstance(node, PointwiseNode) and node.mode not in MODES.values()
        if type(node) not in _TAG_NAMES or is_unknown_mode:
            self._omit("the operation", node)
            return None
        tag = TAGS[_TAG_NAMES[type(node)]]
        names = {FIELD_NAMES.get(key, key): key for key in tag.fields}
        for field in fields(node):
            value = getattr(node, field.name)
            is_implied = value == field.default or value is FLOAT
            if field.name not in (*names, *_APART) and not is_implied:
                self._omit(field.name, node)
        inputs = {"IN_0": "input"} if isinstance(node, IndexNode) else tag.inputs
        return {
            "tag": _TAG_NAMES[type(node)],
            "name": node.name,
            "inputs": self._ports(node, node.inputs, inputs),
            "outputs": self._ports(node, node.outputs, tag.outputs),
            **{key: tag.fields[key].write(getattr(node, name)) for name, key in names.items()},
            **{key: value for key, value in _UNUSED.items() if key in tag.extras},
            **{key: tag.extras[key].write(value) for key, value in self._extras(node).items()},
        }

    def _ports(
        self, node: Node, ports: Mapping[str, int], names: Mapping[str, str]
    ) -> dict[str, int | None]:
        theirs = {ours: name for name, ours in reversed(list(names.items()))}
        for port in sorted(ports.keys() - theirs.keys() - set(CALLBACK_ARGUMENTS)):
            self._omit(excerpt(port), node)
        tensors = self._graph.tensors
        return {theirs[port]: tensors[at].uid for port, at in ports.items() if port in theirs}

    def _extras(self, node: Node) -> dict[str, Any]:
        match node:
            case SdpaBackward() if node.IS_FP8:
                return {"is_mxfp8": isinstance(node, MxAttention)}
            case Sdpa():
                return {
                    "is_mxfp8": isinstance(node, MxAttention),
                    "generate_stats": "Stats" in node.outputs,
                    "mma_core_mode": DataType.FP8_E4M3 if node.IS_FP8 else DataType.HALF,
                }
            case IndexNode(axis=axis):
                rank = len(self._operand(node).dim)
                axis += rank if -rank <= axis < 0 else 0
                return {"mode": "GEN_INDEX", "axis": axis}
            case PointwiseNode(mode=mode, parameters=parameters):
                if not parameters.keys() <= set(PARAMETER_NAMES.values()):
                    self._omit("a parameter", node)
                numbers = {key: parameters.get(name) for key, name in PARAMETER_NAMES.items()}
                return {"mode": mode} | numbers
            case SliceNode():
                return self._slices(node)
        return {}

    def _operand(self, node: Node) -> Tensor:
        return self._graph.tensors[node.inputs["input"]] if "input" in node.inputs else Tensor()

    def _slices(self, node: SliceNode) -> dict[str, Any]:
        """cuDNN's have both ends, and run forwards."""
        dim = self._operand(node).dim
        runs_forwards = all(step is None or step > 0 for *_, step in node.slices)
        if not runs_forwards or len(node.slices) > len(dim):
            self._omit("the slices", node)
            return {"slices": (), "slice_strides": ()}
        ranges = node.ranges(dim)
        return {
            "slices": [(span.start, span.stop) for span in ranges],
            "slice_strides": [span.step for span in ranges],
        }


def _scalar(tensor: Tensor) -> dict[str, Any] | None:
    """The keys that embed a tensor's number, or None if that is no number of its type."""
    dtype, number = tensor.data_type, tensor.value
    if number is None:
        return {}
    with suppress(OverflowError, ValueError, struct.error):
        if dtype in SCALAR_TYPES and (dtype is FLOAT or number == int(number)):
            if tensor.scalar_type is ScalarType.RUNTIME_PARAM:
                return {"pass_by_value": RUNTIME_SCALAR.write((dtype, number))}
            constant = CONSTANT.write((dtype, number))
            return {"has_compile_time_constant": True, "compile_time_constant_value": constant}
    return None
