"""`attention` beside eager attention in fp32, whose mods wrap and round as torch does."""

import math

import torch

import sdpa_graph

FEATURES = 16


def eager(q, k, v, attn_mask=None, score_mod=None, mask_mod=None):
    scores = q @ k.mT / math.sqrt(FEATURES)
    ranges = (torch.arange(n, dtype=torch.int32, device=q.device) for n in scores.shape)
    at = torch.meshgrid(*ranges, indexing="ij")
    if score_mod is not None:
        scores = score_mod(scores, *at)
    if attn_mask is not None:
        scores = scores + attn_mask
    if mask_mod is not None:
        scores = scores.masked_fill(~mask_mod(*at), -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0.0).softmax(-1).masked_fill(is_empty, 0.0) @ v


def assert_matches_eager(shape, backend, device, **options):
    """O and every gradient, for scores of that shape. Under a bias of NaN, only O and dQ."""
    generator = torch.Generator().manual_seed(0)
    batch, heads, rows, keys = shape
    q, k, v, d_o = (
        torch.randn(batch, heads, n, FEATURES, generator=generator).to(device).requires_grad_()
        for n in (rows, keys, keys, rows)
    )
    leaves = {"dQ": q, "dK": k, "dV": v}
    if "attn_mask" in options:
        leaves["dBias"] = options["attn_mask"]

    def results(o):
        gradients = torch.autograd.grad(o, [*leaves.values()], d_o, materialize_grads=True)
        return {"O": o, **dict(zip(leaves, gradients, strict=True))}

    ours = results(sdpa_graph.attention(q, k, v, backend=backend, **options))
    theirs = results(eager(q, k, v, **options))
    has_nan = "attn_mask" in options and not (options["attn_mask"] < math.inf).all()
    if has_nan:  # how far it spreads among the keys that the row does not see is left open
        ours, theirs = ({name: x[name] for name in ("O", "dQ")} for x in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, equal_nan=has_nan)
