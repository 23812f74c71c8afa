"""The types, head sizes and layouts that cuDNN refuses in an attention node."""

from sdpa_graph.nodes.dtypes import BOOLEAN, SIXTEEN_BIT, DataType
from sdpa_graph.nodes.errors import Code
from sdpa_graph.passes.validate.cudnn_rules.rule import ALL, B8, F8, PADDING_FIX, B, F, Rule

_SIZES = "the head sizes of q and v are {n.d}"

_TENSORS = (
    Rule(
        Code.DATA_TYPE,
        ALL,
        lambda n: n.graph.intermediate_data_type is DataType.NOT_SET,
        "the graph has no intermediate_data_type, which cuDNN needs",
        "pass intermediate_data_type=data_type.FLOAT to pygraph",
        unsupported=False,
    ),
    Rule(
        Code.STRIDE,
        ALL,
        lambda n: n.strided(),
        "{found}, but cuDNN needs a last stride of 1",
        "store each head's features side by side",
    ),
    Rule(
        Code.HEAD_GROUPS,
        ALL,
        lambda n: n.h_q % n.h_k or n.h_q % n.h_v,
        "{n.h_q} query heads cannot share {n.h_k} key heads and {n.h_v} value heads evenly",
        "use numbers of key and value heads that divide {n.h_q}",
    ),
    Rule(
        Code.BOOLEAN_BIAS,
        ALL,
        lambda n: n.typed(["bias"], lambda dtype: dtype is BOOLEAN),
        "{found}, but cuDNN only adds a bias",
        "use a float bias of 0 and -inf",
    ),
    Rule(
        Code.DATA_TYPE,
        F8 + B8,
        lambda n: n.typed(["O", "dQ", "dK", "dV"], lambda dtype: dtype in SIXTEEN_BIT),
        "{found}, but cuDNN's FP8 attention has 16-bit results only from sm_100 on",
        "use an FP8 type",
        generations=[9],
    ),
)

_HEAD_SIZES = (
    Rule(
        Code.HEAD_SIZE,
        F + B,
        lambda n: any(size % 8 for size in n.d),
        _SIZES + ", but cuDNN needs multiples of 8",
        "pad the features with zeros",
    ),
    Rule(
        Code.HEAD_SIZE,
        F8 + B8,
        lambda n: any(size % 16 for size in n.d),
        _SIZES + ", but cuDNN needs multiples of 16 in FP8",
        "pad the features with zeros",
    ),
    Rule(
        Code.HEAD_SIZE,
        B + F8,
        lambda n: max(n.d) > 256,
        _SIZES + ", but cuDNN's limit here is 256",
        "use narrower heads",
        generations=[9],
    ),
    Rule(
        Code.HEAD_SIZE,
        B,
        lambda n: max(n.d) > 128 and n.d not in ((192, 128), (256, 256)),
        _SIZES + ", but above 128 cuDNN has only (192, 128) and (256, 256) here",
        "use one of those, or narrower heads",
        generations=[10],
    ),
    Rule(
        Code.HEAD_SIZE,
        B,
        lambda n: max(n.d) > 128,
        _SIZES + ", but cuDNN's limit here is 128",
        "use narrower heads",
        generations=[*range(9), *range(11, 100)],
    ),
    Rule(
        Code.HEAD_SIZE,
        F8 + B8,
        lambda n: max(n.d) > 128 and n.d != (192, 128),
        _SIZES + ", but above 128 cuDNN has only (192, 128) here",
        "use that, or narrower heads",
        generations=range(10, 100),
    ),
    Rule(
        Code.HEAD_SIZE,
        B8,
        lambda n: n.d != (128, 128),
        _SIZES + ", but cuDNN has only (128, 128) here",
        "use heads of 128, padded with zeros if need be",
        generations=[9],
    ),
)

_RAGGED = (
    Rule(
        Code.RAGGED_LENGTHS,
        F + F8,
        lambda n: not n.given("use_padding_mask", "score_mod") and n.ragged(),
        "cuDNN takes ragged tensors ({found}) only with a padding mask or score_mod",
        PADDING_FIX,
    ),
    Rule(
        Code.RAGGED_LENGTHS,
        B,
        lambda n: n.given("left_bound", "right_bound") and not n.is_padded and n.ragged(),
        "cuDNN takes a bound on ragged tensors ({found}) only with a padding mask",
        PADDING_FIX,
    ),
    Rule(
        Code.MAX_TOTAL_UNUSED,
        B,
        lambda n: not n.ragged() and n.given("max_total_seq_len_q", "max_total_seq_len_kv"),
        "cuDNN takes {found} only if q, k, v or o is ragged",
        "leave that out",
    ),
    Rule(
        Code.RAGGED,
        B,
        lambda n: n.given("dBias") and n.ragged(),
        "cuDNN has no dBias with ragged tensors ({found}) here",
        "leave out dBias, or use dense tensors",
        generations=[10],
    ),
    Rule(
        Code.RAGGED,
        B,
        lambda n: n.given("use_deterministic_algorithm") and n.ragged(),
        "cuDNN is not deterministic with ragged tensors ({found}) here",
        "leave out use_deterministic_algorithm, or use dense tensors",
        generations=[8, 12],
    ),
    Rule(
        Code.RAGGED,
        B,
        lambda n: n.ragged(["stats"]) and n.ragged(),
        "cuDNN takes no ragged stats beside other ragged tensors ({found}) here",
        "keep stats dense",
        generations=[8, 12],
    ),
    Rule(
        Code.RAGGED,
        F8,
        lambda n: n.ragged(),
        "cuDNN's FP8 forward takes no ragged tensors ({found}) here",
        "use dense tensors",
        generations=[12],
    ),
    Rule(
        Code.RAGGED,
        B8,
        lambda n: n.any_ragged(),
        "cuDNN's FP8 backward takes no ragged tensors ({found}) here",
        "use dense tensors",
        generations=[9],
    ),
)

_PAGES = (
    Rule(
        Code.PAGES,
        F,
        lambda n: n.is_paged and not n.has_lengths,
        "cuDNN takes a paged cache only with both lengths",
        PADDING_FIX,
    ),
    Rule(
        Code.MAX_KEYS_UNUSED,
        F,
        lambda n: n.max_keys is not None and not n.is_paged,
        "paged_attention_max_seq_len_kv is {n.max_keys}, but nothing is paged",
        "pass a page table, or leave it out",
    ),
    Rule(
        Code.PAGES,
        F,
        lambda n: n.max_keys is not None and n.other_widths(n.max_keys),
        "{found}, but paged_attention_max_seq_len_kv is {n.max_keys}",
        "give the last axis {n.max_keys} entries",
    ),
)

TENSOR_RULES = (*_TENSORS, *_HEAD_SIZES, *_RAGGED, *_PAGES)
