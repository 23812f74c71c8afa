"""One checked call of attention, in the form that every layer below `attention` takes."""

from typing import NamedTuple

import torch

Tensors = dict[str, torch.Tensor]
Results = tuple[torch.Tensor, torch.Tensor]  # O and the log-sum-exp

# What a forward gives its backward. The last is what the log-sum-exp lost in being rounded to fp32.
# Without it, the weights of a row of huge scores would not sum to 1.
SAVED_RESULTS = ("o", "lse", "lse_residual")

# The tensors that can have a gradient, besides those that a `score_mod` captures.
DIFFERENTIABLE = ("q", "k", "v", "mask", "sinks", "slopes")


class Options(NamedTuple):
    """What is fixed in a graph."""

    dtype: torch.dtype  # of O and of the gradients of Q, K and V
    scale: float | None
    dropout_p: float
    # Query i sees the keys from i + shift - left to i + shift + right.
    left: int | None
    right: int | None
    bottom_right: bool
    softcap: float | None
    alibi: bool
    deterministic: bool
    mods: str  # the traced program of score_mod and mask_mod, or ""
    backend: str
    returns_lse: bool  # to the caller, who may merge it


class Call(NamedTuple):
    """`tensors` has "q", "k" and "v", as (batch, heads, rows, features), and any of these:

    - "mask", with 4 axes, and "sinks" and "slopes", as (heads,) or (batch, heads)
    - "seqlens_q", "seqlens_kv" and "page_table"
    - "cu_seqlens_q" and "cu_seqlens_kv", whose tensors are packed as (1, heads, tokens, features)
    - "seed", one integer, and the mods' "captured_0", "captured_1" and so on
    - the FP8 nodes' scales by port, each one fp32 number. "descale_q" selects those nodes, and a
      scale that is left out is 1. `launches.forward` overwrites an "amax_s" with that amax.
    - for backward, the SAVED_RESULTS, "d_o" and perhaps "d_lse"

    `integers` may change without a new graph: the most queries and the most keys that a packed or
    paged sequence has (or else 0), and then those of the mods.
    """

    tensors: Tensors
    options: Options
    integers: tuple[int, ...]


def has_listed_keys(call: Call) -> bool:
    """Whether they are packed or paged, and so are counted by `integers` and not by K's shape."""
    return "cu_seqlens_kv" in call.tensors or "page_table" in call.tensors


def captured_name(position: int) -> str:
    return f"captured_{position}"


def gradient_name(name: str) -> str:
    return f"d_{name}"
