import math
from dataclasses import replace

import pytest
import torch

from sdpa_graph.bench.data import oracle
from sdpa_graph.bench.data.inputs import OPERANDS, Inputs
from sdpa_graph.bench.data.oracle import Oracle
from sdpa_graph.bench.rows.drawing import shape

PROBLEM = shape((6, 2, 8), 2, 37, 20, causal=True, learned_bias=True)


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("scores_at_once", [400, 2500, 5000, 10**6])
def test_chunks_of_sampled_rows_add_up_to_autograd(stride, scores_at_once, monkeypatch):
    monkeypatch.setattr(oracle, "_SCORES_AT_ONCE", scores_at_once)
    inputs = Inputs(PROBLEM, "cpu", "reference")
    exact = Oracle(inputs, with_gradients=True, stride=stride)

    leaves = q, k, v, bias = [inputs.tensors[x].double().requires_grad_() for x in inputs.learned]
    products = q @ k.repeat_interleave(3, 1).mT
    hidden = torch.ones(20, 37, dtype=torch.bool).triu(18)
    s = (products / math.sqrt(8) + bias).masked_fill(hidden, -torch.inf)
    o, dO = s.softmax(-1) @ v.repeat_interleave(3, 1), exact.sampled_dO().double()
    *gradients, dp = torch.autograd.grad(o, [*leaves, products], dO)
    want = dict(zip(("dq", "dk", "dv", "dbias"), gradients, strict=True))
    want |= {"o": o, "stats": s.logsumexp(-1, keepdim=True), "amax_dp": dp.abs().max()}
    assert max(exact.errors(want).values()) < 1e-6
    assert dO.any(-1).sum() == 2 * 6 * math.ceil(20 / stride)
    assert dO[:, :, -1].any(-1).all()


def test_errors_are_relative_and_a_nan_outside_the_sample_shows():
    inputs = Inputs(PROBLEM, "cpu", "reference")
    o = inputs.stored("o", Oracle(inputs, False, stride=1).exact["o"]).float()
    sampled = Oracle(inputs, False, stride=3)
    assert sampled.errors({"o": 1.5 * o})["o"] == pytest.approx(0.5, abs=0.002)
    o[0, 0, 0, 0] = torch.nan
    assert math.isnan(sampled.errors({"o": o})["o"])


@pytest.mark.parametrize("magnitude", [1e-7, 1.0, 1e3])
def test_calibration_fills_the_top_binade_of_fp8(magnitude):
    values = Inputs(PROBLEM, "cpu", "reference").values
    values["dO"] *= magnitude
    inputs = Inputs(replace(PROBLEM, fp8=True), "cpu", "reference", values)
    o = inputs.stored("o", Oracle(inputs, True).exact["o"])
    for x in (o, *map(inputs.tensors.get, OPERANDS)):
        assert 224 <= x.float().abs().max() <= 448
    restored = inputs.unstored("dO", inputs.tensors["dO"])
    assert (restored - values["dO"]).norm() < 0.04 * values["dO"].norm()
