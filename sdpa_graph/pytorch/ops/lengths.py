"""The lengths of a call's sequences, for the few cases in which no graph can see to them."""

import torch

from sdpa_graph.pytorch.calls.call import Call
from sdpa_graph.pytorch.ops.requirements import require

# Bounds are rounded up to this, so that a growing sequence seldom needs a new graph.
_BOUND_STEP = 32
_STARTS = {"q": "cu_seqlens", "kv": "cu_seqlens_kv"}
_BOUNDS = {"q": "max_seqlen", "kv": "max_seqlen_kv"}


def _lengths(call: Call, side: str) -> torch.Tensor | None:
    starts = call.tensors.get(f"cu_seqlens_{side}")
    return call.tensors.get(f"seqlens_{side}", None if starts is None else starts.diff())


def with_tight_bounds(call: Call) -> Call:
    """Reads the lengths. A bound is never raised, so one that is too small is still refused."""
    bounds = list(call.integers)
    for place, side in enumerate(("q", "kv")):
        lengths = _lengths(call, side)
        if lengths is not None and "mask" not in call.tensors:  # which has a column for each key
            longest = max(int(lengths.max()), 1)
            bounds[place] = min(bounds[place], longest + -longest % _BOUND_STEP)
    return call._replace(integers=tuple(bounds))


def require_zero(call: Call, side: str) -> torch.Tensor | None:
    """For a side with no rows, or a bound of 0. The factor is `require`'s, if it has lengths."""
    operand, lengths = call.tensors[side[0]], _lengths(call, side)
    if lengths is None or 0 in operand.shape[1::2] or not call.tensors["q"].shape[0]:
        return None
    name = f"seqlens_{side}" if f"seqlens_{side}" in call.tensors else _STARTS[side]
    cause = f"{_BOUNDS[side]} is 0" if operand.numel() else "its operand has no rows"
    message = f"{name} gives a length that is not 0, but {cause}"
    factor: torch.Tensor = require(lengths == 0, message)
    return factor
