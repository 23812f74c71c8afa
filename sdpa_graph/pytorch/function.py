"""`sdpa_graph.attention`."""

import inspect
from typing import TYPE_CHECKING, Any, Literal

import torch

from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.arguments import Mod, Window, prepare
from sdpa_graph.pytorch.calls.checks import is_dtensor
from sdpa_graph.pytorch.calls.sequences import Bound, known_bound
from sdpa_graph.pytorch.nested import attend_nested
from sdpa_graph.pytorch.ops import dispatch, warm_calls

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_NAMES = tuple(inspect.signature(prepare).parameters)


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: Window | None = None,
    alignment: Literal["top_left", "bottom_right"] | None = None,
    softcap: float | None = None,
    alibi: bool | torch.Tensor = False,
    sinks: torch.Tensor | None = None,
    seqlens_q: torch.Tensor | None = None,
    seqlens_kv: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_kv: torch.Tensor | None = None,
    max_seqlen: int | torch.Tensor | None = None,
    max_seqlen_kv: int | torch.Tensor | None = None,
    page_table: torch.Tensor | None = None,
    score_mod: Mod | None = None,
    mask_mod: "Mod | BlockMask | None" = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """Attention with autograd. The positional arguments are `scaled_dot_product_attention`'s.

    Args:
        window: How many keys a query sees to the (left, right) of its own. None is unbounded.
        alignment: Where the diagonal of `is_causal`, `window` and `alibi` lies. The default is
            "top_left", or "bottom_right" with `page_table`.
        softcap: Scores become `softcap * tanh(score / softcap)`, before any other change.
        alibi: True for the standard slopes, or slopes as (heads,) or (batch, heads).
        sinks: For each head, a logit that has no value row, as (heads,) or (batch, heads).
        seqlens_q, seqlens_kv: How many rows of each sequence are live, as (batch,).
        cu_seqlens, cu_seqlens_kv: Where each packed sequence starts, and the last one ends. The
            operands are then (tokens, heads, features) or (1, heads, tokens, features).
        max_seqlen, max_seqlen_kv: Bounds on the lengths of packed or paged sequences, as ints or
            as tensors with no axes.
        page_table: (batch, pages a sequence). `key` and `value` are then
            (pages, heads, page size, features).
        score_mod: `score_mod(score, b, h, q_idx, kv_idx)`, as in FlexAttention.
        mask_mod: `mask_mod(b, h, q_idx, kv_idx)`, which is true for the scores to keep, or
            FlexAttention's `BlockMask`.
        deterministic: Makes the gradients repeat bit for bit.
        return_lse: Also returns each row's log-sum-exp, in fp32, which is differentiable.
        backend: "triton", "interpreter" or "reference". "auto" is the first on a GPU, and the last
            on the CPU.
    """
    if max_seqlen is not None or max_seqlen_kv is not None:
        max_seqlen = _read("max_seqlen", max_seqlen)
        max_seqlen_kv = _read("max_seqlen_kv", max_seqlen_kv)
    arguments = (
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, window, alignment,
        softcap, alibi, sinks, seqlens_q, seqlens_kv, cu_seqlens, cu_seqlens_kv, max_seqlen,
        max_seqlen_kv, page_table, score_mod, mask_mod, deterministic, backend, return_lse,
    )  # fmt: skip
    if (
        type(query) is not torch.Tensor
        or type(key) is not torch.Tensor
        or type(value) is not torch.Tensor
    ):
        if is_dtensor(query) or is_dtensor(key) or is_dtensor(value):
            return _attend_sharded(_by_name(*arguments))
        if _has_jagged(query, key, value):
            return attend_nested(attention, _by_name(*arguments))
    if dispatch.is_intercepted() or (mask_mod is not None and tracing.is_block_mask(mask_mod)):
        call, form = prepare(*arguments)
        results = form.restore(*dispatch.attend(call))
    else:
        results = warm_calls.attend(arguments)
    return results if return_lse else results[0]


def _read(name: str, bound: Bound) -> Bound:
    """A repeated call is known by its tensors' layouts, so a number must not stay in one."""
    if bound is None or type(bound) is int:
        return bound
    known = known_bound(name, bound)
    return bound if known is None else known


def _by_name(*arguments: Any) -> dict[str, Any]:
    """In place of `locals`, which Dynamo cannot trace in torch 2.11."""
    return dict(zip(_NAMES, arguments, strict=True))


def _has_jagged(*operands: torch.Tensor) -> bool:
    return any(isinstance(x, torch.Tensor) and x.layout is torch.jagged for x in operands)


def _attend_sharded(arguments: dict[str, Any]) -> Any:
    from sdpa_graph.pytorch.distributed.dtensor import attend_sharded

    return attend_sharded(arguments)
