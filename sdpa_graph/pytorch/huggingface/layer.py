"""The attention function, which each attention layer of a model calls."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.pytorch.fp8 import Fp8Attention
from sdpa_graph.pytorch.function import attention
from sdpa_graph.pytorch.huggingface.blind_rows import fill_blind_rows
from sdpa_graph.pytorch.huggingface.conventions import attends_to_text, eager_parameters
from sdpa_graph.pytorch.huggingface.packing import require_cover, with_packing
from sdpa_graph.pytorch.huggingface.pattern import Band, LazyMask, Packing, Pattern

# Each changes the result, in a way that is not implemented.
_REFUSED = ("head_mask", "layer_head_mask", "block_indices", "block_table", "read_index")
# Models hand on every keyword of their forward, so most unknown ones mean nothing to attention.
_SUSPECT_WORDS = ("mask", "bias", "sink", "window", "alibi")
# Fewer queries than this take less time to read a cache than it would take to quantise it.
_DECODING_QUERIES = 128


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
    in_fp8: Fp8Attention | None = None,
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
    read_by_eager = eager_parameters(type(module))
    _check_others(others, read_by_eager)
    if indices is not None:
        attention_mask = _with_selection(attention_mask, indices, key)
    if attention_mask is not None:
        pattern = _pattern_of_mask(attention_mask, query, key)
    elif read_by_eager and "is_causal" not in read_by_eager:
        pattern = Pattern()  # `is_causal` and `sliding_window` are hints for FlashAttention
    else:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        pattern = Pattern(_band_of_layer(causal, sliding_window))
    if position_bias is not None:
        pattern = _with_bias(pattern, position_bias)
    packing, validity = None, None
    is_packed = cu_seq_lens_q is not None or cu_seq_lens_k is not None
    if is_packed and attends_to_text(module, attention_mask):
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise ValueError("cu_seq_lens_q and cu_seq_lens_k must be given together")
        packing = Packing(cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k)
        rows = query.shape[2], key.shape[2]
        if not isinstance(attention_mask, LazyMask) or attention_mask.is_checker(module, rows):
            validity = require_cover(packing, query, key)
    pattern = with_packing(pattern, packing, query, key)

    options = {
        "dropout_p": dropout if module.training else 0.0,
        "scale": scaling,
        "enable_gqa": True,
        "softcap": softcap,
        "deterministic": bool(deterministic),
        "backend": backend,
    }
    if in_fp8 is not None and _is_decoding(module, query, key):
        in_fp8 = None
    output = _run(pattern, (query, key, value), s_aux, sinks, options, in_fp8)
    if pattern.blind_rows is not None and s_aux is None and sinks is None:  # a sink takes it all
        output = fill_blind_rows(
            output, pattern.blind_rows, (query, key, value), position_bias, options
        )
    if validity is not None:
        output = output * validity
    return output.transpose(1, 2).contiguous(), None


def _is_decoding(module: torch.nn.Module, query: Tensor, key: Tensor) -> bool:
    queries = query.shape[2]
    return not module.training and queries < key.shape[2] and queries < _DECODING_QUERIES


def _run(
    pattern: Pattern,
    operands: tuple[Tensor, ...],
    head_sinks: Tensor | None,
    query_sinks: Tensor | None,
    options: dict[str, Any],
    in_fp8: Fp8Attention | None,
) -> Tensor:
    """Gives (batch, heads, queries, dim)."""
    rows = (operands[0].shape[0], operands[0].shape[2])
    if pattern.packing is not None:
        operands = tuple(x.transpose(1, 2).flatten(0, 1) for x in operands)
    query, key, value = operands
    if in_fp8 is not None:  # which has its back end
        options = {name: x for name, x in options.items() if name != "backend"}
    result = (attention if in_fp8 is None else in_fp8)(
        query,
        key,
        value,
        sinks=head_sinks,
        return_lse=query_sinks is not None,
        **options,
        **pattern.arguments(),
    )

    def by_row(x: Tensor) -> Tensor:
        return x if pattern.packing is None else x.unflatten(0, rows).transpose(1, 2)

    if query_sinks is None:
        return by_row(result)
    output, lse = map(by_row, result)
    share_of_keys = torch.sigmoid(lse.unsqueeze(-1) - query_sinks)
    return (output * share_of_keys).to(output.dtype)


def _check_others(others: dict[str, Any], read_by_eager: tuple[str, ...]) -> None:
    for name, value in others.items():
        if value is None or value is False:
            continue
        if name in _REFUSED or name in read_by_eager:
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
    """For a layer with no mask and no eager form. A window that is no pair counts the query."""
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
            return mask.pattern()
        if mask.shape[3] not in (1, key.shape[2]):
            raise ValueError(
                f'attn_implementation="sdpa_graph" made a mask for {mask.shape[3]} keys, but the '
                f'layer has {key.shape[2]}. If the model adds keys of its own, use "eager".'
            )
        mask = mask.dense()  # it was made for other sizes, and may broadcast to these
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not a {type(mask).__name__}")
    return Pattern(mask=mask)


def _with_selection(mask: LazyMask | Tensor | None, indices: Tensor, key: Tensor) -> Tensor:
    """`indices` is (batch, [heads,] queries, count). One that names no key is padding."""
    length = key.shape[2]
    slots = torch.where((indices >= 0) & (indices < length), indices, length).long()
    selected = slots.new_zeros((*slots.shape[:-1], length + 1), dtype=torch.bool)
    selected = selected.scatter(-1, slots, True)[..., :length]
    if selected.ndim == 3:
        selected = selected[:, None]
    if isinstance(mask, LazyMask):
        mask = mask.dense()
    if mask is None or mask.dtype == torch.bool:
        return _combined(mask, selected)
    return mask.where(selected, torch.finfo(mask.dtype).min)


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
