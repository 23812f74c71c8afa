"""Attention that no composite node offers: changed scores, changed outputs, other weights."""

import math

import pytest
import torch

from sdpa_graph import reduction_mode
from tests.support import checks, oracle
from tests.support.by_hand import COLUMNS, ROWS, ByHand, add_squashed_weights, divide_the_weights
from tests.support.cases import (
    FORWARD_SCALES,
    add_backward,
    add_forward,
    node_arguments,
    result,
    rig_of,
)
from tests.support.kinds import CAUSAL_GQA, FP8_PLAIN, PLAIN
from tests.support.runners import ALL, CPU, FASTEST, GPU, HOPPER, INTERPRETER, MODELLED, on
from tests.support.trial import Trial

CASE = CAUSAL_GQA.but(heads=(2, 1, 1), d=64)


def noise(dim, runner):
    return torch.randn(dim, generator=torch.Generator().manual_seed(7)).to(runner.device)


def assert_one_hopper_kernel(add_nodes, *node_names, case=CASE):
    rig = rig_of(add_nodes, case)
    assert (rig.stage_names, rig.plan.family, rig.plan.workspace_bytes) == (["fwd"], "hopper", 0)
    assert set(node_names) <= set(rig.plan.stages[0].node_names)


def assert_matches(trial, got, formula):
    """`formula` takes Q, K and V, and computes in their type."""
    exact, plain = (
        formula(*(trial.data[name].to(dtype) for name in "qkv")).double()
        for dtype in (torch.float64, trial.case.dtype)
    )
    checks.assert_within_twice_plain("the result", got, exact, plain)


def attention_of(trial, score_mod=lambda s: s, keep=None):
    keep = trial.keep if keep is None else keep
    return lambda q, k, v: oracle.attention(q, k, v, keep, trial.case.scale, score_mod)[0]


# Pointwise nodes on the scores.


def add_capped_and_biased(rig, case):
    a, g = ByHand(rig, case), rig.graph
    capped = g.tanh(a.scores() / 2.0, name="cap") * 2.0
    biased = g.add(capped, rig.input("bias", (1, *case.dim("scores")[1:])), name="add_bias")
    a.finish(*divide_the_weights(a, a.masked(biased)))


def test_pointwise_nodes_on_the_scores_land_in_the_attention_kernel():
    assert_one_hopper_kernel(add_capped_and_biased, "cap", "add_bias")


@on(*ALL)
def test_capped_and_biased_scores(runner):
    trial, bias = Trial(CASE, runner), noise(CASE.dim("scores")[1:], runner)
    o = trial.run(add_capped_and_biased, bias=bias)["O"]
    assert_matches(trial, o, attention_of(trial, lambda s: (s / 2).tanh() * 2 + bias.to(s.dtype)))


@on(*ALL)
def test_a_bias_may_hide_keys_with_the_lowest_float_or_with_minus_infinity(runner):
    trial, lowest = Trial(CASE, runner), torch.finfo(torch.float32).min
    i, j = torch.arange(CASE.s_q).view(-1, 1), torch.arange(CASE.s_kv)
    keep = (i - j < 10).to(runner.device)  # whole leading tiles of the late rows are hidden
    for hidden in (lowest, -math.inf):
        o = trial.run(add_capped_and_biased, bias=torch.where(keep, 0.0, hidden))["O"]
        assert_matches(
            trial, o, attention_of(trial, lambda s: (s / 2).tanh() * 2, trial.keep & keep)
        )


def add_window(rig, case):
    a, g = ByHand(rig, case), rig.graph
    s = a.scores()
    distance = g.gen_index(s, ROWS) - g.gen_index(s, COLUMNS)
    s = g.binary_select(s, -math.inf, (distance >= 0) & (distance < 20), name="window")
    a.finish(*divide_the_weights(a, s))


def test_a_sliding_window_lands_in_the_attention_kernel():
    assert_one_hopper_kernel(add_window, "window")


@on(*CPU, HOPPER)
def test_a_sliding_window(runner):
    trial = Trial(CASE.but(s_q=300, s_kv=300), runner)
    keep = trial.keep & ~trial.keep.tril(-20)
    assert_matches(trial, trial.run(add_window)["O"], attention_of(trial, keep=keep))


