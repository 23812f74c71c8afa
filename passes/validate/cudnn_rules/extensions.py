"""What only sdpa_graph can say or run, and cuDNN has no argument, type or node for."""

from collections.abc import Callable, Iterator

from sdpa_graph.nodes.attention import PAGE_TABLES
from sdpa_graph.nodes.dtypes import FP8, SIXTEEN_BIT
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.int8_attention import SdpaInt8, SdpaInt8Backward
from sdpa_graph.nodes.operations import (
    OWN_MODES,
    BlockAmaxNode,
    GatherNode,
    PointwiseMode,
    PointwiseNode,
)
from sdpa_graph.passes.validate.cudnn_rules.facts import Facts
from sdpa_graph.passes.validate.cudnn_rules.rule import ALL, B8, F8, B, F, Rule
from sdpa_graph.passes.validate.node_view import NodeView

_OPERANDS = ("q", "k", "v", "dO")

_OPTIONS = (
    (ALL, ("mask_mod", "attn_mask", "alibi_slopes", "stats_residual")),
    (F + F8, ("kv_splits", "kv_split_size")),
    (F + B, ("descale_k", "descale_v")),
    (B + F8 + B8, ("block_mask",)),
    (B + B8, ("dStats", "captured_gradients", "cu_seq_len_q", "cu_seq_len_kv")),
    (B + B8, (*PAGE_TABLES.values(), "paged_attention_max_seq_len_kv")),
    (B8, ("bias", "dBias", "use_alibi_mask", "rng_dump", "score_mod", "score_mod_bprop")),
)


def _lacks(option: str) -> Callable[[Facts], str]:
    return lambda n: n.given(option)


EXTENSIONS = (
    *(
        Rule(
            Code.NOT_IN_CUDNN,
            nodes,
            _lacks(option),
            "{found} is not in cuDNN's {n.node.KIND}",
            "leave it out",
        )
        for nodes, options in _OPTIONS
        for option in options
    ),
    Rule(
        Code.NOT_IN_CUDNN,
        F + B,
        lambda n: n.typed(
            _OPERANDS, lambda dtype: dtype not in SIXTEEN_BIT or dtype is not n.ports["q"].data_type
        ),
        "{found}, which is not in cuDNN's {n.node.KIND}",
        "make the operands all HALF or all BFLOAT16",
    ),
    Rule(
        Code.NOT_IN_CUDNN,
        F8 + B8,
        lambda n: n.typed(_OPERANDS, lambda dtype: dtype not in FP8),
        "{found}, which is not in cuDNN's {n.node.KIND}",
        "make the operands FP8_E4M3 or FP8_E5M2",
    ),
    Rule(
        Code.NOT_IN_CUDNN,
        ALL,
        lambda n: n.scales_per_head(),
        "{found}, but a scale or an amax for each head is not in cuDNN",
        "use one for the whole tensor, with dim (1, 1, 1, 1)",
    ),
)


def foreign_operations(view: NodeView) -> Iterator[Problem]:
    match view.node:
        case ExpandedNode():
            operation, fix = "an expanded graph", "check its original"
        case SdpaInt8() | SdpaInt8Backward():
            operation, fix = view.node.KIND, "use sdpa_fp8 and sdpa_fp8_backward"
        case BlockAmaxNode():
            operation, fix = "block_amax", "use reduction with AMAX, on whole blocks"
        case GatherNode():
            operation, fix = "gather", "pass the gathered values as a tensor"
        case PointwiseNode(mode=PointwiseMode.FLOOR_DIV):
            operation, fix = "floor_div", "use div and floor"
        case PointwiseNode(mode=mode) if mode in OWN_MODES:
            operation, fix = mode.method, "pass its result as a tensor"
        case _:
            return
    yield view.unsupported(Code.NOT_IN_CUDNN, f"{operation} is not in cuDNN", fix)
