"""Attention and its gradients in float64, a block of rows at a time."""

from collections.abc import Mapping

import torch
from torch import Tensor

from sdpa_graph.bench import variants
from sdpa_graph.bench.cases import DROPOUT_RATE, Shape

_BLOCK_ELEMENTS = 2**26


def exact_attention(
    shape: Shape, tensors: Mapping[str, Tensor], kept: Tensor | None = None
) -> dict[str, Tensor]:
    """Every output of the forward and backward nodes, by port and unscaled.

    `tensors` has the options' tensors, and Q, K, V and dO for the first sequences and heads.
    `kept` is dropout's mask. A row that sees no key gives zeros, in Stats too.
    """
    q, k, v, dO = (tensors[port].double() for port in ("q", "k", "v", "dO"))
    batch, heads, queries, _ = q.shape
    group = heads // k.shape[1]
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    o, dq, dk, dv = (torch.zeros_like(x) for x in (dO, q, k, v))
    stats = q.new_zeros(batch, heads, queries, 1)
    amax_s, amax_dp = q.new_zeros(()), q.new_zeros(())
    learned = {"table": tensors["table"].double().requires_grad_()} if "table" in tensors else {}
    score_mod = variants.score_mod(shape, {**tensors, **learned})
    mask_mod = variants.mask_mod(shape, tensors)
    positions = torch.arange(max(batch, heads, shape.length), device=q.device)
    b, h = positions[:batch].view(-1, 1, 1, 1), positions[:heads].view(-1, 1, 1)

    block_rows = max(_BLOCK_ELEMENTS // (batch * heads * shape.length), 1)
    for start in range(0, queries, block_rows):
        i = slice(start, min(start + block_rows, queries))
        first_key = max(start - shape.window, 0) if shape.window else 0
        j = slice(first_key, i.stop if shape.causal else shape.length)
        indices = b, h, positions[i, None], positions[j]
        products = s = (shape.attn_scale * q[:, :, i]) @ k[:, :, j].mT
        if score_mod:
            scores = score_mod(products.requires_grad_(), *indices)
            s = scores.detach().clone()
        if mask_mod:
            s.masked_fill_(~mask_mod(*indices), -torch.inf)
        stats[:, :, i] = s.logsumexp(-1, keepdim=True).nan_to_num(neginf=0.0)
        weights = p = s.sub_(stats[:, :, i]).exp_()
        dp = dO[:, :, i] @ v[:, :, j].mT
        if kept is not None:
            weights, dp = (x * kept[:, :, i, j] / (1 - DROPOUT_RATE) for x in (p, dp))
        o[:, :, i] = weights @ v[:, :, j]

        ds = dp.sub_((dO[:, :, i] * o[:, :, i]).sum(-1, keepdim=True)).mul_(p)
        if score_mod:
            scores.backward(ds)
            assert products.grad is not None
            ds = products.grad
        dq[:, :, i] = ds @ k[:, :, j]
        dk[:, :, j] += ds.mT @ q[:, :, i]
        dv[:, :, j] += weights.mT @ dO[:, :, i]
        amax_s, amax_dp = amax_s.maximum(weights.max()), amax_dp.maximum(ds.norm(torch.inf))

    dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (dk, dv))
    results = {"o": o, "dQ": shape.attn_scale * dq, "dK": shape.attn_scale * dk, "dV": dv}
    results |= {f"amax_{port}": x.abs().max() for port, x in results.items()}
    results |= {f"d_{port}": x.grad for port, x in learned.items() if x.grad is not None}
    return {**results, "stats": stats, "amax_s": amax_s, "amax_dP": shape.attn_scale * amax_dp}
