"""Finishes checking a call that was traced, once its op runs and its symbols have values."""

from sdpa_graph.pytorch import options, sequences, shapes
from sdpa_graph.pytorch.call import Call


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

    left, right = options.checked_band((given.left, given.right), is_causal=False)
    known = given._replace(
        scale=options.checked_scale(given.scale),
        dropout_p=options.dropout_in_graph(options.checked_dropout(given.dropout_p)),
        left=left,
        right=right,
        softcap=options.checked_softcap(given.softcap),
    )
    return Call(tensors, known, integers)
