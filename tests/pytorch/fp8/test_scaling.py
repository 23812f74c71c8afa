"""How the scales are chosen: on the first step, on later ones, and after bad ones."""

import math

import pytest
import torch

from sdpa_graph.pytorch.fp8 import launches
from sdpa_graph.pytorch.ops import launches as attention_launches
from tests.pytorch.fp8.support import (
    E4M3,
    assert_accurate,
    assert_same,
    batch_of,
    error,
    exact_step,
    limit,
    module_of,
    on_each_back_end,
    recipes,
    repeatable,
    saved_operands,
    state_of,
    step,
)
from tests.pytorch.support import DEVICES, GPU, INTERPRETER, REFERENCE, on

on_each_device = pytest.mark.parametrize("device", DEVICES)


class TransformerEngineScale:
    """Its delayed scaling of one tensor. Slot 0 holds this step's amax, and the newest is last."""

    def __init__(self, fp8_max, length, algorithm, margin):
        self.history, self.scale = [0.0] * length, 1.0
        self.fp8_max, self.algorithm, self.margin = fp8_max, algorithm, margin

    def update(self, amax):
        self.history[0] = amax
        chosen = max(self.history) if self.algorithm == "max" else amax
        self.history = [0.0, *self.history[2:], amax][: len(self.history)]
        self.scale = self.fp8_max / chosen / 2**self.margin


def assert_quantised(got, x, scale):
    """A GPU divides to within two ulps, which may tip a rare tie."""
    want = (x.float() * scale).clamp(-448, 448).to(E4M3)
    assert (got.float() != want.float()).float().mean() < 0.01


def largest_d_s(batch):
    q, k, v, d_o = (x.double() for x in batch.values())
    p = (q @ k.mT / 8).softmax(-1)
    return (p * (d_o @ v.mT - (d_o * (p @ v)).sum(-1, keepdim=True)) / 8).abs().max().item()


@on_each_device
@pytest.mark.parametrize(
    ("fp8_format", "length", "algorithm", "margin"),
    [("hybrid", 3, "max", 0), ("e4m3", 3, "most_recent", 2), ("hybrid", 1, "max", 1)],
)
def test_delayed_scaling_is_transformer_engines(device, fp8_format, length, algorithm, margin):
    module = module_of(
        "delayed",
        device,
        fp8_format=fp8_format,
        amax_history_len=length,
        amax_compute_algo=algorithm,
        margin=margin,
    )
    maxima = [448] * 3 + [57344 if fp8_format == "hybrid" else 448] * 2
    rows = [TransformerEngineScale(largest, length, algorithm, margin) for largest in maxima]
    for seed, size in enumerate([1, 3, 0.5, 0.7, 0.2, 0.3, 0.35]):
        batch = batch_of(device, seed, q=size, k=1 / 3, v=size, d_o=size * 1e-3)
        saved, run_backward = saved_operands(module, batch)
        if seed:  # Transformer Engine's first scale is 1
            for name, got, row in zip("qkv", saved, rows, strict=False):
                assert_quantised(got, batch[name], row.scale)
        run_backward()

        amax_d_s = module.amax_history[4, 0].item()
        if seed != 1:  # where the operands outgrow their scales
            assert amax_d_s == pytest.approx(largest_d_s(batch), rel=0.25)
        amaxes = [x.abs().max().item() for x in batch.values()] + [amax_d_s]
        for row, amax in zip(rows, amaxes, strict=True):
            row.update(amax)
        assert module.scale.tolist() == pytest.approx([row.scale for row in rows], rel=1e-6)


@on_each_device
def test_current_scaling_takes_each_amax_to_448_and_saves_only_fp8_operands(device):
    module = module_of("current", device)
    for seed, size in enumerate([1, 300, 0.01]):
        batch = batch_of(device, seed, v=size)
        saved, run_backward = saved_operands(module, batch)
        assert [x.dtype for x in saved if x.ndim == 4] == [E4M3] * 3 + [torch.bfloat16]  # and O
        for name, got in zip("qkv", saved, strict=False):
            assert_quantised(got, batch[name], 448 / batch[name].abs().max().item())
        run_backward()


SIZES = {
    "tiny_gradient": {"d_o": 1e-6},
    "large_inputs": {"q": 1e4, "k": 1e-4, "v": 3e4, "d_o": 6e4},
    "minute": {"v": 1e-9, "d_o": 1e-18},
}


@on_each_device
@recipes()
@pytest.mark.parametrize("sizes", SIZES)
def test_the_first_step_is_sound(device, recipe, sizes):
    batch = batch_of(device, **SIZES[sizes])
    assert_accurate(recipe, step(module_of(recipe, device), batch), batch)


@on_each_device
@recipes("current", "current_e4m3")
def test_current_scaling_follows_any_jump_at_once(device, recipe):
    module = module_of(recipe, device)
    for seed, sizes in enumerate([{}, *SIZES.values(), {}]):
        batch, is_causal = batch_of(device, seed, **sizes), seed % 2 == 1
        found = step(module, batch, is_causal=is_causal)
        assert_accurate(recipe, found, batch, is_causal=is_causal)


