"""The masks and other options that cuDNN refuses in an attention node.

Its rules on missing lengths, a dropout probability of 1 and a missing sink are the native ones.
"""

from sdpa_graph.nodes.attention import LENGTH_PORTS
from sdpa_graph.nodes.errors import Code
from sdpa_graph.passes.validate.cudnn_rules.rule import ALL, B8, F8, PADDING_FIX, B, F, Rule

_TOP_LEFT = "align the mask top left"

_MASKS = (
    Rule(
        Code.OPTION_UNUSED,
        ALL,
        lambda n: (
            not (n.has_lengths or n.given("use_padding_mask", "score_mod"))
            and n.given(*LENGTH_PORTS)
        ),
        "{found} would have no effect in cuDNN",
        PADDING_FIX,
        unsupported=False,
    ),
    Rule(
        Code.BOUND,
        F + B,
        lambda n: n.right is not None and n.right < 0,
        "the right bound is {n.right}",
        "use 0 or more, or None for no bound",
        unsupported=False,
    ),
    Rule(
        Code.BOUND,
        B,
        lambda n: n.left is not None and n.left < 1,
        "the left bound is {n.left}, but cuDNN's backward needs 1 or more",
        "use 1 or more, or None for no bound",
        unsupported=False,
    ),
    Rule(
        Code.MASK,
        F + B + B8,
        lambda n: n.left is not None and n.s_q > n.s_kv and not n.is_padded,
        "cuDNN takes no left bound with more queries ({n.s_q}) than keys ({n.s_kv})",
        PADDING_FIX,
    ),
    Rule(
        Code.MASK,
        F + B + F8,
        lambda n: n.is_bottom_right and n.s_q > n.s_kv and not n.is_padded,
        "cuDNN takes no bottom-right mask with more queries ({n.s_q}) than keys ({n.s_kv})",
        f"keep the last {{n.s_kv}} queries, or {PADDING_FIX}",
    ),
    Rule(
        Code.MASK,
        B8,
        lambda n: n.is_bottom_right and (n.s_q > n.s_kv or n.s_q % 64 or n.s_kv % 64),
        "there are {n.s_q} queries and {n.s_kv} keys, but for a bottom-right mask cuDNN needs "
        "multiples of 64, and no more queries than keys",
        f"pad them to such sizes, or {_TOP_LEFT}",
    ),
    Rule(
        Code.MASK,
        ALL,
        lambda n: n.is_bottom_right and n.given("bias", "use_alibi_mask", "dropout"),
        "cuDNN does not combine a bottom-right mask with {found}",
        f"leave that out, or {_TOP_LEFT}",
    ),
    Rule(
        Code.MASK,
        F8 + B8,
        lambda n: n.is_bottom_right,
        "cuDNN's FP8 attention has a bottom-right mask only from sm_100 on",
        _TOP_LEFT,
        generations=[9],
    ),
    Rule(
        Code.MASK,
        F + B,
        lambda n: n.node.use_alibi_mask and n.right != 0,
        "the right bound is {n.right}, but cuDNN's ALiBi needs 0",
        "pass use_causal_mask=True",
    ),
    Rule(
        Code.MASK,
        F + B,
        lambda n: (
            n.given("score_mod")
            and n.given("use_alibi_mask", "use_padding_mask", "left_bound", "right_bound")
        ),
        "cuDNN does not combine score_mod with {found}",
        "write that into score_mod",
    ),
)

_OTHERS = (
    Rule(
        Code.TARGET,
        F,
        lambda n: True,
        "cuDNN's attention starts at sm_80",
        "use a newer GPU",
        generations=range(8),
    ),
    Rule(
        Code.TARGET,
        F8 + B8,
        lambda n: True,
        "cuDNN's FP8 attention starts at sm_90",
        "use 16-bit attention",
        generations=range(9),
    ),
    Rule(
        Code.OPTION_CONFLICT,
        F,
        lambda n: n.s_q == 1 and n.given("sink_token"),
        "cuDNN takes no sink_token with 1 query",
        "pad the queries to 2",
    ),
    Rule(
        Code.OPTION_CONFLICT,
        F,
        lambda n: n.engine == "COMPOSITE" and n.given("block_mask"),
        "cuDNN's COMPOSITE engine has no block_mask",
        "leave out implementation",
    ),
    Rule(
        Code.OPTION_CONFLICT,
        F,
        lambda n: n.engine == "UNIFIED" and n.needs_composite_engine(),
        "cuDNN's UNIFIED engine does not take {found}",
        "leave out implementation",
    ),
    Rule(
        Code.OPTION_CONFLICT,
        F,
        lambda n: n.engine == "AUTO" and n.given("block_mask") and n.needs_composite_engine(),
        "no engine of cuDNN has both block_mask and {found}",
        "do without one of them",
        unsupported=False,
    ),
    Rule(
        Code.NOT_IN_CUDNN,
        F8,
        lambda n: n.given("bias"),
        "cuDNN's FP8 forward takes no bias",
        "leave it out, or use 16-bit attention",
    ),
    Rule(
        Code.SHAPE_MISMATCH,
        B,
        lambda n: n.s_q == n.s_kv == 1,
        "cuDNN has no backward for 1 query and 1 key",
        "pad either to 2",
    ),
    Rule(
        Code.OPTION_CONFLICT,
        B,
        lambda n: (
            n.given("use_deterministic_algorithm") and n.given("dBias", "dropout", "use_alibi_mask")
        ),
        "cuDNN is not deterministic with {found} here",
        "leave out that or use_deterministic_algorithm",
        generations=[10],
    ),
    Rule(
        Code.OPTION_CONFLICT,
        B,
        lambda n: n.d == (256, 256) and n.given("dBias", "dropout", "use_alibi_mask"),
        "cuDNN's backward for heads of 256 has no {found} here",
        "leave that out, or use heads of at most 128",
        generations=[10],
    ),
    Rule(
        Code.DROPOUT,
        B8,
        lambda n: n.node.dropout_probability is not None,
        "the dropout probability is {n.node.dropout_probability}, "
        "but cuDNN's FP8 backward has no dropout here",
        "leave out dropout, or use 16-bit attention",
        generations=[10],
    ),
)

OPTION_RULES = (*_MASKS, *_OTHERS)
