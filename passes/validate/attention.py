"""Rules on the options of the attention nodes, and on which of their ports go together."""

from collections.abc import Iterator

from sdpa_graph.nodes.attention import LENGTH_PORTS, PAGE_TABLES, AttentionNode, Sdpa, SdpaBackward
from sdpa_graph.nodes.dtypes import BOOLEAN, SIXTEEN_BIT
from sdpa_graph.nodes.enums import AttentionImplementation
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.nodes.int8_attention import SdpaInt8Backward
from sdpa_graph.nodes.primitives import MAX_PARTS
from sdpa_graph.passes.validate.attention_ports import shape_problems, type_problems
from sdpa_graph.passes.validate.callbacks import captured_problems
from sdpa_graph.passes.validate.node_view import NodeView
from sdpa_graph.passes.validate.tensors import FLOAT_MAX

# A port, and one that it cannot do without.
_NEEDS = (
    ("dSink_token", "sink_token"),
    ("dropout_mask", "dropout_scale"),
    ("dropout_scale", "dropout_mask"),
    ("dropout_scale_inv", "dropout_mask"),
)


def attention_problems(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    yield from shape_problems(view, node)
    yield from type_problems(view, node)
    yield from _lengths(view, node)
    yield from _scores(view, node)
    yield from _dropout(view, node)
    if "stats_residual" in view.ports:
        yield from _residual(view, node)
    for port, needed in _NEEDS:
        if port in view.ports and needed not in view.ports:
            message = f"{port} is given without {needed}"
            yield view.invalid(Code.OPTION_MISSING, message, f"pass {needed} too")
    if (
        isinstance(node, SdpaInt8Backward)
        and len({"dStats", "score_sum_exp"} & {*view.inputs}) == 1
    ):
        message = "only one of dStats and score_sum_exp is given"
        yield view.invalid(Code.OPTION_MISSING, message, "pass both")
    if isinstance(node, Sdpa):
        yield from _forward(view, node)
    elif isinstance(node, SdpaBackward):
        yield from captured_problems(view, node)
    results = [port for port in node.outputs if not port.startswith(("amax_", "Stats"))]
    if not any(map(view.is_used, results)):
        message = f"nothing uses {' or '.join(results)}"
        yield view.invalid(Code.NO_OUTPUT, message, "call set_output(True) on the results you need")


def _lengths(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    given = [port for port in LENGTH_PORTS if port in view.inputs]
    missing = []
    for side in ("q", "kv"):
        total = node.max_total_seq_len(side)
        own = [port for port in given if port.endswith(f"_{side}")]
        if not own:
            missing.append(f"seq_len_{side}")
        elif len(own) > 1:
            message = f"{' and '.join(own)} give the same lengths"
            yield view.invalid(Code.OPTION_CONFLICT, message, "pass only one")
        if total is not None and (total < 0 or not own):
            yield view.invalid(
                Code.OPTION_VALUE if total < 0 else Code.MAX_TOTAL_UNUSED,
                f"max_total_seq_len_{side} is {total}, and must bound the sum of seq_len_{side}",
                "pass the lengths and a bound of 0 or more, or leave it out",
            )
    if node.use_padding_mask and missing:
        message = f"use_padding_mask is set without {' and '.join(missing)}"
        yield view.invalid(Code.OPTION_MISSING, message, "pass both lengths")
    # The flag needs both sides' lengths, so those of one side count without it.
    if not (missing or node.use_padding_mask or "score_mod" in view.inputs):
        message = f"{' and '.join(given)} would have no effect"
        yield view.invalid(Code.OPTION_UNUSED, message, "pass use_padding_mask=True")
    keys = node.paged_attention_max_seq_len_kv
    if keys is not None and not any(map(node.is_paged, PAGE_TABLES)):
        if view.inputs["k"].dim[2:3] != (keys,):
            yield view.invalid(
                Code.OPTION_VALUE if keys < 0 else Code.MAX_KEYS_UNUSED,
                f"paged_attention_max_seq_len_kv is {keys}, but nothing is paged",
                "pass a page table, or leave it out",
            )


def _scores(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    if not abs(node.attn_scale) <= FLOAT_MAX:
        message = f"attn_scale is {node.attn_scale}"
        yield view.invalid(Code.OPTION_VALUE, message, "use a finite number that fits FLOAT")
    elif node.attn_scale != 1 and "attn_scale" in view.inputs:
        message = "attn_scale is both a number and a tensor"
        yield view.invalid(Code.OPTION_CONFLICT, message, "keep only one")
    if "alibi_slopes" in view.inputs and not node.use_alibi_mask:
        message = "alibi_slopes would have no effect"
        yield view.invalid(Code.OPTION_UNUSED, message, "set use_alibi_mask")
    # Other libraries write -1 for no bound, so a negative one is more likely a slip than meant.
    for side, bound in (("left", node.left_bound), ("right", node.right_bound)):
        if bound is not None and bound < 0:
            message = f"the {side} bound is {bound}"
            yield view.invalid(Code.BOUND, message, "use 0 or more, or None for no bound")
    bias = view.inputs.get("bias")
    if "dBias" in view.outputs and bias and bias.data_type is BOOLEAN:
        message = "a BOOLEAN bias is a mask, and has no gradient"
        yield view.invalid(Code.BOOLEAN_BIAS, message, "leave out dBias")


def _dropout(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    p = node.dropout_probability
    has = [p is not None, "seed" in view.inputs, "offset" in view.inputs]
    if any(has) and (not all(has) or "dropout_mask" in view.inputs):
        message = "its dropout is incomplete, or both random and given"
        fix = "pass dropout=(probability, seed, offset) or dropout=(mask, scale)"
        yield view.invalid(Code.DROPOUT, message, fix)
    if p is not None and not 0 <= p < 1:
        message = f"the dropout probability is {p}"
        yield view.invalid(Code.DROPOUT, message, "use at least 0, and less than 1")
    if "rng_dump" in view.outputs and p is None and "dropout_mask" not in view.inputs:
        message = "rng_dump is given without dropout"
        yield view.invalid(Code.RNG_DUMP_UNUSED, message, "pass dropout, or leave it out")


def _residual(view: NodeView, node: AttentionNode) -> Iterator[Problem]:
    """It is what a natural logarithm loses in fp32, so it completes no other form of Stats."""
    stats = view.ports.get("Stats") or view.ports.get("stats")
    if stats is None:
        message = "stats_residual is given without Stats"
        yield view.invalid(Code.OPTION_MISSING, message, "pass generate_stats=True")
    elif stats.data_type in SIXTEEN_BIT:
        message = f"stats_residual is given, but Stats are {stats.data_type.name}"
        yield view.invalid(Code.DATA_TYPE, message, "make them FLOAT")
    if isinstance(node, Sdpa) and node.stats_use_log2:
        message = "stats_residual and stats_use_log2 are both given"
        yield view.invalid(Code.OPTION_CONFLICT, message, "pass only one")


def _forward(view: NodeView, node: Sdpa) -> Iterator[Problem]:
    controls = {"kv_splits": node.kv_splits, "kv_split_size": node.kv_split_size}
    given = {name: number for name, number in controls.items() if number is not None}
    if len(given) > 1:
        message = "kv_splits and kv_split_size are both given"
        yield view.invalid(Code.OPTION_CONFLICT, message, "pass only one")
    keys = node.score_shape(view.dims)[-1:] or (1,)
    for name, number in given.items():
        if number < 1:
            yield view.invalid(
                Code.OPTION_VALUE, f"{name} is {number}", "use 1 or more, or None to leave it open"
            )
        elif (number if name == "kv_splits" else keys[0] / number) > MAX_PARTS:
            message = f"{name} is {number}, which makes more than {MAX_PARTS} parts"
            yield view.unsupported(Code.OPTION_VALUE, message, "use fewer parts")
    # Off the causal triangle, cuDNN's formula would reward distance, where ours penalises it.
    is_two_sided = node.use_alibi_mask and node.right_bound != 0
    if is_two_sided and node.implementation is not AttentionImplementation.AUTO:
        message = f"cuDNN's {node.implementation.name} engine has ALiBi only under a causal mask"
        fix = "pass use_causal_mask=True, or leave out implementation to add -slope * |i - j|"
        yield view.unsupported(Code.MASK, message, fix)
    if node.stats_use_log2 and "Stats" not in view.outputs:
        message = "stats_use_log2 would have no effect"
        yield view.invalid(Code.OPTION_UNUSED, message, "pass generate_stats=True")
