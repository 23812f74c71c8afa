"""An oracle for `attention` in plain torch, which shares no code with the compiler."""

import math

import pytest
import torch

import sdpa_graph
from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.arguments import prepare

REFERENCE = pytest.param("reference", "cpu", id="reference")
INTERPRETER = pytest.param("interpreter", "cpu", id="interpreter")
GPU = pytest.param("auto", "cuda", id="gpu", marks=pytest.mark.gpu)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def on(*places):
    """Runs a test with each `backend` and `device`."""
    return pytest.mark.parametrize(("backend", "device"), places)


def randn(*shape, dtype=torch.bfloat16, device="cpu", requires_grad=True):
    return torch.randn(shape).to(device, dtype).requires_grad_(requires_grad)


def call_of(*args, **kwargs):
    """The checked `Call` for these arguments of `attention`."""
    return prepare(signatures.bind(signatures.attention, args, kwargs))[0]


def standard_slopes(heads):
    n = 2 ** int(math.log2(heads))
    first = [2 ** (-8 * (h + 1) / n) for h in range(n)]
    return torch.tensor(first + [2 ** (-4 * (2 * h + 1) / n) for h in range(heads - n)])


def plain_attention(
    query,
    key,
    value,
    attn_mask=None,
    is_causal=False,
    scale=None,
    enable_gqa=False,
    seqlens_q=None,
    seqlens_kv=None,
    cu_seqlens=None,
    cu_seqlens_kv=None,
    max_seqlen=None,
    max_seqlen_kv=None,
    page_table=None,
    deterministic=False,
    alignment=None,
    **options,
):
    """(O, LSE), one sequence at a time, in the operands' type. Packed ones are (T, H, D)."""
    is_packed = cu_seqlens is not None
    cu_seqlens_kv = cu_seqlens if cu_seqlens_kv is None else cu_seqlens_kv
    alignment = alignment or ("top_left" if page_table is None else "bottom_right")
    o = query.new_zeros((*query.shape[:-1], value.shape[-1]))
    lse_type = torch.promote_types(query.dtype, torch.float32)
    lse = query.new_full(query.shape[:-1], -math.inf, dtype=lse_type)

    def rows(x, b, starts, lengths):
        x = x[b] if starts is None else x[starts[b] : starts[b + 1]].transpose(0, 1)
        return x if lengths is None else x[:, : lengths[b]]

    for b in range(len(cu_seqlens) - 1 if is_packed else len(query)):
        q = rows(query, b, cu_seqlens, seqlens_q)
        if page_table is None:
            k, v = (rows(x, b, cu_seqlens_kv, seqlens_kv) for x in (key, value))
        else:
            j = torch.arange(int(seqlens_kv[b]), device=key.device)
            place = page_table[b, j // key.shape[2]].long(), slice(None), j % key.shape[2]
            k, v = key[place].transpose(0, 1), value[place].transpose(0, 1)
        mask = attn_mask
        if mask is not None:
            mask = mask.expand(*query.shape[:3], -1)[b, :, : q.shape[1], : k.shape[1]]
        shift = k.shape[1] - q.shape[1] if alignment == "bottom_right" else 0
        own_o, own_lse = _sequence(b, q, k, v, mask, is_causal, scale, shift, **options)
        rows(o, b, cu_seqlens, seqlens_q).copy_(own_o)
        rows(lse, b, cu_seqlens, seqlens_q).copy_(own_lse)
    return o, lse


def _sequence(
    b, q, k, v, mask, is_causal, scale, shift,
    window=None, softcap=None, alibi=False, sinks=None, score_mod=None, mask_mod=None,
):  # fmt: skip
    heads, device = len(q), q.device
    k, v = (x.repeat_interleave(heads // len(x), 0) for x in (k, v))
    s = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32))
    s = s * (q.shape[-1] ** -0.5 if scale is None else scale)
    h, i, j = torch.meshgrid(*(torch.arange(n, device=device) for n in s.shape), indexing="ij")
    distance, keep = j - i - shift, torch.ones_like(s, dtype=torch.bool)
    if softcap is not None:
        s = softcap * torch.tanh(s / softcap)
    if score_mod is not None:
        s = score_mod(s, torch.full_like(h, b), h, i, j)
    if mask is not None:
        s, keep = (s, keep & mask) if mask.dtype == torch.bool else (s + mask, keep)
    if alibi is not False:
        slopes = standard_slopes(heads).to(device) if alibi is True else _of_sequence(alibi, b)
        s = s - slopes[:, None, None] * distance.abs()
    left, right = window or (None, None)
    if left is not None:
        keep = keep & (distance >= -left)
    if is_causal or right is not None:
        keep = keep & (distance <= (0 if is_causal else right))
    if mask_mod is not None:
        keep = keep & mask_mod(torch.full_like(h, b), h, i, j)

    sink = s.new_full((heads,), -math.inf) if sinks is None else _of_sequence(sinks, b).to(s.dtype)
    s = torch.cat(
        [s.masked_fill(~keep, -math.inf), sink[:, None, None].expand(*s.shape[:2], 1)], -1
    )
    is_empty = s.isneginf().all(-1, keepdim=True)
    s = s.masked_fill(is_empty, 0.0)
    weights = s.softmax(-1).masked_fill(is_empty, 0.0)[..., :-1]
    return weights.to(v.dtype) @ v, s.logsumexp(-1).masked_fill(is_empty[..., 0], -math.inf)


def _of_sequence(per_head, b):
    return per_head if per_head.ndim == 1 else per_head[min(b, len(per_head) - 1)]


def results_and_gradients(function, arguments, uses_lse=True, dtype=None):
    """O, LSE and the gradient of each argument that requires one, under a fixed random loss."""
    leaves = {
        name: x.detach().to(dtype or x.dtype).requires_grad_()
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and x.requires_grad
    }
    floats = {
        name: x.to(dtype)
        for name, x in arguments.items()
        if dtype and isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    o, lse = function(**arguments | floats | leaves)
    generator = torch.Generator().manual_seed(1)
    d_o, d_lse = (torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in (o, lse))
    found = {"o": o.detach(), "lse": lse.detach()}
    if leaves:
        outputs, incoming = ((o, lse), (d_o, d_lse)) if uses_lse else (o, d_o)
        gradients = torch.autograd.grad(
            outputs, [*leaves.values()], incoming, materialize_grads=True
        )
        found |= {f"d_{name}": x for name, x in zip(leaves, gradients, strict=True)}
    return found


def assert_matches_float64(query, key, value, backend="auto", uses_lse=True, **options):
    """Each result may err twice as much as plain attention in the same type, or 1e-4 in fp32."""
    arguments = {"query": query, "key": key, "value": value, **options}
    given = arguments | {"backend": backend, "return_lse": True}
    ours = results_and_gradients(sdpa_graph.attention, given, uses_lse)
    exact = results_and_gradients(plain_attention, arguments, uses_lse, torch.float64)
    plain = results_and_gradients(plain_attention, arguments, uses_lse)
    for name, want in exact.items():
        assert (ours[name].shape, ours[name].dtype) == (want.shape, plain[name].dtype), name
        assert torch.equal(ours[name].isneginf(), want.isneginf()), name
        got, rough, want = (x.double()[~want.isneginf()] for x in (ours[name], plain[name], want))
        floor = 1e-4 * max(want.norm(), math.sqrt(want.numel()))
        error, limit = (got - want).norm(), 2 * (rough - want).norm() + floor
        assert error <= limit, f"{name} is off by {error:.3g}, and may be by {limit:.3g}"
    return ours
