"""Inputs of the kinds that have broken other attention kernels, under the default recipe."""

import math
from functools import partial

import pytest
import torch

import sdpa_graph
from tests.pytorch.fp8.support import assert_same, error, exact_step, limit, step
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, on
from tests.pytorch.test_hard_cases import (
    _fresh_memory_holds_nan,  # noqa: F401 (it applies to every test here too)
    assert_all_zero,
    assert_rows,
    far_apart,
    filled,
    ints,
    packed,
    qkv,
    with_nan_past,
)

SLOWLY_INTERPRETED = pytest.param(*INTERPRETER.values, marks=pytest.mark.slow, id="interpreter")
everywhere = on(REFERENCE, SLOWLY_INTERPRETED, GPU)
LOW_CAUSAL = {"is_causal": True, "alignment": "bottom_right"}


def batch_with(q, k, v, d_o=None):
    d_o = torch.randn(*q.shape[:-1], v.shape[-1]).to(q) if d_o is None else d_o
    return {"q": q, "k": k, "v": v, "d_o": d_o}


def run(backend, q, k, v, d_o=None, **options):
    """The results, and the gradients for `d_o` or else for ones."""
    batch = batch_with(q, k, v, torch.ones_like(q) if d_o is None else d_o)
    return step(sdpa_graph.Fp8Attention(backend=backend), batch, **options)


def assert_like_float64(backend, q, k, v, **options):
    """A row that takes no part, and so is 0 in float64, must be 0 exactly."""
    batch = batch_with(q, k, v)
    found, exact = run(backend, **batch, **options), exact_step(batch, **options)
    for name, want in exact.items():
        assert error(found[name], want) < limit("block", name), name
        assert_all_zero(found[name][~exact["o" if name in ("o", "d_q") else "d_v"].any(-1)])


def corner(device):
    is_live = torch.arange(8, device=device) < 4
    return qkv(device, 8, heads=(8, 8), d=8), {"attn_mask": is_live & is_live[:, None]}


def band_as_bias(device):
    band = torch.ones(600, 600, device=device).tril().triu(-9)
    return qkv(device, 600), {"attn_mask": band.log().bfloat16()}


def without_some_queries(queries, keys, heads, d, device):
    operands, options = packed(device, queries, keys, heads=heads, d=d)
    return operands, options | LOW_CAUSAL


def low_logits(length, device):
    """One feature takes 120 from every logit."""
    q, k, v = (x.detach() for x in qkv(device, length))
    q[..., 0], k[..., 0] = 4, -240
    return (q, k, v), {"attn_mask": torch.ones(length, length, dtype=torch.bool, device=device)}


def cache_with_nan(device):
    q, k, v = qkv(device, 1, 128, batch=4, heads=(8, 8))
    lengths = ints([32, 64, 96, 48], device)
    return (q, with_nan_past(lengths, k), with_nan_past(lengths, v)), {"seqlens_kv": lengths}


def expanded_wide_head(device):
    q, k, v = qkv(device, 33, heads=(8, 1), d=512)
    return (q, k.expand_as(q), v.expand_as(q)), {"attn_mask": torch.rand(33, 33).to(device) < 0.7}


def fp32_bias_beside_fp16(device):
    operands = qkv(device, 32, batch=2, heads=(4, 4), d=16, dtype=torch.float16)
    return operands, {"attn_mask": torch.ones(32, 32, device=device).tril().log()}


def nan_past_the_features(d, device):
    past = torch.arange(128, device=device) >= d
    operands = qkv(device, 1, 77, batch=2, heads=(8, 2), d=128)
    return [x.masked_fill(past, math.nan)[..., :d] for x in operands], {"enable_gqa": True}


def distances_added(device):
    return qkv(device, 1025), {"is_causal": True, "score_mod": lambda s, b, h, i, j: s + (i - j)}


def table_as_wide_as_the_band(device):
    table = torch.randn(64).to(device)

    def score_mod(s, b, h, i, j):
        is_oracle = s.dtype == torch.float64  # which reads the table under the mask too
        return s + table[(i - j).clamp(0, 63) if is_oracle else i - j]

    return qkv(device, 256), {"window": (63, 0), "score_mod": score_mod}


