"""Whole variants of attention, and the cases that other libraries have got wrong."""

import pytest
import torch

import sdpa_graph
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, assert_matches_float64, on, randn
from tests.pytorch.tracing import variants
from tests.pytorch.tracing.support import assert_matches, inputs


@pytest.mark.parametrize("score_mod", variants.SCORE_MODS)
def test_score_mods(score_mod):
    assert_matches(score_mod)


@pytest.mark.parametrize("mask_mod", variants.MASK_MODS)
def test_mask_mods(mask_mod):
    assert_matches(mask_mod=mask_mod)


@on(INTERPRETER, GPU)
@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [
        (variants.alibi, variants.prefix_lm),
        (variants.learned_softcap, variants.documents),
        (variants.bucketed_distance, variants.padded_chunks),
    ],
)
def test_both_mods_in_kernels(score_mod, mask_mod, backend, device):
    assert_matches(score_mod, mask_mod, backend, device, queries=70, keys=83, batch=1)


@on(REFERENCE, GPU)
def test_mods_beside_the_other_options_in_bfloat16(backend, device):
    """`h` is the query's head, and positions start again in each packed sequence."""
    assert_matches_float64(
        randn(50, 4, 64, device=device),
        *(randn(50, 2, 64, device=device) for _ in range(2)),
        backend=backend,
        enable_gqa=True,
        cu_seqlens=torch.tensor([0, 13, 50], dtype=torch.int32, device=device),
        max_seqlen=37,
        softcap=5.0,
        score_mod=lambda score, b, h, i, j: score * (h + 1) / 2 + (j % 3) * b,
        mask_mod=lambda b, h, i, j: (j < 4) | (j <= i),
    )


@on(REFERENCE, GPU)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_gradient_has_its_tensors_type(dtype, backend, device):
    t = inputs(device=device)
    table = t["table"].to(dtype).requires_grad_()

    def gradient(table):
        o = sdpa_graph.attention(
            *(t[name] for name in "qkv"),
            score_mod=lambda score, b, h, i, j: score + table[h, i - j],
            deterministic=True,
            backend=backend,
        )
        return torch.autograd.grad(o.square().sum(), table)[0]

    torch.testing.assert_close(gradient(table), gradient(table.float()).to(dtype))


def test_the_masks_of_transformers():
    masks = pytest.importorskip("transformers.masking_utils")

    def mask_mod(t, *at):
        window = masks.add_offsets_to_mask_function(
            masks.sliding_window_causal_mask_function(5), 4, 0
        )
        packed = masks.packed_sequence_mask_function(t.documents)
        padding = masks.padding_mask_function(t.padding)
        return masks.and_masks(masks.or_masks(window, packed), padding)(*at)

    assert_matches(mask_mod=mask_mod)


@on(REFERENCE, INTERPRETER)
@pytest.mark.parametrize("keeps", [True, False])
def test_a_constant_mask(keeps, backend, device):
    assert_matches(mask_mod=lambda t, b, h, i, j: keeps, backend=backend)


@on(REFERENCE, INTERPRETER)
def test_tensors_and_numbers_that_reach_no_result(backend, device):
    def score_mod(t, score, b, h, i, j):
        _ = t.table[h, j] + 5
        return score * t.slopes[h]

    def mask_mod(t, b, h, i, j):
        return t.bias[b, h, i, j] > t.slopes[h] - 2

    assert_matches(score_mod, mask_mod, backend)


def test_an_integer_score():
    assert_matches(lambda t, score, b, h, i, j: (i - j).clamp(max=2) + 0 * score.int())


@on(REFERENCE, GPU)
def test_a_bias_that_grows_to_a_thousand(backend, device):
    ours = assert_matches_float64(
        *(randn(1, 1, 1025, 64, device=device) for _ in range(3)),
        backend=backend,
        is_causal=True,
        score_mod=lambda score, b, h, i, j: score + (i - j),
    )
    assert all(result.isfinite().all() for result in ours.values())


@on(REFERENCE, INTERPRETER, GPU)
def test_a_table_that_covers_only_the_band(backend, device):
    """Hidden scores index far outside the table, and it lies between NaNs."""
    q, k, v = (randn(1, 1, 256, 16, dtype=torch.float32, device=device) for _ in range(3))
    memory = torch.full((1024,), torch.nan, device=device)
    memory[480:544] = torch.randn(64)
    table = memory[480:544].requires_grad_()
    distance = (at := torch.arange(256, device=device))[:, None] - at
    bias = table[distance.clamp(0, 63)].masked_fill((distance < 0) | (distance > 63), -torch.inf)

    o = sdpa_graph.attention(
        q,
        k,
        v,
        score_mod=lambda score, b, h, i, j: score + table[i - j],
        mask_mod=lambda b, h, i, j: (i >= j) & (i - j < 64),
        backend=backend,
    )
    exact = ((q.double() @ k.double().mT / 4 + bias).softmax(-1) @ v.double()).float()
    d_o = torch.randn_like(o)
    ours, want = ((x, *torch.autograd.grad(x, (q, k, v, table), d_o)) for x in (o, exact))
    torch.testing.assert_close(ours, want, rtol=1e-4, atol=1e-4)


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize("zero", [lambda score: 0, torch.zeros_like], ids=["number", "zeros_like"])
def test_a_score_of_zero_averages_the_values(zero, backend, device):
    q, k, v = (randn(1, 2, 16, 16, dtype=torch.float32, device=device) for _ in range(3))
    o = sdpa_graph.attention(q, k, v, score_mod=lambda s, b, h, i, j: zero(s), backend=backend)
    d_q, d_k, d_v = torch.autograd.grad(o.sum(), (q, k, v))
    torch.testing.assert_close(o, v.mean(2, keepdim=True).expand_as(o))
    torch.testing.assert_close(d_v, torch.ones_like(v))
    assert not d_q.any()
    assert not d_k.any()


@on(REFERENCE, GPU)
def test_two_lambdas_each_get_their_own_kernel(backend, device):
    for score_mod in (lambda t, s, *_: s * 2, lambda t, s, *_: -s):
        assert_matches(score_mod, backend=backend, device=device)


def test_one_function_whose_closure_changes():
    t = inputs()
    qkv = t["q"], t["k"], t["v"]

    def score_mod(score, b, h, i, j):
        return score * factor

    for factor in (2, 3, 0.5, 1, torch.tensor(4.0), torch.tensor(5.0)):
        torch.testing.assert_close(
            sdpa_graph.attention(*qkv, score_mod=score_mod),
            sdpa_graph.attention(*qkv, scale=float(factor) / 4),
        )