# Pointwise nodes after the output.


def add_gated(rig, case):
    g = rig.graph
    o, _ = g.sdpa(**node_arguments(rig, case, "qkv", ()), generate_stats=False)
    gate = g.sigmoid(rig.input("gate", case.dim("o"), case.dtype), name="squash")
    result(rig, case, "O", g.mul(o, gate, name="apply_gate"))


def test_pointwise_nodes_after_the_output_land_in_the_attention_kernel():
    assert_one_hopper_kernel(add_gated, "squash", "apply_gate")


@on(*ALL)
def test_a_gated_output(runner):
    trial, gate = Trial(CASE, runner), noise(CASE.dim("o"), runner).to(CASE.dtype)
    o = trial.run(add_gated, gate=gate)["O"]
    assert_matches(
        trial, o, lambda *qkv: attention_of(trial)(*qkv) * gate.to(qkv[0].dtype).sigmoid()
    )


def test_a_pointwise_node_after_the_fp8_output_adds_no_stage():
    def add_rectified(rig, case):
        arguments = node_arguments(rig, case, "qkv", FORWARD_SCALES)
        o, _, amax_s, amax_o = rig.graph.sdpa_fp8(**arguments, generate_stats=False)
        rig.output("amax_s", amax_s)
        rig.output("amax_o", amax_o)
        result(rig, case, "O", rig.graph.relu(o, name="rectify"))

    rig = rig_of(add_rectified, FP8_PLAIN)
    assert rig.stage_names == rig_of(add_forward, FP8_PLAIN).stage_names
    assert "rectify" in rig.plan.stages[-1].node_names


@on(INTERPRETER, MODELLED, *GPU)
@pytest.mark.parametrize("op", ["mul", "add"])
@pytest.mark.parametrize(
    "dim",
    [(1, 1, 1, 1), (1, 1, CASE.s_q, 1), (1, 1, 1, CASE.d)],
    ids=["scalar", "rows", "features"],
)
def test_the_amax_of_a_changed_output_is_its_largest_magnitude(runner, op, dim):
    def add_changed(rig, case):
        g = rig.graph
        o, _ = g.sdpa(**node_arguments(rig, case, "qkv", ()), generate_stats=False)
        changed = getattr(g, op)(o, rig.input("change", dim))
        rig.output("O", changed, case.dim("o"))
        rig.output("amax", g.reduction(changed, mode=reduction_mode.AMAX))

    assert rig_of(add_changed, CASE).stage_names == ["clear", "fwd"]
    results = Trial(CASE, runner).run(add_changed, change=-noise(dim, runner).abs())
    assert results["amax"].item() == pytest.approx(results["O"].abs().max().item(), rel=1e-6)


def add_accumulating_backward(rig, case):
    arguments = node_arguments(rig, case, ("q", "k", "v", "o", "dO"), ())
    gradients = rig.graph.sdpa_backward(**arguments, stats=rig.input("stats", case.dim("stats")))
    for name, gradient in zip(("dQ", "dK", "dV"), gradients, strict=True):
        earlier = rig.input(f"earlier_{name}", case.dim(name))
        rig.output(name, gradient + earlier, case.dim(name))


@pytest.mark.parametrize("sm_count", [None, 1])
def test_pointwise_nodes_after_the_gradients_add_no_stage(sm_count):
    case = CASE.but(sm_count=sm_count)
    rig = rig_of(add_accumulating_backward, case)
    assert (rig.stage_names, rig.plan.family) == (rig_of(add_backward, case).stage_names, "hopper")


@on(*CPU, HOPPER)
def test_gradients_added_to_earlier_ones(runner):
    trial = Trial(CASE.but(sm_count=1), runner)
    earlier = {name: noise(CASE.dim(name), runner) for name in ("dQ", "dK", "dV")}
    sums = trial.run(add_accumulating_backward, **{f"earlier_{n}": x for n, x in earlier.items()})
    trial.check({name: sums[name] - x for name, x in earlier.items()})


# Other weights than softmax's.


def add_sigmoid_attention(rig, case):
    a = ByHand(rig, case)
    result(rig, case, "O", a.times_v(a.masked(rig.graph.sigmoid(a.scores() - 3.0), fill=0.0)))


