"""Turns the arguments of `attention` into a checked `Call`. Dynamo can trace all of it."""

from typing import Any

import torch

from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls import scalars, sequences, shapes
from sdpa_graph.pytorch.calls.call import Call, Tensors, captured_name
from sdpa_graph.pytorch.calls.checks import (
    FLOATS,
    check_backend,
    check_tensor,
    checked_flag,
    is_causal_bias,
)
from sdpa_graph.pytorch.calls.options import SCALAR_OPTIONS, SCORE_OPTIONS, Options
from sdpa_graph.pytorch.calls.seeds import draw_seed
from sdpa_graph.pytorch.calls.shapes import Form, Operands, Scores
from sdpa_graph.pytorch.signatures import Arguments
from sdpa_graph.pytorch.symbolic import choice, possibly, presently

_ALIGNMENTS = (None, "top_left", "bottom_right")


def prepare(arguments: Arguments, mods: tracing.Mods | None = None) -> tuple[Call, Form]:
    """`Form.restore` gives the results the caller's shapes. `mods` were traced beforehand."""
    fields = {"backend": arguments["backend"], "alibi": _has_alibi(arguments["alibi"]), "mods": ""}
    for name, option in SCALAR_OPTIONS.items():
        fields[name] = option.check(name, arguments[name])
    tensors, integers, scores, form = _given_tensors(arguments)
    fields["dtype"] = tensors["q"].dtype
    fields["left"], fields["right"], fields["bottom_right"] = _band(arguments, scores)
    fields["dropout_p"] = _add_dropout(tensors, arguments["dropout_p"])
    if arguments["score_mod"] is not None or arguments["mask_mod"] is not None:
        mods = _traced_mods(arguments, scores, tensors["q"].device)
    if mods is not None:
        tensors.update(captured_by(mods))
        fields["mods"], integers = mods.program, (*integers, *mods.integers)
    return Call(tensors, Options(**fields), integers), form


def prepare_tensors(arguments: Arguments, mods: tracing.Mods | None) -> Tensors:
    """Those of `prepare`, for a caller that knows the rest of the call."""
    tensors = _given_tensors(arguments)[0]
    _add_dropout(tensors, arguments["dropout_p"])
    return tensors if mods is None else tensors | captured_by(mods)


def captured_by(mods: tracing.Mods) -> Tensors:
    return {captured_name(n): tensor for n, tensor in enumerate(mods.tensors)}


def _given_tensors(arguments: Arguments) -> tuple[Tensors, tuple[int, ...], Scores, Form]:
    (q, k, v), form = _operands(arguments)
    tensors: Tensors = {"q": q, "k": k, "v": v}
    integers = sequences.add_sequences(tensors, arguments)
    scores = sequences.checked_scores(tensors, integers)
    if arguments["attn_mask"] is not None and arguments["cu_seqlens"] is not None:
        raise ValueError("attn_mask cannot go with cu_seqlens: use mask_mod or score_mod")
    for option in SCORE_OPTIONS:
        given = arguments[argument := option.argument]
        if given is not None and not _stands_for_flags(argument, given):
            check_tensor(argument, given, option.dtypes, q.device)
            tensors[option.name] = option.extent.fit(argument, given, scores, form)
    return tensors, integers, scores, form


def _operands(arguments: Arguments) -> tuple[Operands, Form]:
    enable_gqa = checked_flag("enable_gqa", arguments["enable_gqa"])
    operands = _typed(arguments["query"], arguments["key"], arguments["value"])
    if arguments["backend"] != "auto":
        check_backend(arguments["backend"], operands[0].device)
    is_packed, is_paged = arguments["cu_seqlens"] is not None, arguments["page_table"] is not None
    if is_packed or is_paged:
        operands, form = shapes.listed_operands(operands, enable_gqa, is_packed, is_paged)
    else:
        operands, form = shapes.dense_operands(operands, enable_gqa)
    return shapes.with_features(operands, form)


def _typed(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Operands:
    """The operands in the one type that autocast, or else the caller, gives them."""
    check_tensor("query", query, FLOATS)
    device = query.device
    check_tensor("key", key, FLOATS, device)
    check_tensor("value", value, FLOATS, device)
    if not query.is_meta:
        kind = "cuda" if query.is_cuda else "cpu"
        if kind == "cpu" and not query.is_cpu:
            raise ValueError(f"query is on {device}, which is neither a GPU nor the CPU")
        if torch.is_autocast_enabled(kind):
            dtype = torch.get_autocast_dtype(kind)
            return query.to(dtype), key.to(dtype), value.to(dtype)
    dtype = query.dtype
    if key.dtype != dtype or value.dtype != dtype:
        name, other = ("key", key) if key.dtype != dtype else ("value", value)
        raise TypeError(f"{name} has dtype {other.dtype}, but query has {dtype}")
    return query, key, value


def _stands_for_flags(argument: str, given: object) -> bool:
    """`alibi` may be True or False, and `attn_mask` a CausalBias."""
    if argument == "alibi":
        return type(given) is bool or not isinstance(given, torch.Tensor)
    return argument == "attn_mask" and is_causal_bias(given)


def _has_alibi(alibi: object) -> bool:
    if type(alibi) is bool:
        return alibi
    expected = "True, False or a tensor of slopes"
    return isinstance(alibi, torch.Tensor) or bool(checked_flag("alibi", alibi, expected))


def _band(arguments: Arguments, scores: Scores) -> tuple[int | None, int | None, bool]:
    """`left`, `right` and `bottom_right`."""
    is_causal = checked_flag("is_causal", arguments["is_causal"])
    mask, alignment = arguments["attn_mask"], arguments["alignment"]
    if mask is not None and is_causal_bias(mask):
        is_causal, alignment = True, _alignment_of(mask, alignment, *scores[2:])
    if alignment not in _ALIGNMENTS:
        raise ValueError(f'alignment must be "top_left" or "bottom_right", not {alignment!r}')
    left, right = scalars.checked_band(arguments["window"], is_causal)
    if alignment is None:
        return left, right, arguments["page_table"] is not None
    # Where the diagonals coincide, more kernels take the top left one.
    return left, right, alignment == "bottom_right" and not sequences.sides_are_alike(arguments)


def _alignment_of(bias: Any, alignment: str | None, queries: int, keys: int) -> str:
    if presently(bias.seq_len_q != queries) or presently(bias.seq_len_kv != keys):
        raise ValueError(
            f"attn_mask is for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {queries} and {keys}"
        )
    own = "bottom_right" if bias.variant.name == "LOWER_RIGHT" else "top_left"
    if alignment is not None and alignment != own:
        raise ValueError(f"attn_mask is aligned {own}, but alignment is {alignment!r}")
    return own


def _add_dropout(tensors: Tensors, probability: float) -> float:
    if type(probability) is float and not possibly(probability != 0):
        return probability
    probability = scalars.checked_dropout(probability)
    if possibly(probability == 1):
        tensors["v"] = tensors["v"] * choice(probability == 1, 0, 1)
    probability = scalars.dropout_in_graph(probability)
    if possibly(probability > 0):
        tensors["seed"] = draw_seed(tensors["q"].device)
    return probability


def _traced_mods(arguments: Arguments, scores: Scores, device: torch.device) -> tracing.Mods:
    mask_mod = arguments["mask_mod"]
    if arguments["cu_seqlens"] is not None and tracing.is_block_mask(mask_mod):
        raise ValueError("a BlockMask cannot go with cu_seqlens: give mask_mod a function")
    return tracing.trace(arguments["score_mod"], tracing.as_function(mask_mod, *scores[2:]), device)
