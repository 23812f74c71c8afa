"""The keys of the format, in the order that they are written.

Files outlive releases: a new key needs a new VERSION. In older files it takes its field's default.
"""

from sdpa_graph.nodes.attention import Sdpa, SdpaBackward, SdpaFp8, SdpaFp8Backward
from sdpa_graph.nodes.block_scales import DequantizeNode, QuantizeNode, SdpaMxfp8, SdpaMxfp8Backward
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import (
    REORDERINGS,
    AttentionImplementation,
    DiagonalAlignment,
    ReductionMode,
    ReshapeMode,
    ScalarType,
)
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.int8_attention import SdpaInt8, SdpaInt8Backward
from sdpa_graph.nodes.operations import (
    BlockAmaxNode,
    GatherNode,
    IndexNode,
    MatmulNode,
    Node,
    PointwiseMode,
    PointwiseNode,
    ReductionNode,
    ReshapeNode,
    SliceNode,
    TransposeNode,
)
from sdpa_graph.serialization.codecs import (
    FLAG,
    FLOAT,
    INTEGER,
    NUMBER,
    STRING,
    Codec,
    Fields,
    array_of,
    member_of,
    named,
    object_of,
    one_of,
    optional,
    since,
    with_default,
)
from sdpa_graph.serialization.limits import MAX_NODES, MAX_PORTS, MAX_STEPS, MAX_TENSORS
from sdpa_graph.serialization.steps import STEP

FORMAT = "sdpa_graph"
VERSION = 4
# The version that brought each kind of node, unless it is the first.
_FIRST_VERSIONS: dict[type[Node], int] = {
    ExpandedNode: 3,
    **dict.fromkeys((QuantizeNode, DequantizeNode, SdpaMxfp8, SdpaMxfp8Backward), 4),
    **dict.fromkeys((BlockAmaxNode, SdpaInt8, SdpaInt8Backward), 4),
}

_DATA_TYPE = member_of(DataType)
REORDERING = named({reordering.name: reordering for reordering in REORDERINGS})

ENVELOPE = {"format": one_of([FORMAT]), "version": INTEGER}

GRAPH_FIELDS = {
    "name": STRING,
    "io_data_type": _DATA_TYPE,
    "intermediate_data_type": _DATA_TYPE,
    "compute_data_type": _DATA_TYPE,
}

TENSOR_FIELDS = {
    "name": STRING,
    "dim": array_of(INTEGER),
    "stride": array_of(INTEGER),
    "data_type": _DATA_TYPE,
    "uid": optional(INTEGER),
    "is_virtual": FLAG,
    "is_pass_by_value": FLAG,
    "alignment": INTEGER,
    "value": optional(NUMBER),
    "scalar_type": member_of(ScalarType),
    "ragged_offset": since(2, optional(INTEGER)),
    "ragged_offset_multiplier": since(2, INTEGER),
    "reordering_type": since(4, REORDERING),
}

_COMMON = {
    "name": STRING,
    "inputs": object_of(INTEGER, MAX_PORTS),
    "outputs": object_of(INTEGER, MAX_PORTS),
    "compute_data_type": _DATA_TYPE,
}
_COUNT, _SWITCH = since(2, optional(INTEGER)), since(2, with_default(FLAG, False))
_ATTENTION = _COMMON | {
    "attn_scale": with_default(FLOAT, Sdpa.attn_scale),
    "right_bound": optional(INTEGER),
    "use_padding_mask": with_default(FLAG, False),
    "left_bound": _COUNT,
    "diagonal_alignment": since(
        2, with_default(member_of(DiagonalAlignment), Sdpa.diagonal_alignment)
    ),
    "use_alibi_mask": _SWITCH,
    "dropout_probability": since(2, optional(FLOAT)),
    "paged_attention_max_seq_len_kv": _COUNT,
    "max_total_seq_len_q": _COUNT,
    "max_total_seq_len_kv": _COUNT,
}
_FORWARD = _ATTENTION | {
    "stats_use_log2": _SWITCH,
    "unfuse_fma": _SWITCH,
    "kv_splits": _COUNT,
    "kv_split_size": _COUNT,
    "implementation": since(
        3, with_default(member_of(AttentionImplementation), Sdpa.implementation)
    ),
}
_BACKWARD = _ATTENTION | {"use_deterministic_algorithm": _SWITCH}
_EXPANDED = _COMMON | {
    **dict.fromkeys(("inputs", "outputs", "results"), object_of(INTEGER, MAX_TENSORS)),
    "lengths": object_of(array_of(array_of(INTEGER, length=2)), MAX_TENSORS),
    "steps": array_of(STEP, limit=MAX_STEPS),
}
_INT8 = {"scales_each_query": FLAG}

NODE_FIELDS: dict[type[Node], dict[str, Codec]] = {
    Sdpa: _FORWARD,
    SdpaBackward: _BACKWARD,
    SdpaFp8: _FORWARD,
    SdpaFp8Backward: _BACKWARD,
    PointwiseNode: _COMMON | {"mode": member_of(PointwiseMode), "parameters": object_of(FLOAT)},
    IndexNode: _COMMON | {"axis": INTEGER},
    MatmulNode: _COMMON,
    GatherNode: _COMMON,
    ReductionNode: _COMMON | {"mode": member_of(ReductionMode)},
    BlockAmaxNode: _COMMON | {"block_size": INTEGER, "axis": INTEGER},
    ReshapeNode: _COMMON | {"mode": member_of(ReshapeMode)},
    TransposeNode: _COMMON | {"permutation": array_of(INTEGER)},
    SliceNode: _COMMON | {"slices": array_of(array_of(optional(INTEGER), length=3))},
    ExpandedNode: _EXPANDED,
    QuantizeNode: _COMMON | {"block_size": INTEGER, "axis": optional(INTEGER), "transpose": FLAG},
    DequantizeNode: _COMMON | {"block_size": array_of(INTEGER), "is_negative_scale": FLAG},
    SdpaMxfp8: _FORWARD,
    SdpaMxfp8Backward: _BACKWARD,
    SdpaInt8: _FORWARD | _INT8,
    SdpaInt8Backward: _BACKWARD | _INT8 | {"is_partial": FLAG, "omits_row_terms": FLAG},
}


def contents(tensor: Codec, node: Codec) -> dict[str, Codec]:
    return {
        "tensors": array_of(tensor, limit=MAX_TENSORS),
        "nodes": array_of(node, limit=MAX_NODES),
    }


def kinds_of(version: int) -> dict[str, type[Node]]:
    return {kind.KIND: kind for kind in NODE_FIELDS if _FIRST_VERSIONS.get(kind, 1) <= version}


def known_to(version: int, fields: Fields) -> dict[str, Codec]:
    return {key: codec for key, codec in fields.items() if codec.first_version <= version}
