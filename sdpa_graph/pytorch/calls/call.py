"""One checked call of attention, in the form that every layer below `attention` takes."""

from collections.abc import Container
from itertools import count, takewhile
from typing import NamedTuple

import torch

from sdpa_graph.pytorch.calls.options import Options
from sdpa_graph.pytorch.tracing import has_score_mod, indices_of_mask

Tensors = dict[str, torch.Tensor]
Results = tuple[torch.Tensor, torch.Tensor]  # O and the log-sum-exp

# What a forward gives its backward. The last is what the log-sum-exp lost in being rounded to fp32.
# Without it, the weights of a row of huge scores would not sum to 1.
SAVED_RESULTS = ("o", "lse", "lse_residual")
# What backward takes in place of the last two if the scores are INT8: each row's shift, and the sum
# of its weights under that shift.
SHIFTS = ("score_max", "score_sum_exp")

# The tensors that have a row, or one number, for each query, and those that follow the keys.
OF_QUERIES = (
    *("q", "q_descale", "score_offset", *SAVED_RESULTS, *SHIFTS),
    *("d_o", "dO_descale", "d_lse", "row_dot"),
)
OF_KEYS = ("k", "v", "k_descale", "v_descale")


class Call(NamedTuple):
    """`tensors` has "q", "k" and "v", as (batch, heads, rows, features), and any of these:

    - the TENSOR_OPTIONS, by name. A side that has "cu_seqlens_q" or "cu_seqlens_kv" is packed, as
      (1, heads, tokens, features).
    - "seed", one integer, and the mods' "captured_0", "captured_1" and so on
    - the FP8 nodes' scales by port, each one fp32 number. "descale_q" selects those nodes, and a
      scale that is left out is 1. `launches.forward` overwrites an "amax_s" with that amax.
    - the INT8 nodes' descales, "score_offset" and "key_mean", by port. "q_descale" selects those.
    - for backward, what forward saved, "d_o" and perhaps "d_lse"

    `integers` may change without a new graph: the most queries and the most keys that a packed or
    paged sequence has (or else 0), and then those of the mods.
    """

    tensors: Tensors
    options: Options
    integers: tuple[int, ...]

    def with_tensors(self, tensors: Tensors) -> "Call":
        return Call(self.tensors | tensors, self.options, self.integers)

    def without(self, *names: str) -> "Call":
        kept = {name: x for name, x in self.tensors.items() if name not in names}
        return Call(kept, self.options, self.integers)


def has_listed_keys(call: Call) -> bool:
    """Whether they are packed or paged, and so are counted by `integers` and not by K's shape."""
    return "cu_seqlens_kv" in call.tensors or "page_table" in call.tensors


def has_int8_scores(tensors: Container[str]) -> bool:
    return "q_descale" in tensors


def has_masks(tensors: Container[str], options: Options) -> bool:
    """Besides the band and the lengths."""
    return "mask" in tensors or has_mask_mod(options)


def has_mask_mod(options: Options) -> bool:
    """One of the caller's own, which tells some scores from others."""
    return any(indices_of_mask(options.mods)) and not options.masks_band_only


def changes_scores(options: Options) -> bool:
    """By a function, whose slope need not be 1."""
    return options.softcap is not None or has_score_mod(options.mods)


def captured_name(position: int) -> str:
    return f"captured_{position}"


def captured_names(tensors: Container[str]) -> list[str]:
    return list(takewhile(tensors.__contains__, map(captured_name, count())))


def gradient_name(name: str) -> str:
    return f"d_{name}"
