"""Attention in plain torch. Nothing here may import the compiler.

Tensors are (batch, heads, rows, features), and `keep` is the boolean mask of visible keys.
"""

from collections import defaultdict

import torch

# The kernels' forward pass casts this multiple of exp(score - running peak) to FP8.
WEIGHT_UNIT = 256.0


def visible(s_q, s_kv, *, causal=False, lengths=None, device="cpu"):
    i = torch.arange(s_q, device=device).view(1, 1, -1, 1)
    j = torch.arange(s_kv, device=device).view(1, 1, 1, -1)
    keep = j <= i if causal else torch.ones(1, 1, s_q, s_kv, dtype=torch.bool, device=device)
    if lengths:
        len_q, len_kv = (torch.tensor(n, device=device).view(-1, 1, 1, 1) for n in lengths)
        keep = keep & (i < len_q) & (j < len_kv)
    return keep


def shared(x, heads):
    """Keys or values, repeated for each query head of their group."""
    return x.repeat_interleave(heads // x.shape[1], 1)


def group_sum(x, heads):
    return x.unflatten(1, (heads, -1)).sum(2)


def attention(q, k, v, keep, scale, score_mod=lambda s: s):
    """O and Stats, with every step in the inputs' own type."""
    heads = q.shape[1]
    s = score_mod((q * scale) @ shared(k, heads).mT)
    is_empty = ~keep.any(-1, keepdim=True)
    s = s.masked_fill(~keep, -torch.inf).masked_fill(is_empty, 0)
    p = s.softmax(-1).masked_fill(is_empty, 0)
    return p @ shared(v, heads), s.logsumexp(-1, keepdim=True).masked_fill(is_empty, -torch.inf)


def differentiate(q, k, v, do, keep, scale, dtype=torch.float64, score_mod=lambda s: s):
    """Every result of both directions, by autograd. A 16-bit `dtype` gives plain attention."""
    q, k, v = (x.to(dtype).clone().requires_grad_() for x in (q, k, v))
    o, stats = attention(q, k, v, keep, scale, score_mod)
    dq, dk, dv = torch.autograd.grad(o, (q, k, v), do.to(dtype))
    results = {"O": o, "Stats": stats, "dQ": dq, "dK": dk, "dV": dv}
    return {name: x.detach().double() for name, x in results.items()}


def rounded(x, dtype):
    """`x` as `dtype` holds it, in float64. FP8 saturates, and None rounds nothing."""
    if dtype is None:
        return x
    if dtype.itemsize == 1:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.to(dtype).double()


def unit_scales():
    return defaultdict(lambda: 1.0)


def _fp8_scores(q, k, keep, scale, scales):
    s = q @ shared(k, q.shape[1]).mT * (scale * scales["descale_q"] * scales["descale_k"])
    return s.masked_fill(~keep, -torch.inf)


def running_peak(s, tile):
    """For each score, the largest that a pass over tiles has met. A negative `tile` runs back."""
    peaks = torch.cat([part.amax(-1, keepdim=True) for part in s.split(abs(tile), -1)], -1)
    peaks = peaks.cummax(-1).values if tile > 0 else peaks.flip(-1).cummax(-1).values.flip(-1)
    return peaks.repeat_interleave(abs(tile), -1)[..., : s.shape[-1]].nan_to_num(neginf=0.0)


def fp8_forward(q, k, v, keep, scale, scales, dtype=None, result_dtype=None, tile=None):
    """The FP8 forward node on float64 tensors, with each scale applied literally.

    Weights are rounded to `dtype` relative to the running peak of a pass over tiles of keys.
    """
    s = _fp8_scores(q, k, keep, scale, scales)
    stats = s.logsumexp(-1, keepdim=True)
    normaliser = stats.nan_to_num(neginf=torch.inf)
    peak = running_peak(s, tile or s.shape[-1])
    weights = rounded(WEIGHT_UNIT * (s - peak).exp(), dtype) / WEIGHT_UNIT
    o = (weights * (peak - normaliser).exp()) @ shared(v, q.shape[1])
    o = o * (scales["scale_s"] * scales["descale_s"] * scales["descale_v"])
    return {
        "O": rounded(o * scales["scale_o"], result_dtype),
        "Stats": stats,
        "amax_s": (s - normaliser).exp().max(),
        "amax_o": o.abs().max(),
    }


def fp8_backward(q, k, v, o, do, stats, keep, scale, scales, dtype=None, result_dtype=None):
    """The FP8 backward node on float64 tensors, with each scale applied literally."""
    heads = q.shape[1]
    p = (_fp8_scores(q, k, keep, scale, scales) - stats).exp().masked_fill(~keep, 0)
    delta = (do * o).sum(-1, keepdim=True) * (scales["descale_dO"] * scales["descale_o"])
    dp = do @ shared(v, heads).mT * (scales["descale_dO"] * scales["descale_v"])
    ds = scale * p * (dp - delta)
    p8, ds8 = rounded(p * scales["scale_s"], dtype), rounded(ds * scales["scale_dP"], dtype)
    gradients = {
        "dQ": ds8 @ shared(k, heads) * (scales["descale_dP"] * scales["descale_k"]),
        "dK": group_sum(ds8.mT @ q, k.shape[1]) * (scales["descale_dP"] * scales["descale_q"]),
        "dV": group_sum(p8.mT @ do, v.shape[1]) * (scales["descale_s"] * scales["descale_dO"]),
    }
    results = {"amax_dP": ds.abs().max()}
    for name, gradient in gradients.items():
        results[name] = rounded(gradient * scales[f"scale_{name}"], result_dtype)
        results[f"amax_{name}"] = gradient.abs().max()
    return results
