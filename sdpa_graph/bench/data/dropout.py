"""Reads a library's dropout mask back out of its own forward kernel.

Each library has a generator of its own. With Q at zero the weights are all equal, and where V is
an identity matrix over some keys, O is then nonzero just where those keys were kept.
"""

import torch
from torch import Tensor

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants.adapter import Adapter
from sdpa_graph.bench.rows.problem import Pass

# A generator may round the rate to a 256th.
_RATE_TOLERANCE, _DEVIATIONS = 1 / 256, 5


def kept_scores(inputs: Inputs, adapter: Adapter, setting: dict[str, object]) -> Tensor:
    """(batch, heads, queries, keys). Raises if the share that is dropped is not the one asked."""
    p, probe = inputs.problem, inputs.copy_for(inputs.problem)
    q = probe.tensors["q"] = probe.allocate("q")
    launch, length = adapter.bind(probe, Pass.FORWARD, **setting), max(p.key_lengths)
    kept, count = q.new_empty((*q.shape[:3], length), dtype=torch.bool), 0
    for start in range(0, length, p.value_size):
        keys = slice(start, start + p.value_size)
        identity = probe.tensors["v"].zero_()[:, :, keys]
        identity.diagonal(dim1=2, dim2=3).fill_(1)
        torch.manual_seed(0)
        kept[..., keys] = launch.run()["o"][..., : identity.shape[2]] != 0
        count += int(kept[..., keys].count_nonzero())

    visible = p.heads * (p.visible_scores + p.causal * p.batch * length / 2)
    rate = 1 - count / visible
    if abs(rate - p.dropout) > _RATE_TOLERANCE + _DEVIATIONS * (p.dropout / visible) ** 0.5:
        raise RuntimeError(f"it drops {rate:.3f} of the weights, not {p.dropout}")
    return kept
