"""Attention with every option, in plain torch. Nothing here may import the compiler.

There are two accounts of it, which a test holds against each other: autograd, and the documented
formulas, which can round where a kernel must.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.support.oracle import WEIGHT_UNIT, group_sum, rounded, running_peak, shared


@dataclass(frozen=True)
class Problem:
    """Operands are float64, and already multiplied by their descales."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    do: torch.Tensor
    scale: float
    keep: torch.Tensor
    has_query: torch.Tensor
    score_mod: Callable  # of the scores and, by name, the parameters
    parameters: dict  # each gets a gradient; "sink_token" is the sink
    dropout: torch.Tensor  # the mask times its scale
    d_stats: torch.Tensor

    def logits(self, s, parameters):
        """The masked scores, and a last column for the sink."""
        s = self.score_mod(s, **parameters).masked_fill(~self.keep, -torch.inf)
        sink = parameters.get("sink_token", s.new_tensor(-torch.inf))
        sink = torch.where(self.has_query, sink, -torch.inf).expand(*s.shape[:3], 1)
        return torch.cat([s, sink], -1)

    def products(self, q, k):
        return (q * self.scale) @ shared(k, q.shape[1]).mT


def _leaves(tensors, dtype):
    return {name: x.to(dtype).clone().requires_grad_() for name, x in tensors.items()}


def _gradients(outputs, leaves, gradients):
    found = torch.autograd.grad(outputs, list(leaves.values()), gradients, materialize_grads=True)
    return {f"d_{name}": x for name, x in zip(leaves, found, strict=True)}


def by_autograd(problem, dtype=torch.float64):
    """A narrower `dtype` gives plain attention: matmuls in that type, and the softmax in fp32."""
    wide = torch.promote_types(dtype, torch.float32)
    operands = _leaves({"q": problem.q, "k": problem.k, "v": problem.v}, dtype)
    parameters = _leaves(problem.parameters, wide)
    q, k, v = operands.values()
    logits = problem.logits(problem.products(q, k).to(wide), parameters)
    is_empty = (logits == -torch.inf).all(-1, keepdim=True)
    logits = logits.masked_fill(is_empty, 0)
    p = logits.softmax(-1).masked_fill(is_empty, 0)[..., :-1]
    o = (p * problem.dropout.to(wide)).to(dtype) @ shared(v, q.shape[1])
    stats = logits.logsumexp(-1, keepdim=True).masked_fill(is_empty, -torch.inf)
    incoming = problem.do.to(dtype), problem.d_stats.to(wide)
    results = {"O": o, "Stats": stats, **_gradients((o, stats), operands | parameters, incoming)}
    return {name: x.detach().double() for name, x in results.items()}


def forward_formulas(problem, weight_type=None, tile=None):
    """Weights are rounded relative to the running peak of a pass over tiles of keys."""
    logits = problem.logits(problem.products(problem.q, problem.k), problem.parameters)
    s, stats = logits[..., :-1], logits.logsumexp(-1, keepdim=True)
    normaliser, peak = stats.nan_to_num(neginf=torch.inf), running_peak(s, tile or s.shape[-1])
    unit = WEIGHT_UNIT if weight_type and weight_type.itemsize == 1 else 1.0
    weights = rounded(unit * (s - peak).exp(), weight_type) / unit
    weights = (weights * (peak - normaliser).exp()).masked_fill(s == -torch.inf, 0)
    score_max = logits.amax(-1, keepdim=True)
    return {
        "O": (weights * problem.dropout) @ shared(problem.v, s.shape[1]),
        "Stats": stats,
        "score_max": score_max,
        "score_sum_exp": (logits - score_max.nan_to_num(neginf=0.0)).exp().sum(-1, keepdim=True),
        "weights": (s - normaliser).exp() * problem.dropout,
    }


def backward_formulas(problem, o, stats, round_p=lambda p: p, round_ds=lambda ds: ds):
    heads = problem.q.shape[1]
    leaves = _leaves({"s": problem.products(problem.q, problem.k), **problem.parameters}, o.dtype)
    logits = problem.logits(leaves["s"], {name: leaves[name] for name in problem.parameters})
    p = (logits.detach() - stats.nan_to_num(neginf=torch.inf)).exp()
    delta = (problem.do * o).sum(-1, keepdim=True) - problem.d_stats
    dp = problem.do @ shared(problem.v, heads).mT * problem.dropout
    gradients = _gradients(logits, leaves, p * (torch.nn.functional.pad(dp, (0, 1)) - delta))
    ds = gradients.pop("d_s") * problem.scale
    weights = round_p(p[..., :-1] * problem.dropout)
    return gradients | {
        "d_q": round_ds(ds) @ shared(problem.k, heads),
        "d_k": group_sum(round_ds(ds).mT @ problem.q, problem.k.shape[1]),
        "d_v": group_sum(weights.mT @ problem.do, problem.v.shape[1]),
        "ds": ds,
    }
