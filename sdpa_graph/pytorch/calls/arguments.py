"""Turns the arguments of `attention` into a checked `Call`. Dynamo can trace all of it."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls import scalars, shapes
from sdpa_graph.pytorch.calls.call import Call, Options, Tensors, captured_name
from sdpa_graph.pytorch.calls.checks import (
    FLOATS,
    check_backend,
    check_flag,
    check_tensor,
    checked_flag,
    is_causal_bias,
)
from sdpa_graph.pytorch.calls.scalars import Window as Window
from sdpa_graph.pytorch.calls.seeds import draw_seed as draw_seed
from sdpa_graph.pytorch.calls.sequences import Bound, Sequences, checked_scores
from sdpa_graph.pytorch.calls.shapes import Form, Operands, Scores
from sdpa_graph.pytorch.symbolic import choice, possibly, presently

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

Mod = Callable[..., Any]

_MASK_TYPES = (torch.bool, *FLOATS)
_ALIGNMENTS = (None, "top_left", "bottom_right")


def prepare(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: Window | None = None,
    alignment: str | None = None,
    softcap: float | None = None,
    alibi: bool | torch.Tensor = False,
    sinks: torch.Tensor | None = None,
    seqlens_q: torch.Tensor | None = None,
    seqlens_kv: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_kv: torch.Tensor | None = None,
    max_seqlen: Bound = None,
    max_seqlen_kv: Bound = None,
    page_table: torch.Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: "Mod | BlockMask | None" = None,
    deterministic: bool = False,
    backend: str = "auto",
    return_lse: bool = False,
) -> tuple[Call, Form]:
    """`Form.restore` gives the call's results the caller's shapes."""
    check_flag("return_lse", return_lse)
    is_causal = checked_flag("is_causal", is_causal)
    enable_gqa = checked_flag("enable_gqa", enable_gqa)
    deterministic = possibly(checked_flag("deterministic", deterministic))
    operands, device = _typed(query, key, value)
    if backend != "auto":
        check_backend(backend, device)
    is_packed, is_paged = cu_seqlens is not None, page_table is not None
    if is_packed or is_paged:
        operands, form = shapes.listed_operands(operands, enable_gqa, is_packed, is_paged)
    else:
        operands, form = shapes.dense_operands(operands, enable_gqa)
    (q, k, v), form = shapes.with_features(operands, form)

    tensors: Tensors = {"q": q, "k": k, "v": v}
    integers = (0, 0)
    given = seqlens_q, seqlens_kv, cu_seqlens, cu_seqlens_kv, max_seqlen, max_seqlen_kv, page_table
    if _has_any(given):
        sequences = Sequences(*given)
        tensors.update(sequences.tensors(q, k))
        integers = sequences.longest(q, k, attn_mask)
    scores = checked_scores(tensors, integers)

    if attn_mask is not None:
        if is_packed:
            raise ValueError("attn_mask cannot go with cu_seqlens: use mask_mod or score_mod")
        if is_causal_bias(attn_mask):
            is_causal, alignment = True, _alignment_of(attn_mask, alignment, *scores[2:])
        else:
            check_tensor("attn_mask", attn_mask, _MASK_TYPES, device)
            tensors["mask"] = shapes.four_axis_mask(attn_mask, form, scores)
    if sinks is not None:
        tensors["sinks"] = _per_head("sinks", sinks, scores, device)
    if isinstance(alibi, torch.Tensor):
        tensors["slopes"], alibi = _per_head("alibi", alibi, scores, device), True
    else:
        alibi = bool(checked_flag("alibi", alibi, "True, False or a tensor of slopes"))
    if type(dropout_p) is not float or possibly(dropout_p != 0):
        dropout_p = _add_dropout(tensors, scalars.checked_dropout(dropout_p))

    if alignment not in _ALIGNMENTS:
        raise ValueError(f'alignment must be "top_left" or "bottom_right", not {alignment!r}')
    is_bottom_right = is_paged if alignment is None else alignment == "bottom_right"
    if is_packed and not _has_any((seqlens_q, seqlens_kv, cu_seqlens_kv, page_table)):
        is_bottom_right = False  # the diagonals coincide, and more kernels take this one
    fixed = Options(
        q.dtype,
        scalars.checked_scale(scale),
        dropout_p,
        *scalars.checked_band(window, is_causal),
        is_bottom_right,
        scalars.checked_softcap(softcap),
        alibi,
        deterministic,
        "",
        backend,
        bool(return_lse),
    )
    call = Call(tensors, fixed, integers)
    if score_mod is not None or mask_mod is not None:
        if is_packed and tracing.is_block_mask(mask_mod):
            raise ValueError("a BlockMask cannot go with cu_seqlens: give mask_mod a function")
        mask_mod = tracing.as_function(mask_mod, *scores[2:])
        call = with_mods(call, tracing.trace(score_mod, mask_mod, device))
    return call, form


def with_mods(call: Call, mods: tracing.Mods) -> Call:
    captured = {captured_name(n): tensor for n, tensor in enumerate(mods.tensors)}
    # Dynamo 2.11 loses the result of `_replace` at a graph break.
    fields = dict(zip(Options._fields, call.options, strict=True))
    fixed = Options(**{**fields, "mods": mods.program})  # type: ignore[arg-type]
    return Call({**call.tensors, **captured}, fixed, (*call.integers, *mods.integers))


def _has_any(arguments: tuple[object, ...]) -> bool:
    for argument in arguments:  # noqa: SIM110 (a generator takes three times as long)
        if argument is not None:
            return True
    return False


def _typed(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> tuple[Operands, torch.device]:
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
            return (query.to(dtype), key.to(dtype), value.to(dtype)), device
    dtype = query.dtype
    if key.dtype != dtype or value.dtype != dtype:
        name, other = ("key", key) if key.dtype != dtype else ("value", value)
        raise TypeError(f"{name} has dtype {other.dtype}, but query has {dtype}")
    return (query, key, value), device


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


def _per_head(
    name: str, tensor: torch.Tensor, scores: Scores, device: torch.device
) -> torch.Tensor:
    check_tensor(name, tensor, FLOATS, device)
    shapes.check_per_head(name, tensor, scores)
    return tensor


def _add_dropout(tensors: Tensors, probability: float) -> float:
    if possibly(probability == 1):
        tensors["v"] = tensors["v"] * choice(probability == 1, 0, 1)
    probability = scalars.dropout_in_graph(probability)
    if possibly(probability > 0):
        tensors["seed"] = draw_seed(tensors["q"].device)
    return probability
