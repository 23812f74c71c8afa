"""The keys and the ports of cuDNN frontend's dumps, and what each is called here."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from sdpa_graph.nodes.attention import Sdpa, SdpaBackward, SdpaFp8, SdpaFp8Backward
from sdpa_graph.nodes.block_scales import DequantizeNode, QuantizeNode, SdpaMxfp8, SdpaMxfp8Backward
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import DiagonalAlignment, ReductionMode, ReshapeMode
from sdpa_graph.nodes.operations import (
    OWN_MODES,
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
    STRING,
    Codec,
    Fields,
    array_of,
    if_present,
    member_of,
    named,
    one_of,
    optional,
    unexpected,
)
from sdpa_graph.serialization.cudnn.scalars import CONSTANT, FLOAT_BITS, RUNTIME_SCALAR
from sdpa_graph.serialization.keys import REORDERING

BY_NAME, BY_UID = "1.0", "2.0"
# Only dumps written here have this key. It lists what cuDNN's format could not say.
OMISSIONS = "sdpa_graph_omissions"

DATA_TYPE = optional(member_of(DataType), DataType.NOT_SET)
_COUNT, _INTEGERS = optional(INTEGER), array_of(INTEGER)


def _only(codec: Codec, supported: object, spelling: str) -> Codec:
    """A key whose other values have no meaning here."""

    def read(value: object, path: str) -> object:
        if value is not None and codec.read(value, path) != supported:
            raise unexpected(path, f"{spelling}, as nothing else is supported", value)
        return supported

    return if_present(Codec(read, codec.write))


CONTEXT_FIELDS = {
    "name": if_present(STRING),
    "io_data_type": DATA_TYPE,
    "intermediate_data_type": DATA_TYPE,
    "compute_data_type": DATA_TYPE,
}
# These say how to build a graph, as a target does, and not what it computes.
BUILD_OPTIONS = {
    "sm_count": if_present(INTEGER),
    "is_dynamic_shape_enabled": if_present(FLAG),
    "is_override_shape_enabled": if_present(FLAG),
}

TENSOR_FIELDS = {
    "name": if_present(STRING),
    "data_type": DATA_TYPE,
    "dim": _INTEGERS,
    "stride": _INTEGERS,
    "is_virtual": FLAG,
    "is_pass_by_value": FLAG,
    "alignment": if_present(INTEGER),
    "ragged_offset_multiplier": if_present(INTEGER),
    "reordering_type": if_present(REORDERING),
}
TENSOR_EXTRAS = {
    "uid": INTEGER,
    "uid_assigned": if_present(FLAG),
    "pass_by_value": optional(RUNTIME_SCALAR),
    "has_compile_time_constant": if_present(FLAG),
    "compile_time_constant_value": if_present(CONSTANT),
    "ragged_offset_uid": if_present(INTEGER),
    "ragged_offset_name": if_present(STRING),
}


@dataclass(frozen=True)
class Tag:
    """One of cuDNN's kinds of node. `inputs` and `outputs` give our port for each of its own.

    Each of `fields` is one of the node's, under the name in `FIELD_NAMES` if it has one there.
    """

    kind: type[Node]
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    fields: Fields
    extras: Fields = field(default_factory=dict)


FIELD_NAMES = {
    "attn_scale_value": "attn_scale",
    "padding_mask": "use_padding_mask",
    "alibi_mask": "use_alibi_mask",
    "max_seq_len_kv": "paged_attention_max_seq_len_kv",
    "is_deterministic_algorithm": "use_deterministic_algorithm",
    "reshape_mode": "mode",
}
PARAMETER_NAMES = {
    "relu_lower_clip": "lower_clip",
    "relu_upper_clip": "upper_clip",
    "relu_lower_clip_slope": "negative_slope",
    "swish_beta": "swish_beta",
}
GEN_INDEX = "GEN_INDEX"


def _ports(capitalised: str, **others: str) -> dict[str, str]:
    """Most ports differ from ours only in letter case, which dQ and its like, and _T, keep."""

    def ours(port: str) -> str:
        return "_".join(w if re.fullmatch("d.|T", w) else w.lower() for w in port.split("_"))

    return {port: ours(port) for port in capitalised.split()} | others


def _mode_name(mode: PointwiseMode) -> str:
    is_activation = f"{mode.name}_BACKWARD" in PointwiseMode.__members__
    return f"{mode.name}_FWD" if is_activation else mode.name.replace("_BACKWARD", "_BWD")


MODES = {_mode_name(mode): mode for mode in PointwiseMode if mode not in OWN_MODES}

_SHARED_INPUTS = _ports(
    "Q K V Attn_scale Bias SEQ_LEN_Q SEQ_LEN_KV Seed Offset Dropout_mask Dropout_scale SINK_TOKEN"
)
_CACHE_SCALES = _ports("Descale_K Descale_V")
_FP8_SCALES = _CACHE_SCALES | _ports("Descale_Q Descale_S Scale_S")
_FORWARD_INPUTS = _SHARED_INPUTS | _ports(
    "Block_mask CU_SEQ_LEN_Q CU_SEQ_LEN_KV",
    Page_table_K="paged_attention_k_table",
    Page_table_V="paged_attention_v_table",
)
_FORWARD_OUTPUTS = _ports(
    "RNG_DUMP", O="O", Stats="Stats", Max="score_max", Sum_exp="score_sum_exp"
)
_BACKWARD_INPUTS = _SHARED_INPUTS | _ports("O dO Stats Dropout_scale_inv")
_GRADIENTS = _ports("dQ dK dV", DSINK_TOKEN="dSink_token")

_COMPUTE_TYPE = {"compute_data_type": if_present(DATA_TYPE)}
_ATTENTION = {
    "attn_scale_value": optional(FLOAT_BITS, 1.0),
    "dropout_probability": optional(FLOAT_BITS),
    "padding_mask": FLAG,
    "left_bound": _COUNT,
    "right_bound": _COUNT,
    "diagonal_alignment": member_of(DiagonalAlignment),
    "max_total_seq_len_q": if_present(_COUNT),
    "max_total_seq_len_kv": if_present(_COUNT),
}
_FORWARD = (_ATTENTION | _COMPUTE_TYPE) | {
    "alibi_mask": FLAG,
    "max_seq_len_kv": _COUNT,
    "unfuse_fma": if_present(FLAG),
    "stats_use_log2": if_present(FLAG),
}
_BACKWARD = _ATTENTION | {"is_deterministic_algorithm": FLAG}
_SCALING = {"is_mxfp8": _only(FLAG, False, "false"), "rescale_threshold": if_present(FLOAT)}
_MX_SCALING = _SCALING | {"is_mxfp8": _only(FLAG, True, "true")}
_FORWARD_EXTRAS = _SCALING | {
    "generate_stats": optional(FLAG),
    "mma_core_mode": if_present(DATA_TYPE),
    "implementation": if_present(one_of(["AUTO", "COMPOSITE", "UNIFIED"])),
}
_POINTWISE_EXTRAS = {
    "mode": named({**MODES, GEN_INDEX: GEN_INDEX}),
    "axis": _COUNT,
    **dict.fromkeys(PARAMETER_NAMES, if_present(optional(FLOAT_BITS))),
    **dict.fromkeys(("elu_alpha", "softplus_beta"), _only(FLOAT_BITS, 1.0, "null or 1")),
}
_X, _Y = {"X": "input"}, {"Y": "output"}

TAGS = {
    "SDPA": Tag(Sdpa, _FORWARD_INPUTS | _CACHE_SCALES, _FORWARD_OUTPUTS, _FORWARD, _FORWARD_EXTRAS),
    "SDPA_FP8_FWD": Tag(
        SdpaFp8,
        _FORWARD_INPUTS | _FP8_SCALES | _ports("Scale_O"),
        _FORWARD_OUTPUTS | _ports("Amax_S Amax_O"),
        _FORWARD,
        _FORWARD_EXTRAS,
    ),
    "SDPA_BWD": Tag(
        SdpaBackward,
        _BACKWARD_INPUTS,
        _GRADIENTS | _ports("RNG_DUMP", dBias="dBias"),
        _BACKWARD | {"alibi_mask": FLAG},
    ),
    "SDPA_FP8_BWD": Tag(
        SdpaFp8Backward,
        (_BACKWARD_INPUTS | _FP8_SCALES)
        | _ports("Descale_O Descale_dO Descale_dP Scale_dQ Scale_dK Scale_dV Scale_dP"),
        _GRADIENTS | _ports("Amax_dQ Amax_dK Amax_dV Amax_dP", Amax_d="amax_dP"),
        _BACKWARD | _COMPUTE_TYPE,
        _SCALING,
    ),
    "SDPA_MXFP8_FWD": Tag(
        SdpaMxfp8,
        _FORWARD_INPUTS | _CACHE_SCALES | _ports("Descale_Q"),
        _FORWARD_OUTPUTS | _ports("Amax_O"),
        _FORWARD,
        _FORWARD_EXTRAS | _MX_SCALING,
    ),
    "SDPA_MXFP8_BWD": Tag(
        SdpaMxfp8Backward,
        (_BACKWARD_INPUTS | _CACHE_SCALES)
        | _ports("Descale_Q Descale_dO dO_f16", O="o_f16")
        | _ports("Q_T K_T dO_T Descale_Q_T Descale_K_T Descale_dO_T"),
        _GRADIENTS | _ports("Amax_dQ Amax_dK Amax_dV"),
        _BACKWARD | _COMPUTE_TYPE,
        _MX_SCALING,
    ),
    "BLOCK_SCALE_QUANTIZE": Tag(
        QuantizeNode,
        _X,
        {"Y": "Y", "scale": "scale"},
        _COMPUTE_TYPE | {"block_size": INTEGER, "axis": _COUNT},
    ),
    "BLOCK_SCALE_DEQUANTIZE": Tag(
        DequantizeNode,
        _X | {"scale": "descale"},
        _Y,
        _COMPUTE_TYPE | {"block_size": _INTEGERS, "is_negative_scale": FLAG},
    ),
    "POINTWISE": Tag(
        PointwiseNode,
        _ports("IN_0 IN_1 IN_2"),
        {"OUT_0": "output"},
        _COMPUTE_TYPE,
        _POINTWISE_EXTRAS,
    ),
    # The padding fills only what M_override and its like leave out, and those are refused.
    "MATMUL": Tag(
        MatmulNode, {"A": "A", "B": "B"}, {"C": "output"}, _COMPUTE_TYPE, {"padding_value": FLOAT}
    ),
    "REDUCTION": Tag(
        ReductionNode,
        _X,
        _Y,
        _COMPUTE_TYPE | {"mode": optional(member_of(ReductionMode), ReductionMode.NOT_SET)},
        {"is_deterministic": if_present(FLAG)},  # every reduction here is
    ),
    "RESHAPE": Tag(
        ReshapeNode,
        _X,
        _Y,
        _COMPUTE_TYPE | {"reshape_mode": member_of(ReshapeMode)},
        {"dim": _INTEGERS, "stride": _INTEGERS},
    ),
    "TRANSPOSE": Tag(TransposeNode, _X, _Y, _COMPUTE_TYPE | {"permutation": _INTEGERS}),
    "SLICE": Tag(
        SliceNode,
        _X,
        _Y,
        _COMPUTE_TYPE,
        {"slices": array_of(array_of(INTEGER, length=2)), "slice_strides": if_present(_INTEGERS)},
    ),
}
