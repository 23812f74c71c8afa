"""Attention with INT8 scores and block scales: the nodes of `Fp8Attention`'s block recipe.

Each operand is its tensor times its `_descale`, which is one number for a row of dO, or for a
block of `KEY_BLOCK` keys. Q's has an entry for each row, so that it is packed as Q is, but the
first of every `QUERY_BLOCK` stands for them all, unless the node `scales_each_query`.

The keys may have lost a `key_mean`. Each row's `score_offset` is then its query times that mean,
which only a `score_mod`, a sink and Stats can tell.
"""

from dataclasses import dataclass

from sdpa_graph.nodes.attention import ATTENTION_OPTIONS, PAGE_TABLES, Sdpa, SdpaBackward

QUERY_BLOCK, KEY_BLOCK = 64, 256
# Neither a row of V nor one of dO may be longer, before its descale. That bounds dS.
MAX_ROW_LENGTH = 448.0

ROW_PORTS = ("q_descale", "dO_descale", "score_offset", "row_dot", "row_sums")
BLOCK_PORTS = ("k_descale", "v_descale")

_OPERANDS = ("q", "k", "v", "q_descale", *BLOCK_PORTS, "score_offset")
_NOT_TAKEN = (*PAGE_TABLES.values(), "attn_scale")
_OPTIONS = tuple(port for port in ATTENTION_OPTIONS if port not in _NOT_TAKEN)


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaInt8(Sdpa):
    """`score_max` is what the row's scores had subtracted, and `score_sum_exp` the weights' sum."""

    KIND = "sdpa_int8"
    INPUTS = _OPERANDS
    OPTIONAL_INPUTS = _OPTIONS

    scales_each_query: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaInt8Backward(SdpaBackward):
    """dO and dStats come divided by the sum of their row's weights, relative to `score_max`.

    So the weights need no normalising, and are the very ones that forward rounded. `row_dot` is
    each row's product of dO, before its descale, with O. `row_sums` takes the sums of dS that
    a `score_mod` has it measure. Either, if it is given, needs no workspace.
    """

    KIND = "sdpa_int8_backward"
    INPUTS = (*_OPERANDS, "key_mean", "o", "dO", "dO_descale", "score_max")
    OPTIONAL_INPUTS = (*_OPTIONS, "dStats", "score_sum_exp", "row_dot")
    OPTIONAL_OUTPUTS = (*SdpaBackward.OPTIONAL_OUTPUTS, "row_sums")

    scales_each_query: bool = False
    # Its rows have other keys too, in other nodes. All but one of those omit the rows' own terms.
    is_partial: bool = False
    omits_row_terms: bool = False


INT8_NODES = SdpaInt8, SdpaInt8Backward