@on_each_device
def test_the_bound_on_d_s_is_reached_and_not_passed(device):
    """One key in 64 has V = 1 and the rest -1, so its dS is 63/64 of the bound."""
    batch = batch_of(device, shape=(1, 1, 64, 64))
    batch |= {"k": batch["k"] * 0, "v": -torch.ones_like(batch["v"])}
    batch["v"][:, :, 0], batch["d_o"][:] = 1, 1
    module = module_of("current", device)
    found = step(module, batch)
    assert module.amax_history[4, 0].item() == pytest.approx(63 / 64, rel=0.01)
    assert error(found["d_k"], exact_step(batch)["d_k"]) < limit("current", "d_k")


@on_each_device
@recipes("block", "current", "current_e4m3")
def test_weights_that_are_all_tiny_keep_their_gradient(device, recipe):
    """Times 448, a weight of 2 ** -18 would round to the least number that e4m3 has."""
    batch = batch_of(device, shape=(1, 1, 2**18, 16), q=0.5)
    batch |= {name: batch[name][:, :, :8] for name in ("q", "d_o")}
    assert_accurate(recipe, step(module_of(recipe, device), batch), batch)


@on(REFERENCE, INTERPRETER, GPU)
@recipes("block_forward", "current_forward")
def test_a_16_bit_backward_meets_the_scores_of_its_statistics(backend, device, recipe):
    """With scores in the hundreds, any other rounding of Q and K leaves weights far from 1."""
    batch = batch_of(device, shape=(1, 1, 32, 64), q=10, k=10)
    batch["d_o"] = torch.ones_like(batch["d_o"])
    found = step(module_of(recipe, device, backend), batch)
    assert found["d_v"].float().sum(2).flatten().tolist() == pytest.approx([32] * 64, rel=0.02)


@on_each_device
@recipes("block", "current", "current_e4m3", "delayed", "delayed_forward")
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize(
    ("name", "bad"),
    [("q", math.inf), ("k", -math.inf), ("v", math.inf), ("d_o", math.inf), ("d_o", math.nan)],
)
def test_a_bad_step_shows_and_is_forgotten(device, recipe, steps_before, name, bad):
    module, batch = module_of(recipe, device), batch_of(device, d_o=1e-6)
    for _ in range(steps_before):
        step(module, batch)
    before, broken = state_of(module), batch | {name: batch[name].clone()}
    broken[name][1, 1, 5, 7] = bad

    found = step(module, broken)
    assert found["o"].isfinite().all() == (name == "d_o")
    assert not any(found[gradient].isfinite().all() for gradient in ("d_q", "d_k"))
    rows = [list(batch).index(name), 4]
    assert_same(module.amax_history[rows], before["amax_history"][rows])
    assert_same(module.scale[rows], before["scale"][rows])
    assert_accurate(recipe, step(module, batch), batch)


@on_each_back_end("block", "delayed")
def test_bad_values_show_in_the_generated_kernels_and_through_the_lse(backend, device, recipe):
    module, batch = module_of(recipe, device, backend), batch_of(device, shape=(1, 1, 16, 32))
    q = batch["q"].requires_grad_()
    _, lse = module(q, batch["k"], batch["v"], return_lse=True)
    (d_q,) = torch.autograd.grad(lse, q, torch.full_like(lse, math.inf))
    assert d_q.isnan().all()
    assert module(q, batch["k"] / 0, batch["v"]).isnan().all()


@on_each_device
@recipes("block", "current", "current_e4m3", "delayed", "delayed_e4m3")
@pytest.mark.parametrize("name", ["v", "d_o"])
def test_steps_of_zeros_give_zeros_and_no_history(device, recipe, name):
    """As behind an output projection that starts at zero."""
    module, batch = module_of(recipe, device), batch_of(device, v=1e-4, d_o=1e-7)
    for _ in range(3):
        found = step(module, batch | {name: batch[name] * 0})
        assert not found["d_q"].any()
        assert all(x.isfinite().all() for x in found.values())
    assert_accurate(recipe, step(module, batch), batch)


@on_each_device
@pytest.mark.parametrize(
    ("recipe", "backwards"), [("current", [1, 1]), ("current_e4m3", [2, 1]), ("delayed", [2, 1])]
)
def test_measuring_stops_once_there_is_a_history(device, recipe, backwards, monkeypatch):
    calls = {"backward": 0, "measures_first": set()}

    def counted(*arguments, run=attention_launches.backward):
        calls["backward"] += 1
        return run(*arguments)

    def watched(casting, *arguments, run=launches._QUANTISE_OPERANDS):
        calls["measures_first"].add(casting.measures_first)
        return run(casting, *arguments)

    monkeypatch.setattr(attention_launches, "backward", counted)
    monkeypatch.setattr(launches, "_QUANTISE_OPERANDS", watched)
    module = module_of(recipe, device)
    for _ in range(2):
        module.reset_parameters()
        for count, measures in zip(backwards, (True, recipe != "delayed"), strict=True):
            calls.update(backward=0, measures_first=set())
            step(module, batch_of(device))["d_q"].cpu()  # by now the host has the news
            assert calls == {"backward": count, "measures_first": {measures}}


@on_each_device
@recipes("current_e4m3", "delayed")
def test_needless_measuring_changes_no_bit(device, recipe, monkeypatch):
    def run():
        module = module_of(recipe, device)
        steps = [step(repeatable(module), batch_of(device, seed)) for seed in range(3)]
        return [*steps, state_of(module)]

    prompt = run()
    monkeypatch.setattr(launches.calibration, "has_history", lambda *_: False)
    assert_same(run(), prompt)
