"""Each keyword of `attention`, forward and backward, against float64."""

import math

import pytest
import torch

import sdpa_graph
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, assert_matches_float64, on, randn

BATCH, HEADS, QUERIES, KEYS, FEATURES = 2, 4, 70, 150, 64


def ints(numbers, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


def wide(*shape, device):
    return randn(*shape, dtype=torch.float32, device=device)


def slopes(*shape, device):
    return (torch.rand(shape) / 8).to(device)


DENSE = {
    "plain": lambda device: {},
    "causal": lambda device: {"is_causal": True, "scale": 0.2},
    "bottom_right": lambda device: {"is_causal": True, "alignment": "bottom_right"},
    "window": lambda device: {"window": (20, 5), "alignment": "bottom_right"},
    "causal_window": lambda device: {"window": (20, 5), "is_causal": True},
    "softcap_bias": lambda device: {"softcap": 1.5, "attn_mask": wide(4, 1, KEYS, device=device)},
    "alibi": lambda device: {"alibi": True},
    "slopes": lambda device: {"alibi": slopes(BATCH, HEADS, device=device), "is_causal": True},
    "shifted_alibi_sinks": lambda device: {
        "alibi": True,
        "is_causal": True,
        "alignment": "bottom_right",
        "sinks": wide(HEADS, device=device),
    },
    "sinks_by_sequence": lambda device: {"sinks": wide(BATCH, HEADS, device=device)},
    "key_lengths": lambda device: {"seqlens_kv": ints([0, 131], device)},
    "both_lengths": lambda device: {
        "seqlens_q": ints([3, 70], device),
        "seqlens_kv": ints([140, 9], device).long(),
        "is_causal": True,
        "alibi": True,
        "alignment": "bottom_right",
    },
    "deterministic": lambda device: {"deterministic": True, "is_causal": True},
}


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize("case", DENSE)
def test_dense(backend, device, case):
    torch.manual_seed(0)
    q = randn(BATCH, HEADS, QUERIES, FEATURES, device=device)
    k, v = (randn(BATCH, 2, KEYS, FEATURES, device=device) for _ in "kv")
    assert_matches_float64(q, k, v, backend, enable_gqa=True, **DENSE[case](device))


@on(REFERENCE, INTERPRETER, GPU)
def test_the_gradient_of_the_slopes(backend, device):
    """In fp32, because in bf16 the errors of so few numbers are a poor yardstick for each other."""
    torch.manual_seed(0)
    q, k, v = wide(3, BATCH, HEADS, QUERIES, 16, device=device)
    alibi = slopes(HEADS, device=device).requires_grad_()
    assert_matches_float64(q, k, v, backend, alibi=alibi, is_causal=True)


PACKED = {
    "causal": lambda device: {"is_causal": True, "max_seqlen": 80},
    "unbounded": lambda device: {"sinks": wide(HEADS, device=device)},
    "padded": lambda device: dict.fromkeys(("seqlens_q", "seqlens_kv"), ints([4, 0, 71], device)),
    "cross": lambda device: {
        "cu_seqlens_kv": ints([0, 50, 57, 90], device),
        "max_seqlen_kv": 50,
        "is_causal": True,
        "alibi": True,
        "alignment": "bottom_right",
    },
}


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize("case", PACKED)
def test_packed(backend, device, case):
    """The last 5 tokens are in no sequence."""
    torch.manual_seed(0)
    q, k, v = randn(90, 3, HEADS, FEATURES, device=device).unbind(1)
    starts = ints([0, 5, 5, 85], device)
    assert_matches_float64(q, k, v, backend, cu_seqlens=starts, **PACKED[case](device))


def test_packed_operands_may_have_four_axes():
    q, k, v = randn(3, 20, HEADS, 8)
    starts = ints([0, 7, 20], "cpu")
    o, lse = sdpa_graph.attention(q, k, v, cu_seqlens=starts, return_lse=True)
    four = (x.transpose(0, 1)[None] for x in (q, k, v))
    other_o, other_lse = sdpa_graph.attention(*four, cu_seqlens=starts, return_lse=True)
    assert (o.shape, lse.shape) == ((20, HEADS, 8), (20, HEADS))
    assert torch.equal(other_o[0].transpose(0, 1), o)
    assert torch.equal(other_lse[0].T, lse)


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize("case", ["decode", "trained_cache", "packed_queries"])
def test_paged(backend, device, case):
    """The sequences share a page, and one entry names none."""
    torch.manual_seed(0)
    cache = randn(7, 2, 16, 2, FEATURES, device=device, requires_grad=case == "trained_cache")
    k, v = cache.transpose(2, 3).unbind(1)
    options = {
        "page_table": ints([[5, 2, -1], [5, 0, 6]], device),
        "seqlens_kv": ints([20, 41], device),
        "is_causal": True,
        "enable_gqa": True,
    }
    q = randn(BATCH, HEADS, 1 if case == "decode" else 9, FEATURES, device=device)
    if case == "packed_queries":
        q = randn(12, HEADS, FEATURES, device=device)
        options |= {"cu_seqlens": ints([0, 1, 12], device), "max_seqlen_kv": 41}
    assert_matches_float64(q, k, v, backend, **options)


@on(REFERENCE, GPU)
def test_rows_without_keys_have_their_sinks(backend, device):
    q, k = randn(2, 3, 5, 8, device=device), randn(2, 3, 0, 8, device=device)
    found = assert_matches_float64(q, k, k, backend, sinks=wide(3, device=device))
    assert found["lse"].isfinite().all()


@pytest.mark.parametrize("starts", [[0], [0, 0, 0]])
def test_a_pack_of_no_tokens(starts):
    q = randn(4, 2, 8)
    options = {"cu_seqlens": ints(starts, "cpu"), "max_seqlen": 0, "return_lse": True}
    o, lse = sdpa_graph.attention(q, q, q, **options)
    assert not o.any()
    assert (lse == -math.inf).all()
    assert not torch.autograd.grad(o.sum(), q)[0].any()


@pytest.mark.parametrize("features", [16, 8])
def test_the_output_has_the_query_s_order_of_axes(features):
    q, k = randn(2, 2, 10, 3, 16).transpose(2, 3)
    o = sdpa_graph.attention(q, k, k[..., :features])
    assert o.transpose(1, 2).is_contiguous()
