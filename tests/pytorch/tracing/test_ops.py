"""Each op that can be traced gives torch's values, types and gradients."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import sdpa_graph
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, on
from tests.pytorch.tracing.support import assert_exact, assert_matches, inputs


def each(cases):
    return pytest.mark.parametrize("function", cases.values(), ids=cases)


def changed_in_place(x, y):
    alias = x
    x *= 2
    x -= y
    x /= 3
    alias.add_(y, alpha=2).clamp_(max=1)
    F.relu(x, inplace=True)
    return x


# Of the score and a captured number. A case adds up several ops, since each builds two graphs.
SMOOTH = {
    "operators": lambda x, y: (x + y) * (x - y) / (2 + y * y) - (-x) + (+y) + (1 - x) + 3 * y,
    "reflected": lambda x, y: 2 / (x * x + 1) + 1.5**x + np.float32(0.5) * y + np.int64(2) * x,
    "alpha": lambda x, y: torch.add(x, y, alpha=3) * x.sub(y, alpha=0.5) + torch.rsub(x, y),
    "aliases": lambda x, y: x.multiply(y).subtract(x.negative()).divide(y.absolute() + 1).clip(0),
    "fused": lambda x, y: x.addcmul(x, y, value=2) + x.addcdiv(y, y.exp()) + x.lerp(y, 0.3),
    "exp": lambda x, y: x.exp() + torch.exp2(y) + x.expm1() + torch.special.exp2(x),
    "log": lambda x, y: (p := x.abs() + 0.1).log() + p.log2() * y + p.log10() + torch.log1p(p),
    "near zero": lambda x, y: (x * 1e-6).log1p() * 1e6 + (y * 1e-6).expm1() * 1e6,
    "series' edge": lambda x, y: (x / 16).log1p() * 16 + (y / 16).expm1() * 16,
    "roots": lambda x, y: (p := x * x + 1).sqrt() + p.rsqrt() * y + p.reciprocal(),
    "pow": lambda x, y: x**2 + y**3 / 9 + (p := abs(x) + 1) ** -2 + p**0.5 + p**-0.5 + x.square(),
    "any pow": lambda x, y: (p := abs(x) + 1) ** y + torch.pow(p, 1.7) + torch.pow(2, x) + x**0,
    "circular": lambda x, y: x.sin() + y.cos() + torch.tan(x.tanh()),
    "hyperbolic": lambda x, y: x.sinh() + y.cosh() + torch.tanh(x * y) + x.erf(),
    "sigmoid": lambda x, y: x.sigmoid() + torch.special.expit(y) + F.logsigmoid(x) + F.silu(y),
    "relu": lambda x, y: F.relu(x) + y.relu() + F.leaky_relu(x, 0.2) + F.hardtanh(y, -0.5, 0.7),
    "gelu": lambda x, y: F.gelu(x) + F.gelu(y, approximate="tanh") + F.elu(x, alpha=0.5),
    "softplus": lambda x, y: F.softplus(x) + F.softplus(y, beta=2, threshold=1) + x.logaddexp(y),
    "extremes": lambda x, y: torch.maximum(x, y) + 2 * x.minimum(-y) + torch.max(x, -y) + x.min(y),
    "clamp": lambda x, y: x.clamp(-1, 0.5) + torch.clamp(x, min=y) + y.clamp_max(0) + x.sign(),
    "ties": lambda x, y: x + torch.maximum(y, y.floor() * 0 + y) + (y - y).relu() + (y * 0).abs(),
    "where": lambda x, y: torch.where(x > y, x, 2 * y) + x.where(y < 0, 1.5),
    "where of numbers": lambda x, y: x * torch.where(x < 0, 1, 2) + torch.where(y < 0, 0.5, -3),
    "masked_fill": lambda x, y: x.masked_fill(y > 1, -math.inf) + y.masked_fill(x < 0, 2),
    "rounding": lambda x, y: x.floor() + y.ceil() * x + x.round() + y.trunc() + x.frac(),
    "remainders": lambda x, y: x % 0.7 + torch.fmod(x, y.abs() + 1) + x.remainder(-1 - y * y),
    "constants": lambda x, y: x * torch.full_like(x, 2.5) + y.new_ones(()) + torch.zeros_like(y),
    "new": lambda x, y: x * y.new_full((), 3) + y.new_tensor(0.5) + x.new_zeros((1,)),
    "copies": lambda x, y: x.clone().contiguous().to(y.device).type_as(y) * y.to(x).double(),
    "in place": changed_in_place,
}  # fmt: skip


def as_score_mod(function):
    return lambda t, score, b, h, i, j: function(score, t.bias[b, h, i, j])


@each(SMOOTH)
def test_floats_and_their_gradients(function):
    assert_matches(as_score_mod(function))


@on(INTERPRETER, GPU)
@pytest.mark.parametrize("names", ["exp log", "pow remainders"])
def test_floats_in_kernels(names, backend, device):
    def both(x, y):
        return sum(SMOOTH[name](x, y) for name in names.split()) / 4

    assert_matches(as_score_mod(both), backend=backend, device=device)


def test_clamp_passes_the_whole_gradient_at_its_bound():
    q, zeros = torch.ones(1, 1, 1, 16), torch.zeros(1, requires_grad=True)
    _, lse = sdpa_graph.attention(
        q, q, q, score_mod=lambda s, b, h, i, j: s + zeros[h].clamp(0, 1), return_lse=True
    )
    assert torch.autograd.grad(lse.sum(), zeros)[0].item() == pytest.approx(1.0)


INTEGERS = torch.tensor([-(2**31), -1000, -77, -8, -3, -1, 0, 1, 2, 5, 8, 63, 255, 2**31 - 1]).int()
NONZERO = torch.tensor([-9, -4, -2, 1, 2, 3, 7, 64]).int()
SMALL = torch.tensor([0, 1, 2, 5, 7, 13, 30, 31]).int()
COUNTS = torch.tensor([-(2**31), -64, -1, 0, 1, 7, 8, 31, 32, 33, 63, 64, 65, 256]).int()
FLOATS = torch.tensor([-math.inf, -6, -2.5, -1.5, -0.5, 0, 0.49999997, 0.5, 1.5, 6, 21, math.nan])
TIMES = torch.tensor([0, 0.25, 1, 4.5, 5, 70, 1e3, math.inf], dtype=torch.float64) + 1.7e9 + 3
BOOLS = torch.tensor([False, True])


def logic_in_place(x, y):
    x |= y
    x ^= ~y
    x &= True
    return x


# (function, its first operands, its second operands)
EXACT = {
    "wrapping": (lambda x, y: x * y + x - y, INTEGERS, NONZERO),
    "floor_divide": (lambda x, y: x // y + x // 7 + 100 // y + x // -3, INTEGERS[1:], NONZERO),
    "trunc_divide": (lambda x, y: torch.div(x, y, rounding_mode="trunc"), INTEGERS, NONZERO),
    "remainder": (lambda x, y: x % y + 100 * (x % 7) + 1000 * (x % -3) + 5 % y, INTEGERS, NONZERO),
    "fmod": (lambda x, y: x.fmod(y), INTEGERS, NONZERO),
    "true_divide": (lambda x, y: x / y, SMALL, torch.tensor([1, -2, 4])),
    "sign": (lambda x, y: x.sign() * y.abs() + x.relu() + x.floor(), INTEGERS, NONZERO),
    "clamp": (lambda x, y: x.clamp(y, y + 5) + x.clamp(-2, 9), INTEGERS, NONZERO),
    "clamp to floats": (lambda x, y: x.clamp(max=2.5), SMALL, SMALL),
    "pow": (lambda x, y: x**y + x**3 + x**0, NONZERO, SMALL),
    "negative pow": (lambda x, y: x**y, torch.arange(-2, 3), NONZERO[:-1]),
    "power of two": (lambda x, y: 2**y + x, SMALL, SMALL),
    "bit masks": (lambda x, y: (x & 0b101100) + (x | 9) - (x ^ 6) + (x & -4), INTEGERS, SMALL),
    "wide bit masks": (lambda x, y: x & 0x7FFFFFF0 ^ 1, INTEGERS, SMALL),
    "xor": (lambda x, y: ~x ^ y, INTEGERS, INTEGERS),
    "or of bytes": (lambda x, y: ~x | y, INTEGERS.to(torch.uint8), INTEGERS.to(torch.uint8)),
    "long bit masks": (lambda x, y: (x << 31) & (2**63 - 2**33), INTEGERS.long(), SMALL),
    "integer and bool": (lambda x, y: x & y, INTEGERS, BOOLS),
    "shifts": (lambda x, y: (x >> 3) + (x << 2) + (x >> 31), INTEGERS, SMALL),
    "traced shifts": (lambda x, y: (x >> y) + (1 << y), INTEGERS, SMALL),
    "any left shift": (lambda x, y: (x << y) + (3 << y) + (x << 32) + (x << -1), INTEGERS, COUNTS),
    "any right shift": (lambda x, y: (x >> y) + (-9 >> y) + (x >> 40), INTEGERS, COUNTS),
    "long shifts": (lambda x, y: (x << y) ^ (x * 2**30 >> y) ^ (1 << x), INTEGERS.long(), COUNTS),
    "narrow shifts": (lambda x, y: (x << y) ^ (x >> y), INTEGERS.char(), COUNTS.char()),
    "shifts of bytes": (lambda x, y: (x << y) ^ (x >> y), INTEGERS.byte(), COUNTS.byte()),
    "long bits": (lambda x, y: (x << 32 | y) & ~(y << 29) ^ x, INTEGERS.long(), INTEGERS.long()),
    "wrapping pow": (lambda x, y: x**y + 3**y, NONZERO, torch.tensor([0, 127, 128, 1001]).int()),
    "over -1": (lambda x, y: x // y + x % y + x.fmod(y), INTEGERS, torch.tensor([-1, 1]).int()),
    "wide numbers": (lambda x, y: (x * 2654435761 + 2**40) % 97 + (y & 2**32 + 5), INTEGERS, SMALL),
    "numbers and bytes": (lambda x, y: x // 300 + (x == 261) + (x << 257), INTEGERS.byte(), SMALL),
    "16-bit comparisons": (
        lambda x, y: (x == 0.1) + 2 * (x * 3 > 0.3) + 4 * (x < y),
        torch.tensor([0.1, 256]).bfloat16(),
        torch.tensor([0, 257]),
    ),
    "negated zero": (lambda x, y: 1 / -(x * y) > 0, FLOATS[1:-1], SMALL),
    "timestamps": (
        lambda x, y: (abs(x - y) < 5) + 2 * (x > y) + 4 * (x <= y + 4.5) + 8 * (x >= 1700000007.5),
        TIMES,
        TIMES,
    ),
    "long timestamps": (
        lambda x, y: (x.double() - y) * 2 + (y == x),
        TIMES[:-1].long(),
        TIMES[:-1],
    ),
    "beyond int32": (lambda x, y: x.long() * 2**31 + y + 2**40, INTEGERS, SMALL),
    "narrow integers": (lambda x, y: x * y - 3, INTEGERS.to(torch.int8), NONZERO.to(torch.uint8)),
    "bytes wrap": (lambda x, y: x - y, SMALL.to(torch.uint8), SMALL.to(torch.uint8)),
    "narrowing": (lambda x, y: x.char().int() + x.byte() + x.short() + y.long(), INTEGERS, SMALL),
    "to integers": (lambda x, y: x.int() + x.to(torch.int64) + x.bool(), FLOATS[1:-1], SMALL),
    "to 16 bits": (lambda x, y: (x * y).bfloat16().float() + x.half(), FLOATS * 1.01, SMALL),
    "round": (lambda x, y: x.round() + 64 * x.trunc() + (x * 3).round(decimals=-1), FLOATS, SMALL),
    "float quotient": (lambda x, y: x // y + x.div(y, rounding_mode="trunc"), FLOATS[1:], NONZERO),
    "float sign": (lambda x, y: x.sign() + x.clamp(-1, 1), FLOATS, SMALL),
    "classes": (lambda x, y: x.isnan() + 2 * x.isinf() + 4 * x.isfinite(), FLOATS, SMALL),
    "log2": (lambda x, y: torch.log2(x * 2.0**y), torch.tensor([0, 0.125, 1, math.inf]), SMALL),
    "exp2": (lambda x, y: torch.exp2(x - y), SMALL, SMALL),
    "comparisons": (
        lambda x, y: (x < y) + 2 * (x <= y) + 4 * (x > y) + 8 * (x >= y) + 16 * (x != y) + x.eq(5),
        INTEGERS,
        NONZERO,
    ),
    "distances": (
        lambda x, y: (x.abs() < y) + 2 * (abs(x) >= 8) + 4 * (y.abs() > x) + 8 * (y <= x.abs()),
        INTEGERS,
        NONZERO,
    ),
    "int and float": (lambda x, y: (x < y) ^ (y > 1.5) ^ (2 <= y), FLOATS, SMALL),  # noqa: SIM300
    "logic": (lambda x, y: 1 * (x & y) + 2 * (x | y) + 4 * (x ^ y) + 8 * (True & ~x), BOOLS, BOOLS),
    "logic in place": (logic_in_place, BOOLS, BOOLS),
    "bool arithmetic": (lambda x, y: (x + y) ^ (x * y) ^ torch.where(x, y, True), BOOLS, BOOLS),
    "logical": (
        lambda x, y: x.logical_and(y) + 2 * torch.logical_xor(x, y) + 4 * x.logical_not(),
        FLOATS,
        SMALL,
    ),
    "float64": (lambda x, y: x * y, FLOATS.double(), SMALL),
    "bfloat16": (lambda x, y: x * 2 * y, FLOATS.bfloat16(), BOOLS),
    "two 16-bit types": (lambda x, y: x + y, FLOATS.bfloat16(), FLOATS.half()),
    "FP8": (lambda x, y: x.float() + y, FLOATS[1:].to(torch.float8_e4m3fn), SMALL),
}


@pytest.mark.parametrize("name", EXACT)
def test_exact_results(name):
    assert_exact(*EXACT[name])


@on(INTERPRETER, GPU)
@pytest.mark.parametrize(
    "name",
    [
        "floor_divide",
        "remainder",
        "any left shift",
        "any right shift",
        "long shifts",
        "long bits",
        "timestamps",
        "negated zero",
        "over -1",
        "float quotient",
        "log2",
        "round",
    ],
)
def test_exact_results_in_kernels(name, backend, device):
    assert_exact(*EXACT[name], backend, device)


@on(REFERENCE, INTERPRETER, GPU)
def test_an_integer_over_a_traced_zero(backend, device):
    def score_mod(t, score, b, h, i, j):
        if isinstance(j, torch.Tensor):
            return score + torch.where(j > 0, i % j.clamp(min=1) + i // j.clamp(min=1), 0)
        return score + i % j + i // j

    assert_matches(score_mod, backend=backend, device=device)


def test_a_comparison_with_a_number_that_wraps_warns():
    with pytest.warns(UserWarning, match="wraps to -1"):
        assert_exact(lambda x, y: x - y < 2**63 - 1, INTEGERS, SMALL)


INDEXING = {
    "at once": lambda t, b, h, i, j: t.bias[b, h, i, j],
    "numbers": lambda t, b, h, i, j: t.bias[0, 2, i, j] + t.bias[b, -1, 1, j],
    "negative": lambda t, b, h, i, j: t.table[h, i - j],
    "nested": lambda t, b, h, i, j: t.table[h, t.documents[b, i] * 3 + t.documents[b, j]],
    "torch first": lambda t, b, h, i, j: t.bias[1].tanh()[h, i, j] * t.slopes.sum(),
    "no axes": lambda t, b, h, i, j: t.scalar * i - j / (t.scalar.exp() + 1),
    "one element": lambda t, b, h, i, j: t.slopes[:1] * j,
    "captured index": lambda t, b, h, i, j: t.table[h, t.lengths[0]] * j,
    "transposed": lambda t, b, h, i, j: t.table.T[i + j, h] + t.table[:, 1::2][h, j],
    "detached": lambda t, b, h, i, j: t.table.detach()[h, j] * t.slopes[h] + i.detach(),
    "made inside": lambda t, b, h, i, j: torch.tensor([1, 4, 2], device=h.device)[h] * j / 9,
    "only compared": lambda t, b, h, i, j: torch.where(t.bias[b, h, i, j] > 0, 1.0, t.scalar),
}


@each(INDEXING)
def test_indexing(function):
    assert_matches(lambda t, score, *at: score + function(t, *at))


@on(REFERENCE, GPU)
def test_a_number_on_the_cpu(backend, device):
    def score_mod(t, score, b, h, i, j):
        return torch.where(j > i + torch.tensor(2), torch.tensor(-3.0), score) * t.scalar.cpu()

    assert_matches(score_mod, backend=backend, device=device)


# Broadcast indices would give these other meanings, so each is held to the plain form.
BY_PARTS = {
    "chained": lambda x, b, h, i, j: x[b][h][i, j],
    "slices": lambda x, b, h, i, j: x[:, h][..., j][b, i],
    "narrowed": lambda x, b, h, i, j: x.flip(0).repeat(2, 1, 1, 1)[1:, h][b, i, j],
    "converted": lambda x, b, h, i, j: x[b].to(j.device).double()[h, i, j][...],
    "embedding": lambda x, b, h, i, j: F.embedding(i, x.permute(2, 0, 1, 3).flatten(1))[
        (b * x.shape[1] + h) * x[b].size(-1) + j
    ],
}


@each(BY_PARTS)
def test_indexing_a_few_axes_at_a_time(function):
    t = inputs()
    bias = t["bias"].requires_grad_()

    def run(read):
        o = sdpa_graph.attention(t["q"], t["k"], t["v"], score_mod=lambda s, *at: s + read(*at))
        return o, *torch.autograd.grad(o.square().sum(), bias)

    torch.testing.assert_close(run(lambda *at: function(bias, *at)), run(lambda *at: bias[at]))
