"""Reads a library's dropout mask back out of the very kernel that is raced.

Each library has a generator of its own. With Q at zero the weights are all equal, and where V is
an identity matrix over some keys, O is then nonzero just where those keys were kept.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from sdpa_graph.bench.cases import DROPOUT_RATE, Shape
from sdpa_graph.bench.entrants import Built

# A generator may round the rate to a 256th.
_RATE_TOLERANCE, _DEVIATIONS = 1 / 256, 5


def kept_scores(shape: Shape, forward: Built, inputs: Mapping[str, Tensor]) -> Tensor:
    """(batch, heads, queries, keys). Raises if the share that is dropped is not the one asked."""
    q, v = (torch.zeros_like(inputs[port]) for port in ("q", "v"))
    launch, features = forward({**inputs, "q": q, "v": v}), v.shape[-1]
    kept = q.new_empty((*q.shape[:3], shape.length), dtype=torch.bool)
    for start in range(0, shape.length, features):
        keys = slice(start, start + features)
        identity = v.zero_()[:, :, keys]
        identity.diagonal(dim1=2, dim2=3).fill_(1)
        kept[..., keys] = launch()["o"][..., : identity.shape[2]] != 0

    visible = shape.heads * (shape.visible_scores + shape.causal * shape.batch * shape.length / 2)
    rate = 1 - sum(int(each.count_nonzero()) for each in kept) / visible
    if abs(rate - DROPOUT_RATE) > _RATE_TOLERANCE + _DEVIATIONS * (DROPOUT_RATE / visible) ** 0.5:
        raise RuntimeError(f"it drops {rate:.3f} of the weights, not {DROPOUT_RATE}")
    return kept
