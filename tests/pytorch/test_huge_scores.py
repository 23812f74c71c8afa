"""An fp32 log-sum-exp cannot hold the logarithm beside a huge score, and backward needs both."""

import pytest
import torch

from sdpa_graph import attention
from tests.pytorch.support import (
    GPU,
    INTERPRETER,
    REFERENCE,
    on,
    plain_attention,
    randn,
    results_and_gradients,
)
from tests.support.checks import assert_stats

ROWS = 70
LOWEST = torch.finfo(torch.float32).min


def left_padding(number, device, dtype=torch.float32, requires_grad=False):
    """A causal mask whose first rows hide every key."""
    keep = torch.ones(ROWS, ROWS, dtype=torch.bool).tril() & (torch.arange(ROWS) >= 5)
    return torch.where(keep, 0.0, number).to(device, dtype).requires_grad_(requires_grad)


def operands(device, dtype=torch.float32):
    """Products of these are exact, so no order of summing moves a score to the next float."""
    torch.manual_seed(0)
    drawn = (torch.randn(3, 1, 2, ROWS, 16) * 4).round() / 4
    return dict(
        zip(("query", "key", "value"), drawn.to(device, dtype).requires_grad_(), strict=True)
    )


def assert_like_eager(arguments, backend, function=attention):
    """Not like float64, which keeps the scores that fp32 loses beside a huge number."""
    ours = results_and_gradients(
        function, arguments | {"backend": backend, "return_lse": True}, False
    )
    eager = results_and_gradients(plain_attention, arguments, False, torch.float32)
    tolerance = max(1e-4, 2 * torch.finfo(arguments["query"].dtype).eps)
    for name in eager.keys() - {"lse"}:
        error = (ours[name].float() - eager[name]).norm() / eager[name].norm()
        assert error < tolerance, name
    assert_stats(ours["lse"], eager["lse"])


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize(
    ("dtype", "number"),
    [
        (torch.float32, LOWEST),
        (torch.float32, -1e9),
        (torch.float32, -1e6),
        (torch.bfloat16, torch.finfo(torch.bfloat16).min),
        (torch.float16, torch.finfo(torch.float16).min),
    ],
)
def test_a_mask_of_finite_numbers_may_cover_a_row(backend, device, dtype, number):
    mask = left_padding(number, device, dtype)
    assert_like_eager(operands(device, dtype) | {"attn_mask": mask}, backend)


OPTIONS = {
    "deterministic": lambda d: {"attn_mask": left_padding(-1e9, d), "deterministic": True},
    "mask_gradient": lambda d: {"attn_mask": left_padding(LOWEST, d, requires_grad=True)},
    "score_mod": lambda d: {"score_mod": lambda s, b, h, i, j: s + torch.where(i < 9, 1e9, 0.0)},
    "chain_of_factors": lambda d: {
        "scale": 0.3,
        "score_mod": lambda s, b, h, i, j: s * 1.7e8,
        "attn_mask": left_padding(0.0, d, requires_grad=True),
    },
    "sinks": lambda d: {
        "attn_mask": left_padding(-1e9, d),
        "sinks": torch.tensor([-1e9, 0.0], device=d, requires_grad=True),
    },
    "padded": lambda d: {
        "attn_mask": left_padding(-1e9, d),
        "seqlens_q": torch.tensor([50], device=d),
        "seqlens_kv": torch.tensor([60], device=d),
    },
    "packed": lambda d: {
        **{name: x[0].transpose(0, 1) for name, x in operands(d).items()},
        "cu_seqlens": torch.tensor([0, 20, 60], device=d),
        "score_mod": lambda s, b, h, i, j: s - 1e9,
    },
}


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize("case", OPTIONS)
def test_with_other_options(backend, device, case):
    assert_like_eager(operands(device) | OPTIONS[case](device), backend)


@on(REFERENCE, INTERPRETER, GPU)
def test_huge_logits_may_tie(backend, device):
    q = torch.full((1, 1, ROWS, 16), 2.0**13, device=device)
    v = randn(*q.shape, dtype=torch.float32, device=device)
    assert_like_eager({"query": q, "key": q, "value": v}, backend)


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize(("size", "features"), [(1e3, 128), (1e5, 128), (1e5, 320)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_backward_finds_the_very_scores_of_forward(backend, device, size, features, dtype):
    """Each row has one key of weight 1, which a score that is off by one bit would miss."""
    torch.manual_seed(0)
    q, k = randn(2, 1, 1, 150, features, dtype=dtype, device=device, requires_grad=False) * size
    v = randn(*q.shape, dtype=dtype, device=device)
    assert_like_eager({"query": q, "key": k, "value": v}, backend)


@on(REFERENCE, GPU)
def test_a_call_without_gradients_does_not_stand_for_one_with(backend, device):
    arguments = operands(device) | {"attn_mask": left_padding(-1e9, device)[None, None]}
    for _ in range(2):
        with torch.no_grad():
            attention(**arguments, backend=backend)
        assert_like_eager(arguments, backend)


@on(REFERENCE, GPU)
def test_compiled(backend, device):
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    assert_like_eager(
        operands(device) | {"attn_mask": left_padding(-1e9, device)}, backend, compiled
    )
