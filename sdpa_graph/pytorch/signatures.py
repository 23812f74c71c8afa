"""The arguments of the three public ways to attend, spelled out for editors and `help`.

The functions themselves take `*args, **kwargs`, so an argument that is left out costs a warm call
nothing. `calls/options.py` says what each one means to the layers below.
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

import torch

if TYPE_CHECKING:  # importing it takes seconds
    from torch.nn.attention.flex_attention import BlockMask
else:
    BlockMask = Any

Window = tuple[int | None, int | None]
Mod = Callable[..., Any]
Arguments = dict[str, Any]  # all those of `attention`, by name

Signature = TypeVar("Signature", bound=Callable[..., Any])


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
    mask_mod: Mod | BlockMask | None = None,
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


def fp8_attention_forward(
    self: Any,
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
    mask_mod: Mod | BlockMask | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Any:
    """The arguments and the results are those of `attention`."""


def context_parallel_attention(
    self: Any,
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
    mask_mod: Mod | BlockMask | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str = "auto",
) -> Any:
    """This rank's shard of `sdpa_graph.attention`, from its shards of the three operands.

    Every other argument describes the whole sequence, and is the same on all ranks. The gradient of
    such a tensor is this rank's term of a sum over the ranks. `page_table` is refused.
    """


_DEFAULTS = {name: x.default for name, x in inspect.signature(attention).parameters.items()}
NAMES = tuple(_DEFAULTS)
_DEFAULTS.update(query=None, key=None, value=None)


def implements(signature: Signature) -> Callable[[Callable[..., Any]], Signature]:
    """Gives a function of `*args, **kwargs` one of the signatures above, and its docstring."""

    def decorate(function: Any) -> Signature:
        function.__signature__, function.__doc__ = inspect.signature(signature), signature.__doc__
        function.__annotations__ = signature.__annotations__
        signature.__qualname__ = function.__qualname__  # for `bind`'s errors
        return cast(Signature, function)

    return decorate


def bind(signature: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    """`Signature.bind` takes ten times as long, and Dynamo 2.11 cannot trace `locals`."""
    signature(*args, **kwargs)  # Python itself refuses what does not fit
    # Under `dynamic=True`, a float that is read from a table would become a symbol.
    return {**_DEFAULTS, "dropout_p": 0.0, **dict(zip(NAMES, args, strict=False)), **kwargs}