def test_sigmoid_attention_is_one_kernel():
    assert_one_hopper_kernel(add_sigmoid_attention, "scores", "mix")


@on(*ALL)
def test_sigmoid_attention(runner):
    def formula(q, k, v):
        return ((q * CASE.scale @ k.mT - 3).sigmoid() * trial.keep) @ v

    trial = Trial(CASE, runner)
    assert_matches(trial, trial.run(add_sigmoid_attention)["O"], formula)


@on(*CPU)
def test_a_function_of_the_normalised_weights(runner):
    def formula(q, k, v):
        return (q * CASE.scale @ k.mT).masked_fill(~trial.keep, -math.inf).softmax(-1).tanh() @ v

    trial = Trial(CASE, runner)
    assert_matches(trial, trial.run(add_squashed_weights)["O"], formula)


# More outputs.


def add_score_dump(rig, case):
    a = ByHand(rig, case)
    s = rig.output("S", a.masked(a.scores()), case.dim("scores"))
    a.finish(*divide_the_weights(a, s))


@on(*CPU)
def test_scores_that_are_also_an_output(runner):
    trial = Trial(CASE, runner)
    results = trial.run(add_score_dump)
    scores = trial.data["q"] @ trial.data["k"].mT * CASE.scale
    want = scores.masked_fill(~trial.keep, -math.inf)
    torch.testing.assert_close(results.pop("S"), want, rtol=1e-5, atol=1e-5)
    trial.check(results)


def test_dumping_the_scores_keeps_the_attention_kernel_and_needs_no_workspace():
    rig = rig_of(add_score_dump, CASE)
    assert "fwd" in rig.stage_names
    assert (rig.plan.family, rig.plan.workspace_bytes) == ("hopper", 0)


def add_peak_and_total(rig, case):
    a, g = ByHand(rig, case), rig.graph
    s = a.masked(a.scores())
    peak = rig.output("peak", a.along_keys(s, reduction_mode.MAX), case.dim("stats"))
    e = g.exp(s - peak)
    total = rig.output("total", a.along_keys(e, reduction_mode.ADD), case.dim("stats"))
    result(rig, case, "O", a.times_v(e / total))


def test_the_softmaxs_peak_and_total_come_from_the_attention_kernel():
    assert_one_hopper_kernel(add_peak_and_total)


@on(*CPU)
def test_the_softmaxs_peak_and_total_as_outputs(runner):
    trial = Trial(CASE, runner)
    results = trial.run(add_peak_and_total)
    scores = (trial.data["q"] @ trial.data["k"].mT * CASE.scale).masked_fill(~trial.keep, -math.inf)
    peak = scores.amax(-1, keepdim=True)
    checks.assert_stats(results.pop("peak"), peak)
    checks.assert_stats(results.pop("total"), (scores - peak).exp().sum(-1, keepdim=True))
    trial.check(results)


# Both directions at once.


def add_both_directions(rig, case):
    add_backward(rig, case, *add_forward(rig, case))


@pytest.mark.parametrize("case", [PLAIN, CAUSAL_GQA, FP8_PLAIN], ids=str)
def test_one_graph_of_both_directions_has_the_stages_of_each(case):
    both = rig_of(add_both_directions, case)
    apart = rig_of(add_forward, case).stage_names + rig_of(add_backward, case).stage_names
    assert both.plan.family == "hopper"
    assert both.stage_names == ["clear", *(name for name in apart if name != "clear")]


@on(*ALL)
def test_one_graph_of_both_directions(runner):
    trial = Trial(PLAIN, runner)
    trial.check(trial.run(add_both_directions))


@on(INTERPRETER, FASTEST)
def test_a_score_equals_the_maximum_that_it_is(runner):
    """Two kernels may sum a product in two orders."""

    def add_hard_attention(rig, case):
        a = ByHand(rig, case)
        s = a.scores()
        result(rig, case, "O", a.times_v(rig.graph.cmp_eq(s, a.along_keys(s, reduction_mode.MAX))))

    trial = Trial(PLAIN.but(d=200), runner)
    q, k, v, _ = trial.data.values()
    best = (q @ k.mT).argmax(-1, keepdim=True)
    assert torch.equal(trial.run(add_hard_attention)["O"], v.take_along_dim(best, 2))
