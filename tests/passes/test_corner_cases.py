"""Graphs on which a rewrite that is nearly always sound would go wrong, or would never finish."""

import math

import pytest
import torch

from sdpa_graph import data_type, reduction_mode
from tests.support.rig import Rig
from tests.support.runners import INTERPRETER

ROWS, FEATURES = 9, 4
SQUARE, OPERAND, COLUMN = (ROWS, ROWS), (ROWS, FEATURES), (ROWS, 1)
CAUSAL = torch.ones(SQUARE, dtype=torch.bool).tril()


class Attention:
    """One fp32 head, on the interpreter. `scores` and `s` are Q @ K.T in the graph and in torch."""

    def __init__(self):
        self.rig = Rig(INTERPRETER)
        g = self.g = self.rig.graph
        generator = torch.Generator().manual_seed(3)
        self.data = {name: torch.randn(OPERAND, generator=generator) for name in "qkv"}
        self.q, self.k, self.v = (self.rig.input(name, OPERAND) for name in "qkv")
        self.scores = g.matmul(self.q, self.transposed(self.k))
        self.i, self.j = g.gen_index(self.scores, 0), g.gen_index(self.scores, 1)
        self.s = self.data["q"] @ self.data["k"].T

    def input(self, name, values):
        self.data[name] = values
        return self.rig.input(name, tuple(values.shape), values.dtype)

    def transposed(self, x):
        return self.g.transpose(x, [1, 0])

    def along_keys(self, x, mode):
        return self.g.reduction(x, mode).set_dim(COLUMN)

    def softmax(self, scores, keep=None):
        if keep is not None:
            scores = self.g.binary_select(scores, -math.inf, keep)
        e = self.g.exp(scores - self.along_keys(scores, reduction_mode.MAX))
        return e / self.along_keys(e, reduction_mode.ADD)

    def expect(self, **outputs):
        for name, (tensor, want) in outputs.items():
            self.rig.output(name, tensor, tuple(want.shape))
        for name, got in self.rig.run(self.data).items():
            torch.testing.assert_close(got.float(), outputs[name][1], rtol=1e-4, atol=1e-4)

    def expect_weights(self, weights, want):
        self.expect(O=(self.g.matmul(weights, self.v), want @ self.data["v"]))

    def expect_both_drains(self, weights, want):
        self.expect(
            dQ=(self.g.matmul(weights, self.k), want @ self.data["k"]),
            dK=(self.g.matmul(self.transposed(weights), self.q), want.T @ self.data["q"]),
        )
        assert "bwd_dq_dk_dv" in self.rig.stage_names


@pytest.fixture
def a():
    return Attention()


def causal_softmax(s):
    return s.masked_fill(~CAUSAL, -math.inf).softmax(-1)


def test_a_column_plus_its_own_transpose_fills_the_whole_square(a):
    sums, want = a.along_keys(a.q, reduction_mode.ADD), a.data["q"].sum(-1, keepdim=True)
    a.expect(pairs=(sums + a.transposed(sums), want + want.T))


def test_an_empty_row_whose_peak_is_clamped_gives_zero(a):
    s = a.g.binary_select(a.scores, -math.inf, a.j < a.i)
    e = a.g.exp(s - a.g.max(a.along_keys(s, reduction_mode.MAX), -1e30))
    weights = e / a.g.max(a.along_keys(e, reduction_mode.ADD), 1e-30)
    a.expect_weights(weights, a.s.masked_fill(~CAUSAL.tril(-1), -math.inf).softmax(-1).nan_to_num())
    assert a.rig.stage_names == ["fwd"]


def test_a_select_of_zero_hides_an_infinite_factor_from_a_backward_region(a):
    inverse_counts = 1 / torch.arange(ROWS).view(COLUMN)
    weights = a.g.exp(a.scores) * a.input("inverse_counts", inverse_counts)
    a.expect_both_drains(
        a.g.binary_select(weights, 0.0, a.j < a.i), (a.s.exp() * inverse_counts).tril(-1)
    )


