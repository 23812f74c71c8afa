"""Tells `FlopCounterMode` of attention's matmuls, as torch counts its own: masks save nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, register_flop_formula

from sdpa_graph.backends.torch_private import dispatch_modes
from sdpa_graph.pytorch.calls.call import Call, has_listed_keys
from sdpa_graph.pytorch.runtime.storage import PLAIN_TENSORS

_formulas: dict[object, Callable[..., int]] = {}


def register(op: object, formula: Callable[..., int]) -> None:
    """`formula` takes the op's own arguments."""
    _formulas[op] = register_flop_formula(op, get_raw=True)(formula)


def inform_running_counters() -> None:
    """A counter copies the formulas as it is made, which may be before our ops are loaded."""
    for mode in dispatch_modes():
        counter: Any = getattr(mode, "counter", None)
        if isinstance(counter, FlopCounterMode):
            counter.flop_registry = _formulas | counter.flop_registry


def of_forward(call: Call) -> int:
    """S and O."""
    return 2 * _score_count(call) * (call.tensors["q"].shape[3] + call.tensors["v"].shape[3])


def of_backward(call: Call) -> int:
    """S again, dQ and dK, and then dP and dV."""
    q, v = call.tensors["q"], call.tensors["v"]
    return 2 * _score_count(call) * (3 * q.shape[3] + 2 * v.shape[3])


def _score_count(call: Call) -> int:
    """Packed sequences count by their lengths, or by their bounds where those are not known."""
    tensors, _, (most_queries, most_keys, *_) = call
    batch, heads, queries, _ = tensors["q"].shape
    keys = most_keys if has_listed_keys(call) else tensors["k"].shape[2]
    if (starts := tensors.get("cu_seqlens_q")) is None:
        return batch * heads * queries * keys
    key_starts = tensors.get("cu_seqlens_kv")
    if not all(x is None or _has_values(x) for x in (starts, key_starts)):
        return (starts.shape[0] - 1) * heads * most_queries * keys
    scores = starts.diff().long() * (keys if key_starts is None else key_starts.diff())
    return heads * int(scores.sum())


def _has_values(tensor: torch.Tensor) -> bool:
    return type(tensor) in PLAIN_TENSORS and not tensor.is_meta
