"""Finishes checking a call that was traced, once its op runs and its symbols have values."""

from sdpa_graph.pytorch.calls import scalars, sequences, shapes
from sdpa_graph.pytorch.calls.call import Call, captured_names
from sdpa_graph.pytorch.calls.checks import wrong_shape
from sdpa_graph.pytorch.calls.options import SCALAR_OPTIONS, SCORE_OPTIONS, Options
from sdpa_graph.pytorch.symbolic import certainly


def rechecked(call: Call) -> Call:
    """As `prepare` would have made it from those values. A symbol that has none yet is left."""
    tensors, given, integers = call
    operands = tensors["q"], tensors["k"], tensors["v"]
    is_packed, is_paged = "cu_seqlens_q" in tensors, "page_table" in tensors
    shapes.check_four_axes(operands, is_packed, is_paged)
    scores = sequences.checked_scores(tensors, integers)
    for option in SCORE_OPTIONS:
        if option.name in tensors:
            option.extent.fit(option.argument, tensors[option.name], scores, shapes.FOUR_AXES)
    if given.mods:
        _check_what_mods_read(call)

    known = given._asdict()
    for name, scalar in SCALAR_OPTIONS.items():
        if known[name] is not None and type(known[name]) is not bool:
            known[name] = scalar.check(name, known[name])
    known["left"], known["right"] = scalars.checked_band((given.left, given.right), is_causal=False)
    known["dropout_p"] = scalars.dropout_in_graph(scalars.checked_dropout(given.dropout_p))
    return Call(tensors, Options(*known.values()), integers)


def _check_what_mods_read(call: Call) -> None:
    for name in captured_names(call.tensors):
        if certainly(call.tensors[name].numel() == 0):
            raise wrong_shape("a tensor that a mod reads", call.tensors[name], "may not be empty")
    for number in call.integers[2:]:
        if certainly(number < -(2**31)) or certainly(number >= 2**31):
            raise ValueError(
                f"a mod reads the int {number}, but one that is dynamic must fit in int32: "
                "keep it in an int64 tensor"
            )
