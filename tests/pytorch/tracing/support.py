"""Attention with mods, and its twin in float64 that runs the mods on broadcast indices."""

import math
from functools import partial
from types import SimpleNamespace

import torch

import sdpa_graph

B, H, Q, KV, D = 2, 3, 9, 13, 16


def indices(*sizes, device="cpu"):
    ranges = (torch.arange(size, dtype=torch.int32, device=device) for size in sizes)
    return torch.meshgrid(*ranges, indexing="ij")


def plain(q, k, v, score_mod=None, mask_mod=None):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    shape = scores.shape
    at = partial(indices, *shape, device=q.device)
    if score_mod is not None:
        changed = score_mod(scores.clone(), *(index.clone() for index in at()))
        scores = torch.as_tensor(changed, dtype=q.dtype, device=q.device).expand(shape)
    if mask_mod is not None:
        keep = torch.as_tensor(mask_mod(*(index.clone() for index in at())), device=q.device)
        scores = scores.masked_fill(~keep, -math.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_empty, 0.0)
    o = scores.softmax(-1).masked_fill(is_empty, 0.0) @ v
    return o, scores.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def inputs(queries=Q, keys=KV, batch=B, device="cpu"):
    """Q, K, V and the tensors that the tests' mods capture."""
    generator = torch.Generator().manual_seed(0)
    randn = partial(torch.randn, generator=generator)
    randint = partial(torch.randint, generator=generator)
    tensors = {
        "q": randn(batch, H, queries, D),
        "k": randn(batch, H, keys, D),
        "v": randn(batch, H, keys, D),
        "scalar": randn(()),
        "slopes": randn(H),
        "table": randn(H, 64),
        "bias": randn(batch, H, queries, keys),
        "documents": randint(3, (batch, max(queries, keys))).sort().values,
        "lengths": randint(1, keys, (batch,)).int(),
        "padding": randint(4, (batch, keys)) > 0,
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def results(function, tensors, dtype):
    """O, LSE and every gradient of `function(t)`, where `t` has the tensors as attributes."""
    floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
    leaves = {name: x.detach().to(dtype).requires_grad_() for name, x in floats.items()}
    o, lse = function(SimpleNamespace(**tensors | leaves))
    generator = torch.Generator().manual_seed(1)
    d_o, d_lse = (torch.randn(x.shape, generator=generator).to(x) for x in (o, lse))
    loss = (o * d_o).sum() + (lse.nan_to_num(neginf=0.0) * d_lse).sum()
    gradients = torch.autograd.grad(loss, [*leaves.values()], materialize_grads=True)
    return {"o": o, "lse": lse} | {f"d_{n}": x for n, x in zip(leaves, gradients, strict=True)}


def assert_same(ours, exact):
    for name, want in exact.items():
        largest = want.nan_to_num(neginf=0.0).abs().max().item()
        torch.testing.assert_close(
            ours[name].double(),
            want,
            rtol=0,
            atol=2e-5 * max(largest, 1.0),
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_matches(score_mod=None, mask_mod=None, backend="reference", device="cpu", **sizes):
    """Each mod takes the namespace of tensors ahead of its own arguments."""

    def run(attention, t):
        mods = {"score_mod": score_mod, "mask_mod": mask_mod}
        return attention(t.q, t.k, t.v, **{n: partial(m, t) for n, m in mods.items() if m})

    tensors = inputs(device=device, **sizes)
    attention = partial(sdpa_graph.attention, return_lse=True, backend=backend)
    ours = results(partial(run, attention), tensors, torch.float32)
    assert_same(ours, results(partial(run, plain), tensors, torch.float64))
    return ours


def assert_exact(function, xs, ys, backend="reference", device="cpu"):
    """`function` gives torch's dtype and torch's very value for each pair of an x and a y."""
    want = function(*(each.clone() for each in torch.broadcast_tensors(xs[:, None], ys)))
    xs, ys, want = xs.to(device), ys.to(device), want.to(device)

    def is_right(b, h, i, j):
        got = function(xs[i], ys[j])
        assert got.dtype == want.dtype
        return (got == want[i, j]) | got.isnan() & want[i, j].isnan()

    # With these, O[i, j] is nonzero where the mask keeps (i, j).
    q, k = (torch.zeros(1, 1, len(each), 32, device=device) for each in (xs, ys))
    v = torch.eye(len(ys), 32, device=device)[None, None]
    o = sdpa_graph.attention(q, k, v, mask_mod=is_right, backend=backend)[0, 0, :, : len(ys)]
    assert [(xs[i].item(), ys[j].item()) for i, j in (o == 0).nonzero()] == []