def test_a_factor_that_is_infinite_past_the_last_row_does_no_harm(a):
    weights = a.g.exp(a.scores) * (1.0 / (float(ROWS) - a.i))
    a.expect_both_drains(weights, a.s.exp() / (ROWS - torch.arange(ROWS).view(COLUMN)))


def test_integers_that_are_summed_as_floats_do_not_wrap_around(a):
    window = a.input("window", torch.full((1, 1), 2**31 - 1, dtype=torch.int32))
    reach = (a.i + window).set_data_type(data_type.FLOAT)
    a.expect_weights(a.softmax(a.scores, a.g.logical_or(a.j < reach, a.j < 1)), a.s.softmax(-1))


def test_a_high_power_keeps_its_factor(a):
    s, want = a.scores * 0.1, a.s * 0.1
    for _ in range(8):
        s, want = s * s, want * want
    a.expect_weights(a.softmax(s), want.softmax(-1))


def test_weights_that_reach_the_second_product_by_a_detour(a):
    dp, want_dp = a.g.matmul(a.v, a.transposed(a.k)), a.data["v"] @ a.data["k"].T
    p, want_p = a.scores * (dp + a.transposed(dp)), a.s * (want_dp + want_dp.T)
    ds, want_ds = a.scores * dp, a.s * want_dp
    a.expect(
        dV=(a.g.matmul(a.transposed(p), a.v), want_p.T @ a.data["v"]),
        dK=(a.g.matmul(a.transposed(ds), a.q), want_ds.T @ a.data["q"]),
        dQ=(a.g.matmul(ds, a.k), want_ds @ a.data["k"]),
    )


@pytest.mark.slow
def test_a_mask_of_very_many_conditions(a):
    conditions = [a.j <= a.i + offset for offset in range(512)]
    while len(conditions) > 1:
        conditions = [x & y for x, y in zip(conditions[::2], conditions[1::2], strict=True)]
    a.expect_weights(a.softmax(a.scores, *conditions), causal_softmax(a.s))


# Each step uses the one before it twice, so a walk that forgets where it has been never ends.
DEPTH = 28


def test_neighbours_averaged_over_and_over(a):
    want = torch.arange(64.0).sin().view(-1, 1)
    x = a.input("x", want)
    for _ in range(DEPTH):
        x = (a.g.slice(x, [slice(1, None)]) + a.g.slice(x, [slice(-1)])) * 0.5
        want = (want[1:] + want[:-1]) * 0.5
    a.expect(smooth=(x, want))


def test_weights_squared_over_and_over(a):
    weights = a.softmax(a.scores, a.j <= a.i)
    for _ in range(DEPTH):
        weights = weights * weights
    a.expect_weights(weights, causal_softmax(a.s) ** 2**DEPTH)


@pytest.mark.parametrize("dtype", [data_type.INT32, data_type.FLOAT], ids=lambda t: t.name)
def test_an_index_that_is_reused_at_every_step(a, dtype):
    i = a.i
    for _ in range(DEPTH):
        i = ((i + i).set_data_type(dtype) - i).set_data_type(dtype)
    a.expect_weights(a.softmax(a.scores, a.j <= i), causal_softmax(a.s))


@pytest.mark.parametrize("combine", ["logical_and", "logical_or"])
def test_a_condition_that_is_reused_at_every_step(a, combine):
    keep = a.j <= a.i
    for step in range(DEPTH):
        keep = getattr(a.g, combine)(keep & (a.i < ROWS + step), keep & (a.j < ROWS + step))
    a.expect_weights(a.softmax(a.scores, keep), causal_softmax(a.s))


@pytest.mark.parametrize("size", [1e6, 1e-6])
def test_a_constant_that_keeps_half_weights_in_range_stays_before_the_rounding(a, size):
    x, v = a.input("x", torch.full(SQUARE, size)), a.input("half_v", a.data["v"].half())
    weights = (a.softmax(a.scores) * x * (1 / size)).set_data_type(data_type.HALF)
    a.rig.output("O", a.g.matmul(weights, v), OPERAND)
    want = a.s.softmax(-1).double() @ a.data["half_v"].double()
    torch.testing.assert_close(a.rig.run(a.data)["O"], want, atol=2e-3, rtol=0)
