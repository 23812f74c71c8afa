"""The attention function, which each attention layer of a model calls."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.pytorch.function import attention
from sdpa_graph.pytorch.huggingface.packing import with_packing
from sdpa_graph.pytorch.huggingface.pattern import Band, LazyMask, Packing, Pattern

# Each changes the result, in a way that is not implemented.
_REFUSED = ("head_mask", "layer_head_mask", "block_indices", "block_table", "read_index")
# Models hand on every keyword of their forward, so most unknown ones mean nothing to attention.
_SUSPECT_WORDS = ("mask", "bias", "sink", "window", "alibi")


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LazyMask | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    backend: str,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | None = None,
    max_length_k: int | None = None,
    deterministic: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (batch, heads, length, dim), and gives (batch, length, heads, dim) and no weights.

    `s_aux` is a sink for each head, and `sinks` one for each head and query. `indices` lists the
    keys that each query may see.
    """
    _check_others(others)
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        pattern = Pattern(_band_of_layer(causal, sliding_window))
    else:
        pattern = _pattern_of_mask(attention_mask, query, key)
    if indices is not None:
        pattern = _with_selection(pattern, indices, key)
    if position_bias is not None:
        pattern = _with_bias(pattern, position_bias)
    packing = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
        packing = Packing(cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)
        if not isinstance(attention_mask, LazyMask):
            # The text's lengths also reach layers that they do not describe, as in a vision tower.
            covers_queries = cu_seq_lens_q[-1] == query.shape[0] * query.shape[2]
            torch._assert_async(covers_queries, "cu_seq_lens_q must end at the number of queries")
    pattern = with_packing(pattern, packing, query, key)

    rows = (query.shape[0], query.shape[2])
    if pattern.packing is not None:
        query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    result = attention(
        query,
        key,
        value,
        dropout_p=dropout,
        scale=scaling,
        enable_gqa=True,
        softcap=softcap,
        sinks=s_aux,
        deterministic=bool(deterministic),
        return_lse=sinks is not None,
        backend=backend,
        **pattern.arguments(),
    )

    def by_token(x: Tensor) -> Tensor:
        return x.transpose(1, 2) if pattern.packing is None else x.unflatten(0, rows)

    if sinks is None:
        return by_token(result).contiguous(), None
    output, lse = map(by_token, result)
    share_of_keys = torch.sigmoid(lse.unsqueeze(-1) - sinks.transpose(1, 2))
    return (output * share_of_keys).to(output.dtype).contiguous(), None


def _check_others(others: dict[str, Any]) -> None:
    for name, value in others.items():
        if value is None or value is False:
            continue
        if name in _REFUSED:
            raise ValueError(f'attn_implementation="sdpa_graph" cannot apply {name}. Use "eager".')
        if torch.compiler.is_compiling():
            continue  # a warning would break the graph
        if name == "output_attentions":
            warnings.warn(
                'attn_implementation="sdpa_graph" never forms the weights, so output_attentions '
                'returns none. Use "eager" to see them.',
                stacklevel=3,
            )
        elif any(word in name for word in _SUSPECT_WORDS):
            warnings.warn(
                f'attn_implementation="sdpa_graph" does not know the argument {name}, and '
                'computes attention without it. Compare the result with "eager".',
                stacklevel=3,
            )


def _band_of_layer(causal: bool, sliding_window: int | tuple[int, int] | None) -> Band | None:
    """For a layer that has no mask. Its window counts the query, unless it is a pair."""
    if sliding_window is None:
        return Band(right=0) if causal else None
    if isinstance(sliding_window, tuple):
        left, right = (None if side < 0 else side for side in sliding_window)
    else:
        left = right = sliding_window - 1
    return Band(left, 0 if causal else right)


def _pattern_of_mask(mask: LazyMask | Tensor, query: Tensor, key: Tensor) -> Pattern:
    """A mask says everything, causality and the window included, as it does in eager attention."""
    if isinstance(mask, LazyMask):
        if mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2]):
            return mask.pattern
        mask = mask.dense()  # it was made for other sizes, and may broadcast to these
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not a {type(mask).__name__}")
    return Pattern(mask=mask)


def _with_selection(pattern: Pattern, indices: Tensor, key: Tensor) -> Pattern:
    """`indices` is (batch, queries, count). One that names no key is padding."""
    length = key.shape[2]
    slots = torch.where((indices >= 0) & (indices < length), indices, length).long()
    selected = slots.new_zeros((*slots.shape[:-1], length + 1), dtype=torch.bool)
    selected = selected.scatter(-1, slots, True)[:, None, :, :length]
    return replace(pattern, mask=_combined(pattern.mask, selected))


def _with_bias(pattern: Pattern, bias: Tensor) -> Pattern:
    padding = pattern.mask
    if (
        padding is None
        or padding.dtype != torch.bool
        or not padding.shape[-2] == 1 < bias.shape[-2]
    ):
        return replace(pattern, mask=_combined(padding, bias))
    # Folding the padding into the bias would copy the bias for each row of the batch.
    return replace(pattern, mask=bias).restricted_by(lambda b, h, i, j: padding[b, 0, 0, j])


def _combined(first: Tensor | None, second: Tensor) -> Tensor:
    """One mask that acts as both, each of which is boolean or additive."""
    if first is None:
        return second
    if first.dtype == torch.bool:
        return first & second if second.dtype == torch.bool else second.where(first, -torch.inf)
    return first.where(second, -torch.inf) if second.dtype == torch.bool else first + second