CASES = {
    "only a corner is shown": corner,
    "whole tiles of -inf": band_as_bias,
    "first and last without queries": partial(
        without_some_queries, [0, 12, 8, 0], [25, 17, 8, 30], (4, 1), 256
    ),
    "first without queries": partial(without_some_queries, [0, 5], [7, 5], (4, 4), 64),
    "without keys too": partial(without_some_queries, [0, 1, 0, 1], [0, 3, 0, 5], (9, 3), 64),
    **{f"low logits of {length}": partial(low_logits, length) for length in (64, 192, 704)},
    "NaN past the lengths": cache_with_nan,
    "an expanded head of 512": expanded_wide_head,
    "an fp32 bias beside fp16": fp32_bias_beside_fp16,
    **{f"NaN past {d} features": partial(nan_past_the_features, d) for d in (40, 72, 80, 96)},
    "ALiBi of six heads": lambda device: (qkv(device, 40, heads=(6, 6)), {"alibi": True}),
    "distances added": distances_added,
    "a table as wide as the band": table_as_wide_as_the_band,
    "a negative scale": lambda device: (qkv(device, 130), {"is_causal": True, "scale": -0.125}),
}


@everywhere
@pytest.mark.parametrize("case", CASES)
def test_like_float64(backend, device, case):
    operands, options = CASES[case](device)
    assert_like_float64(backend, *operands, **options)


@everywhere
def test_a_boolean_mask_is_not_added_as_ones_and_zeros(backend, device):
    q, k, v = qkv(device, 1, 2)
    mask = torch.tensor([[True, False]], device=device)
    assert_rows(run(backend, filled(q, 0), k, filled(v, [1, 3]), attn_mask=mask)["o"], 1)


@everywhere
def test_masked_keys_lose_to_very_low_logits(backend, device):
    q, k, v = qkv(device, 88, 448, heads=(14, 2))
    found = run(backend, filled(q, 5), filled(k, -5), filled(v, 1), enable_gqa=True, **LOW_CAUSAL)
    assert_rows(found["o"], 1)


@everywhere
def test_more_queries_than_keys_from_the_bottom_right(backend, device):
    q, k, v = qkv(device, 5, 2)
    found = run(backend, filled(q, 0), k, filled(v, [1, 3]), **LOW_CAUSAL)
    assert_rows(found["o"], [0, 0, 0, 1, 2])
    assert_rows(found["d_v"], [1.5, 0.5])
    assert_all_zero(found["d_q"][:, :, :3])


@everywhere
def test_a_single_key_gives_no_gradient_to_the_scores(backend, device):
    operands, options = packed(device, [76, 34, 146], [1, 1, 1], d=32, dtype=torch.float16)
    found = run(backend, *(3 * x for x in operands), is_causal=True, **options)
    viewers = torch.tensor([76.0, 34, 146], device=device).view(3, 1, 1).expand(3, 1, 32)
    assert error(found["d_v"], viewers) < limit("block", "d_v")
    assert found["d_q"].abs().max() < 1e-3
    assert found["d_k"].abs().max() < 1e-3


@everywhere
def test_the_lse_of_a_sequence_without_keys(backend, device):
    q, k, v = qkv(device, 1, 4, batch=2)
    attend = partial(sdpa_graph.Fp8Attention(backend=backend), return_lse=True)
    _, lse = attend(filled(q, 0), k, v, seqlens_kv=ints([0, 4], device))
    assert lse.flatten().tolist() == pytest.approx([-math.inf, math.log(4)])


@everywhere
def test_one_huge_logit(backend, device):
    """131072 is the nearest to 133120 that has three bits of mantissa."""
    found = run(backend, *(filled(x, 133120) for x in qkv(device, 1)))
    assert_rows(found["o"], 131072)
    assert_rows(found["d_v"], 1)
    assert_all_zero(found["d_q"], found["d_k"])


@everywhere
def test_sharp_weights_still_sum_to_one(backend, device):
    queries = 8192 if device == "cuda" else 16
    q, k, v = qkv(device, queries, 8192 if backend != "interpreter" else 1024, d=128)
    found = run(backend, q, k * 64, filled(v, 1))
    assert_rows(found["o"], 1)
    assert all(x.isfinite().all() for x in found.values())


@on(SLOWLY_INTERPRETED, GPU)
@pytest.mark.parametrize("is_packed", [False, True])
def test_rows_past_2_to_the_31(backend, device, is_packed):
    operands, options = packed(device, [128, 2], [128, 2]) if is_packed else (qkv(device, 130), {})
    tensors, attend = batch_with(*operands).values(), partial(run, backend, deterministic=True)
    assert_same(attend(*far_apart(*tensors), **options), attend(*tensors, **options))


@on(GPU)
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_more_sequences_or_heads_than_a_grid_s_later_axes_take(backend, device, batch, heads):
    q, k, v, d_o = torch.randint(-7, 8, (4, batch, heads, 1, 16)).to(device, torch.bfloat16)
    found = run(backend, q, k, v, d_o)
    assert torch.equal(found["o"], v)
    assert torch.equal(found["d_v"], d_o)


