"""Recipes, inputs and error limits for the FP8 module."""

from functools import partial
from itertools import product

import pytest
import torch

import sdpa_graph
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, plain_attention

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2

RECIPES = {
    "block": {},
    "block_forward": {"scaling": "block", "fp8_backward": False},
    "current": {"scaling": "current"},
    "current_e4m3": {"scaling": "current", "fp8_format": "e4m3"},
    "current_forward": {"scaling": "current", "fp8_backward": False},
    "delayed": {"scaling": "delayed"},
    "delayed_e4m3": {"scaling": "delayed", "fp8_format": "e4m3", "amax_history_len": 4},
    "delayed_forward": {"scaling": "delayed", "fp8_backward": False, "amax_history_len": 4},
}
# The mean relative error of rounding to each type: 0.21 of its spacing at 1.
ROUNDING = {E4M3: 0.027, E5M2: 0.053}


def recipes(*names):
    return pytest.mark.parametrize("recipe", names or RECIPES)


def on_each_back_end(*names):
    """Gives a test `backend`, `device` and `recipe`. Block scaling is slow in the interpreter."""
    cases = []
    for place, name in product((REFERENCE, INTERPRETER, GPU), names):
        marks = [pytest.mark.slow] if place is INTERPRETER and name == "block" else place.marks
        cases.append(pytest.param(*place.values, name, id=f"{name}-{place.id}", marks=marks))
    return pytest.mark.parametrize(("backend", "device", "recipe"), cases)


def module_of(recipe, device="cpu", backend="auto", **changes):
    return sdpa_graph.Fp8Attention(**RECIPES[recipe] | changes, backend=backend, device=device)


def batch_of(device, seed=0, shape=(2, 2, 48, 64), dtype=torch.bfloat16, **sizes):
    """Q, K, V and dO by name, each times its entry in `sizes`."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: (torch.randn(shape, generator=generator) * sizes.get(name, 1)).to(device, dtype)
        for name in ("q", "k", "v", "d_o")
    }


def with_shared_offset(batch, deviations):
    """Every feature of the keys is moved by that much, up or down."""
    k = batch["k"]
    signs = torch.randn(k.shape[-1], generator=torch.Generator().manual_seed(2)).sign()
    return batch | {"k": k + deviations * signs.to(k)}


def step(attend, batch, **options):
    """One forward and one backward."""
    leaves = [batch[name].detach().requires_grad_() for name in "qkv"]
    o = attend(*leaves, **options)
    gradients = torch.autograd.grad(o, leaves, batch["d_o"].to(o.dtype))
    return dict(zip(("o", "d_q", "d_k", "d_v"), (o.detach(), *gradients), strict=True))


def saved_operands(module, batch):
    """What the module keeps for backward, and a function that runs backward."""
    saved, leaves = [], [batch[name].detach().requires_grad_() for name in "qkv"]
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        o = module(*leaves)
    return saved, lambda: o.backward(batch["d_o"])


def repeatable(module):
    return partial(module, is_causal=True, deterministic=True)


def exact_step(batch, **options):
    in_float64 = {name: x.double() for name, x in batch.items()}
    return step(lambda *operands: plain_attention(*operands, **options)[0], in_float64)


def error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def limit(recipe, name):
    """For operands of about unit scores. Errors add in squares, and get a quarter more.

    O meets the roundings of Q, K, V and the weights, and dV has dO's in place of V's. dQ and dK
    meet those of Q and K, one of them twice, and those of V, O, dO and dS.
    """
    forward = ROUNDING[E4M3]
    is_e4m3 = "e4m3" in recipe or recipe == "block"
    backward = 0 if "forward" in recipe else ROUNDING[E4M3 if is_e4m3 else E5M2]
    forwards, backwards = {"o": (4, 0), "d_v": (3, 1)}.get(name, (5, 2))
    return 1.25 * (forwards * forward**2 + backwards * backward**2) ** 0.5


def assert_accurate(recipe, found, batch, **options):
    for name, want in exact_step(batch, **options).items():
        assert error(found[name], want) < limit(recipe, name), name


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def state_of(module):
    return {name: x.clone() for name, x in module.state_dict().items()}
