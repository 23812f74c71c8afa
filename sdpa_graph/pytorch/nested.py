"""Nested tensors in the jagged layout, which are packed sequences under another name."""

from collections.abc import Callable
from typing import Any

import torch

from sdpa_graph.backends.torch_private import known_length_range, ragged_axis
from sdpa_graph.pytorch.calls.checks import wrong_shape
from sdpa_graph.pytorch.symbolic import certainly

_IMPLIED = (
    *("attn_mask", "page_table", "seqlens_q", "seqlens_kv"),
    *("cu_seqlens", "cu_seqlens_kv", "max_seqlen", "max_seqlen_kv"),
)


def attend_nested(attention: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    for name in _IMPLIED:
        if arguments[name] is not None:
            raise ValueError(f"{name} cannot go with nested tensors")
    query, key, value = (_tokens_first(name, arguments[name]) for name in ("query", "key", "value"))
    if certainly(value.shape[0] != key.shape[0]) or value.shape[1] != key.shape[1]:
        raise wrong_shape("value", arguments["value"], "must share the offsets of key")
    if certainly(key.shape[0] != query.shape[0]):
        raise wrong_shape("key", arguments["key"], f"query has {query.shape[0]} sequences")
    packed = {
        "query": query.values(),
        "key": key.values(),
        "value": value.values(),
        "cu_seqlens": query.offsets(),
        "cu_seqlens_kv": key.offsets(),
        "seqlens_q": query.lengths(),
        "seqlens_kv": key.lengths(),
        "max_seqlen": known_length_range(query)[1],
        "max_seqlen_kv": known_length_range(key)[1],
    }
    results = attention(**{**arguments, **packed})
    if arguments["return_lse"]:
        return _nested_like(query, results[0]), _nested_like(query, results[1])
    return _nested_like(query, results)


def _tokens_first(name: str, tensor: Any) -> Any:
    if not isinstance(tensor, torch.Tensor) or tensor.layout is not torch.jagged:
        raise TypeError(f"{name} must be nested with layout torch.jagged, if any operand is nested")
    if tensor.ndim != 4 or ragged_axis(tensor) != 2:
        raise wrong_shape(name, tensor, "must be (batch, heads, ragged rows, features)")
    return tensor.transpose(1, 2)


def _nested_like(query: Any, values: torch.Tensor) -> torch.Tensor:
    shortest, longest = known_length_range(query)
    nested = torch.nested.nested_tensor_from_jagged(
        values, query.offsets(), query.lengths(), min_seqlen=shortest, max_seqlen=longest
    )
    return nested.transpose(1, 2)
