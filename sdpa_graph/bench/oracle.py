"""Attention and its gradients in float64, a block of rows at a time."""

import torch
from torch import Tensor

_BLOCK_ELEMENTS = 2**26


def exact_attention(
    q: Tensor, k: Tensor, v: Tensor, dO: Tensor, attn_scale: float, causal: bool
) -> dict[str, Tensor]:
    """Every output of the forward and backward nodes, by port and unscaled."""
    batch, heads, length, _ = q.shape
    group = heads // k.shape[1]
    q, dO = q.double(), dO.double()
    k, v = (x.double().repeat_interleave(group, 1) for x in (k, v))
    o, dq, dk, dv = (torch.zeros_like(x) for x in (dO, q, k, v))
    stats = q.new_zeros(batch, heads, length, 1)
    amax_s, amax_dp = q.new_zeros(()), q.new_zeros(())
    positions = torch.arange(length, device=q.device)

    block_rows = max(_BLOCK_ELEMENTS // (batch * heads * length), 1)
    for start in range(0, length, block_rows):
        i = slice(start, start + block_rows)
        j = slice(i.stop if causal else None)
        s = (attn_scale * q[:, :, i]) @ k[:, :, j].mT
        if causal:
            s.masked_fill_(positions[j] > positions[i, None], -torch.inf)
        stats[:, :, i] = s.logsumexp(-1, keepdim=True)
        p = s.sub_(stats[:, :, i]).exp_()
        o[:, :, i] = p @ v[:, :, j]

        delta = (dO[:, :, i] * o[:, :, i]).sum(-1, keepdim=True)
        ds = (dO[:, :, i] @ v[:, :, j].mT).sub_(delta).mul_(p).mul_(attn_scale)
        dq[:, :, i] = ds @ k[:, :, j]
        dk[:, :, j] += ds.mT @ q[:, :, i]
        dv[:, :, j] += p.mT @ dO[:, :, i]
        amax_s, amax_dp = amax_s.maximum(p.max()), amax_dp.maximum(ds.abs_().max())

    dk, dv = (x.unflatten(1, (-1, group)).sum(2) for x in (dk, dv))
    results = {"o": o, "dQ": dq, "dK": dk, "dV": dv}
    amaxes = {f"amax_{port}": x.abs().max() for port, x in results.items()}
    return {**results, **amaxes, "stats": stats, "amax_s": amax_s, "amax_dP": amax_dp}
