"""Delayed scaling gives the same bits with activation checkpointing as without, in any order."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.distributed._composable import checkpoint as checkpoint_in_place
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from sdpa_graph.pytorch.fp8 import calibration
from tests.pytorch.fp8.support import assert_same, batch_of, module_of, state_of, step
from tests.pytorch.support import DEVICES

pytestmark = pytest.mark.parametrize("device", DEVICES)

# A capital is a forward, and a small letter its backward. E has A's very inputs.
SIZES = {"A": 1, "B": 4, "C": 0.5, "D": 9, "E": 1}
SCHEDULES = "ABaCbc", "CcABaEDbde", "ABbDEeda"


class Layer(nn.Module):
    """It uses its module twice, and what follows each use keeps that result for backward."""

    def __init__(self, device):
        super().__init__()
        self.attend = module_of("delayed", device, amax_history_len=4)

    def forward(self, q, k, v):
        first = self.attend(q, k, v, is_causal=True, deterministic=True)
        second = self.attend(q, k, first * first, deterministic=True)
        return second * second


def trained(wrap, schedule, device):
    layer, waiting, found = Layer(device), {}, {}
    run = wrap(layer)
    for letter in schedule:
        if size := SIZES.get(letter):
            batch = batch_of(device, shape=(1, 2, 16, 32), v=size)
            leaves = [batch[name].requires_grad_() for name in "qkv"]
            waiting[letter.lower()] = run(*leaves), leaves, batch["d_o"]
        else:
            out, leaves, d_o = waiting.pop(letter)
            out.backward(d_o)
            found[letter] = [out.detach(), *(x.grad for x in leaves)]
    return found | state_of(layer)


def plain(layer):
    return layer


def reentrant(layer):
    return partial(checkpoint, layer, use_reentrant=True)


def hooked(layer, **options):
    return partial(checkpoint, layer, use_reentrant=False, **options)


def selective(layer):
    def policy(*_, **__):
        return CheckpointPolicy.PREFER_RECOMPUTE

    return hooked(layer, context_fn=partial(create_selective_checkpoint_contexts, policy))


def compiled(function, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(lambda *x: function(*x), backend=backend, fullgraph=True)


def with_no_memory(layer):
    return torch._functorch.config.patch(activation_memory_budget=0)(compiled(layer))


WRAPPERS = {
    "reentrant": reentrant,
    "hooked": hooked,
    "without the random state": partial(hooked, preserve_rng_state=False),
    "selective": selective,
    "in place": checkpoint_in_place,
    "offloaded inside": lambda layer: hooked(partial(offloaded, layer)),
    "hooked in hooked": lambda layer: hooked(then_saved(hooked(layer))),
    "reentrant in hooked": lambda layer: hooked(reentrant(layer)),
    "hooked in reentrant": lambda layer: reentrant(hooked(layer)),
    "reentrant in reentrant": lambda layer: reentrant(reentrant(layer)),
}
COMPILED = {
    "hooked in compiled": lambda layer: compiled(hooked(layer)),
    "hooked in traced": lambda layer: compiled(hooked(layer), "eager"),
    "reentrant in traced": lambda layer: compiled(reentrant(layer), "eager"),
    "compiled in hooked": lambda layer: hooked(compiled(layer)),
    "compiled in reentrant": lambda layer: reentrant(compiled(layer)),
    "with no memory": with_no_memory,
}


def offloaded(layer, *operands):
    with torch.autograd.graph.save_on_cpu():
        out = layer(*operands)
    return out * torch.ones_like(out, requires_grad=True)


def then_saved(function):
    return lambda *operands: function(*operands).abs()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", WRAPPERS)
def test_any_order_of_forwards_and_backwards(device, kind, schedule):
    assert_same(trained(WRAPPERS[kind], schedule, device), trained(plain, schedule, device))


@pytest.mark.parametrize("kind", COMPILED)
def test_under_torch_compile(device, kind):
    schedule = SCHEDULES[0] + "DEde"
    assert_same(trained(COMPILED[kind], schedule, device), trained(plain, schedule, device))


def test_the_copies_of_the_scales_go_with_the_graph(device, monkeypatch):
    copies, copy_of = [], calibration.copy_of

    def watched(scale):
        copies.append(weakref.ref(copy := copy_of(scale)))
        return copy

    monkeypatch.setattr(calibration, "copy_of", watched)
    trained(plain, SCHEDULES[0], device)
    assert not copies
    for wrap in (reentrant, hooked):
        trained(wrap, SCHEDULES[0], device)
    gc.collect()
    assert {copy() for copy in copies} == {None}


def test_a_recomputation_that_cannot_be_placed_is_refused(device):
    module, batch = module_of("delayed", device), batch_of(device, shape=(1, 2, 16, 32))
    x = batch["q"].requires_grad_() * 2
    x.register_hook(lambda _: step(module, batch) and None)
    with pytest.raises(RuntimeError, match="cannot tell which forward this repeats"):
        x.sum().backward()


def test_compiled_autograd_is_exact_or_refused(device):
    """It hides from a reentrant checkpoint's recomputation whose backward it is."""
    want = trained(plain, SCHEDULES[0], device)
    torch.compiler.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        assert_same(trained(hooked, SCHEDULES[0], device), want)
        with pytest.raises(RuntimeError, match="cannot tell which forward this repeats"):
            trained(reentrant, SCHEDULES[0], device)
