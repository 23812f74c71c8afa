"""Finishes checking a call that was traced, once its op runs and its symbols have values."""

from sdpa_graph.pytorch.calls import scalars, sequences, shapes
from sdpa_graph.pytorch.calls.call import Call, captured_name
from sdpa_graph.pytorch.calls.checks import wrong_shape
from sdpa_graph.pytorch.symbolic import certainly


def settled(call: Call) -> Call:
    """As `prepare` would have made it from those values. A symbol that has none yet is left."""
    tensors, given, integers = call
    operands = tensors["q"], tensors["k"], tensors["v"]
    is_packed, is_paged = "cu_seqlens_q" in tensors, "page_table" in tensors
    shapes.check_four_axes(operands, is_packed, is_paged)
    scores = sequences.checked_scores(tensors, integers)
    if "mask" in tensors:
        shapes.check_mask(tensors["mask"], scores)
    for name, argument in (("sinks", "sinks"), ("slopes", "alibi")):
        if name in tensors:
            shapes.check_per_head(argument, tensors[name], scores)
    if given.mods:
        _check_what_mods_read(call)

    left, right = scalars.checked_band((given.left, given.right), is_causal=False)
    known = given._replace(
        scale=scalars.checked_scale(given.scale),
        dropout_p=scalars.dropout_in_graph(scalars.checked_dropout(given.dropout_p)),
        left=left,
        right=right,
        softcap=scalars.checked_softcap(given.softcap),
    )
    return Call(tensors, known, integers)


def _check_what_mods_read(call: Call) -> None:
    for name in map(captured_name, range(len(call.tensors))):
        if name in call.tensors and certainly(call.tensors[name].numel() == 0):
            raise wrong_shape("a tensor that a mod reads", call.tensors[name], "may not be empty")
    for number in call.integers[2:]:
        if certainly(number < -(2**31)) or certainly(number >= 2**31):
            raise ValueError(
                f"a mod reads the int {number}, but one that is dynamic must fit in int32: "
                "keep it in an int64 tensor"
            )
