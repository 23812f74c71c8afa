"""The derived backward of `score_mod`, op by op, against autograd."""

import math

import pytest
import torch
from torch.nn import functional as F

from sdpa_graph import reduction_mode, reshape_mode
from tests.support.rig import Rig
from tests.support.runners import CPU, INTERPRETER, PORTABLE, REFERENCE, on

DIM = (2, 3, 20, 8)


def reduced(mode, function, dim=(2, 3, 20, 1)):
    return (
        lambda g, s, w: s * g.reduction(s * w, reduction_mode[mode]).set_dim(dim),
        function,
        (20,),
    )


def unary(name, function=None, prepare=lambda x: x):
    function = function or getattr(torch, name)
    return (
        lambda g, s, w: getattr(g, name)(prepare(s * w)),
        lambda s, w: function(prepare(s * w)),
        (20,),
    )


def positive(x):
    return x * x + 0.5


ROWS, KEYS = torch.arange(20).view(-1, 1), torch.arange(20)

# name: (the graph's function, torch's, the dim of the captured tensor w)
FUNCTIONS = {
    **{name: unary(name) for name in ("neg", "abs", "exp", "sin", "cos", "erf", "tanh", "sigmoid")},
    **{name: unary(name, prepare=positive) for name in ("log", "sqrt", "rsqrt", "reciprocal")},
    **{name: unary(name, getattr(F, name)) for name in ("relu", "elu", "gelu", "softplus")},
    "tan": unary("tan", prepare=lambda x: x / 9),
    "swish": unary("swish", F.silu),
    "gelu_approx_tanh": unary("gelu_approx_tanh", lambda x: F.gelu(x, approximate="tanh")),
    "floor": (lambda g, s, w: s * g.floor(w) + w, lambda s, w: s * w.floor() + w, (3, 1, 1)),
    "div": (*[lambda *a: a[-2] / positive(a[-1]) - a[-1] / positive(a[-2])] * 2, (20, 20)),
    "max and min": (
        lambda g, s, w: g.max(s, w) + g.min(s, -w),
        lambda s, w: s.maximum(w) + s.minimum(-w),
        (2, 1, 1, 1),
    ),
    "a tie": (lambda g, s, w: s * g.max(w, w), lambda s, w: s * w.maximum(w), (1,)),
    "pow": (*[lambda *a: positive(a[-2]) ** a[-1]] * 2, (1, 3, 1, 1)),
    "mod": (
        lambda g, s, w: s + g.mod(w * 5, positive(w)),
        lambda s, w: s + (w * 5).fmod(positive(w)),
        (20,),
    ),
    "a branch that is NaN where it is not taken": (
        lambda g, s, w: g.binary_select(g.sqrt(s * w), s, s * w > 0.1),
        lambda s, w: torch.where(s * w > 0.1, (s * w).clamp(min=0.1).sqrt(), s),
        (20, 1),
    ),
    "a saturated sigmoid": (
        lambda g, s, w: s + g.sigmoid(w - 200.0),
        lambda s, w: s + (w - 200).sigmoid(),
        (20,),
    ),
    "a mask of its own": (
        lambda g, s, w: g.binary_select(s * w, -math.inf, g.gen_index(s, 3) <= g.gen_index(s, 2)),
        lambda s, w: (s * w).masked_fill(KEYS > ROWS, -math.inf),
        (1, 1, 20, 20),
    ),
    "a gather by distance": (
        lambda g, s, w: s + w[g.gen_index(s, 2) - g.gen_index(s, 3)],
        lambda s, w: s + w[ROWS - KEYS],
        (24,),
    ),
    "a gather by head and key": (
        lambda g, s, w: s * w[g.gen_index(s, 1), g.gen_index(s, 3) // 4],
        lambda s, w: s * w[:, None, KEYS // 4],
        (3, 5),
    ),
    "a gather by score": (
        lambda g, s, w: s + w[g.identity(s > 0.0).set_data_type(torch.int32)],
        lambda s, w: s + w[(s > 0).long()],
        (2,),
    ),
    "a slice and a transpose": (
        lambda g, s, w: (
            s + g.transpose(g.slice(w, [slice(1, None, 2), slice(None, None, -1)]), [1, 0])
        ),
        lambda s, w: s + w[1::2].flip(1).T,
        (40, 20),
    ),
    "a reshape": (
        lambda g, s, w: s * g.reshape(w, reshape_mode=reshape_mode.LOGICAL).set_dim((3, 1, 20)),
        lambda s, w: s * w.view(3, 1, 20),
        (6, 10),
    ),
    "a low-rank bias": (
        lambda g, s, w: s + w @ g.transpose(w, [1, 0]),
        lambda s, w: s + w @ w.T,
        (20, 2),
    ),
    "a row's mean": reduced("AVG", lambda s, w: s * (s * w).mean(-1, keepdim=True)),
    "a row's maximum": reduced("MAX", lambda s, w: s * (s * w).amax(-1, keepdim=True)),
    "a column's minimum": reduced(
        "MIN", lambda s, w: s * (s * w).amin(-2, keepdim=True), (2, 3, 1, 20)
    ),
    "an amax": reduced("AMAX", lambda s, w: s * (s * w).abs().max(), (1, 1, 1, 1)),
    "a product": (
        lambda g, s, w: s * g.reduction(g.relu(w), reduction_mode.MUL).set_dim((20, 1)),
        lambda s, w: s * w.relu().prod(-1, keepdim=True),
        (20, 2),
    ),
}
THROUGH_KERNELS = [name for name in FUNCTIONS if " " in name or name in ("pow", "div")]


def assert_matches_autograd(runner, name, **options):
    ours, theirs, captured_dim = FUNCTIONS[name]
    generator = torch.Generator().manual_seed(0)
    dims = dict.fromkeys(("q", "k", "v", "dO"), DIM) | {"w": captured_dim}
    values = {n: torch.randn(dim, generator=generator).double() for n, dim in dims.items()}
    q, k, v, w = leaves = [values[n].requires_grad_() for n in "qkvw"]
    s = theirs(q @ k.mT * 0.25, w)
    o = s.softmax(-1) @ v
    wanted = torch.autograd.grad(o, leaves, values["dO"])
    values |= {"o": o, "stats": s.logsumexp(-1, keepdim=True)}

    rig = Rig(runner)
    ports = {n: rig.input(n, x.shape) for n, x in values.items()}
    captured = ports.pop("w")
    gradient = rig.output("dw", rig.graph.tensor(captured_dim), captured_dim)
    results = rig.graph.sdpa_backward(
        **ports,
        attn_scale=0.25,
        score_mod=lambda g, s: ours(g, s, captured),
        captured_gradients={captured: gradient},
        **options,
    )
    for n, result in zip("qkv", results, strict=True):
        rig.output(f"d{n}", result, DIM)
    got = rig.run({n: x.detach() for n, x in values.items()})
    for n, want in zip("qkvw", wanted, strict=True):
        size = max(1.0, want.abs().max().item())
        torch.testing.assert_close(got[f"d{n}"].cpu(), want, rtol=0, atol=1e-4 * size)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_derivative(name):
    assert_matches_autograd(REFERENCE, name)


@on(INTERPRETER, PORTABLE)
@pytest.mark.parametrize("name", THROUGH_KERNELS)
def test_the_derivative_in_kernels(runner, name):
    assert_matches_autograd(runner, name)


@on(*CPU)
@pytest.mark.parametrize("name", ["a gather by distance", "a gather by head and key"])
def test_a_repeatable_scatter(runner, name):
    assert_matches_autograd(runner, name, use_deterministic_algorithm=True)