@everywhere
def test_the_lse_of_a_pack_by_token_and_by_head(backend, device):
    operands, options = packed(device, [5, 9], [5, 9], heads=(4, 4))
    attend = partial(sdpa_graph.Fp8Attention(backend=backend), return_lse=True, **options)
    heads_first = (x.transpose(0, 1)[None].contiguous() for x in operands)
    torch.testing.assert_close(attend(*heads_first)[1], attend(*operands)[1].T[None])


@on(REFERENCE, GPU)
def test_each_head_drops_its_own_weights(backend, device):
    """On a GPU, the last head's scores come after 2**32 others."""
    operands = qkv(device, 4096 if device == "cuda" else 16, d=16)
    found = run(backend, *(x.expand(1, 257, -1, -1) for x in operands), dropout_p=0.5)
    for name in ("o", "d_v"):
        assert len(found[name][0].flatten(1).float().unique(dim=0)) == 257


@everywhere
def test_a_window_counts_the_keys_beside_the_diagonal(backend, device):
    q, k, v = qkv(device, 8)
    for options in ({"is_causal": True, "window": (2, None)}, {"window": (2, 0)}):
        found = run(backend, filled(q, 0), k, filled(v, range(8)), **options)
        assert_rows(found["o"], [0, 0.5, 1, 2, 3, 4, 5, 6])


@everywhere
def test_a_bias_is_added_after_the_cap(backend, device):
    q, k, v = qkv(device, 1, 2)
    bias = torch.tensor([[0.0, 4.0]], device=device)
    found = run(backend, filled(q, 0), k, filled(v, [0, 1]), attn_mask=bias, softcap=1.0)
    assert_rows(found["o"], 0.982)


@everywhere
@pytest.mark.parametrize("options", [{"scale": 0.0}, {"score_mod": lambda s, b, h, i, j: 0}])
def test_scores_that_are_all_zero(backend, device, options):
    q, k, v = qkv(device, 16)
    found = run(backend, q, k, filled(v, range(16)), is_causal=True, **options)
    assert_rows(found["o"], [i / 2 for i in range(16)])
    assert_all_zero(found["d_q"], found["d_k"])


@everywhere
def test_parts_of_unequal_lengths_merge_by_their_weights(backend, device):
    attend, parts = partial(sdpa_graph.Fp8Attention(backend=backend), return_lse=True), []
    for keys, value in ((3072, 0), (64, 1)):
        q, k, v = qkv(device, 1, keys)
        parts.append(attend(filled(q, 0), k, filled(v, value)))
    assert_rows(sdpa_graph.merge_attention(*zip(*parts, strict=True))[0], 64 / 3136)


@everywhere
def test_a_sink_counts_once_however_the_keys_are_split(backend, device):
    sink = torch.full((1,), 5.0, device=device)
    for keys in (50, 600, 2000):
        q, k, v = qkv(device, 1, keys)
        options = {"sinks": sink, "window": (500, 0), "alignment": "bottom_right"}
        seen = min(keys, 501)
        found = run(backend, filled(q, 0), k, filled(v, 1), **options)
        assert_rows(found["o"], seen / (seen + math.exp(5)))


@everywhere
def test_no_call_is_taken_for_the_last(backend, device):
    for dtype in (torch.bfloat16, torch.float16):
        q, k, v = operands = qkv(device, 40, batch=2, heads=(2, 2), dtype=dtype)
        alone = (x.as_strided((1, *x.shape[1:]), (0, *x.stride()[1:])) for x in operands)
        assert_like_float64(backend, *alone)
        assert_like_float64(backend, q, k, v)
        assert_like_float64(backend, q, *torch.stack([k, v], 3).unbind(3))
    assert_like_float64(backend, q, k, v, score_mod=lambda s, b, h, i, j: s * 2)
    assert_like_float64(backend, q, k, v, score_mod=lambda s, b, h, i, j: -s)


@pytest.mark.gpu
def test_a_cuda_graph_follows_its_lengths():
    batch, lengths = batch_with(*qkv("cuda", 4, 2048)), ints([16], "cuda")
    attend = partial(step, sdpa_graph.Fp8Attention(), batch, deterministic=True)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = attend(seqlens_kv=lengths)
    lengths.fill_(2000)
    graph.replay()
    assert_same(found, attend(seqlens_kv=lengths))


@pytest.mark.gpu
def test_each_replay_drops_anew_and_its_backward_drops_the_same():
    """With identities for V and dO, O is the weights that were kept, and dV their transpose."""
    q, k, _ = qkv("cuda", 128, d=128)
    identity, masks = torch.eye(128).to(q)[None, None], []
    attend, batch = sdpa_graph.Fp8Attention(), batch_with(filled(q, 0), k, identity, identity)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(attend, batch, dropout_p=0.5)
    for _ in range(2):
        graph.replay()
        masks.append(found["o"] != 0)
        assert torch.equal(found["d_v"].mT != 0, masks[-1])
    assert not torch.equal(*masks)
