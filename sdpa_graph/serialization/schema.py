"""The keys of the format, in the order that they are written.

Files outlive releases: a new key needs a new VERSION, and a default for the files that lack it.
"""

from sdpa_graph.nodes.attention import Sdpa, SdpaBackward, SdpaFp8, SdpaFp8Backward
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import ReductionMode, ReshapeMode, ScalarType
from sdpa_graph.nodes.operations import (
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
    array_of,
    member_of,
    object_of,
    optional,
)

FORMAT = "sdpa_graph"
VERSION = 1

_DATA_TYPE = member_of(DataType)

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
}

_COMMON = {
    "name": STRING,
    "inputs": object_of(INTEGER),
    "outputs": object_of(INTEGER),
    "compute_data_type": _DATA_TYPE,
}
_ATTENTION = _COMMON | {
    "attn_scale": FLOAT,
    "right_bound": optional(INTEGER),
    "use_padding_mask": FLAG,
}

NODE_FIELDS: dict[type[Node], dict[str, Codec]] = {
    Sdpa: _ATTENTION,
    SdpaBackward: _ATTENTION,
    SdpaFp8: _ATTENTION,
    SdpaFp8Backward: _ATTENTION,
    PointwiseNode: _COMMON | {"mode": member_of(PointwiseMode), "parameters": object_of(FLOAT)},
    IndexNode: _COMMON | {"axis": INTEGER},
    MatmulNode: _COMMON,
    ReductionNode: _COMMON | {"mode": member_of(ReductionMode)},
    ReshapeNode: _COMMON | {"mode": member_of(ReshapeMode)},
    TransposeNode: _COMMON | {"permutation": array_of(INTEGER)},
    SliceNode: _COMMON | {"slices": array_of(array_of(optional(INTEGER), length=3))},
}
