"""Attention spelled out in matmul, pointwise and reduction nodes, as a user would write it."""

import math

import torch

from sdpa_graph import reduction_mode
from tests.support.cases import length_inputs, operand, result

HEADS, ROWS, COLUMNS = 1, 2, 3


def transposed(g, x):
    return g.transpose(x, [0, 1, 3, 2])


def reduced(g, x, mode, dim, name=""):
    return g.reduction(x, mode, name=name).set_dim(dim)


def rounded(g, x, dtype):
    return g.identity(x).set_data_type(dtype)


class ByHand:
    """The steps that forward and backward are made of. Tensors have the composite nodes' names."""

    def __init__(self, rig, case):
        self.rig, self.case, self.g = rig, case, rig.graph

    def scaled(self, x, *names):
        for name in names if self.case.is_fp8 else ():
            x = x * self.rig.input(name)
        return x

    def live(self, name, x=None):
        """An operand with zeros in its padding rows."""
        x = operand(self.rig, self.case, name) if x is None else x
        if not self.case.lengths:
            return x
        length = length_inputs(self.rig, self.case)["seq_len_kv" if name in "kv" else "seq_len_q"]
        is_live = self.g.gen_index(x, ROWS) < length
        return self.g.binary_select(x, 0.0, is_live).set_data_type(x.get_data_type())

    def scores(self):
        s = self.g.matmul(self.live("q"), transposed(self.g, self.live("k")), name="scores")
        return self.scaled(s * self.case.scale, "descale_q", "descale_k")

    def masked(self, s, fill=-math.inf):
        i, j = self.g.gen_index(s, ROWS), self.g.gen_index(s, COLUMNS)
        conditions = [i >= j] if self.case.causal else []
        if self.case.lengths:
            len_q, len_kv = length_inputs(self.rig, self.case).values()
            conditions.append((i < len_q) & (j < len_kv))
        for condition in conditions:
            s = self.g.binary_select(s, fill, condition)
        return s

    def along_keys(self, x, mode, name=""):
        return reduced(self.g, x, mode, self.case.dim("stats"), name)

    def unless_equal(self, x, special, replacement):
        """Guards an empty row, which only padding can make."""
        if not self.case.lengths:
            return x
        return self.g.binary_select(replacement, x, self.g.cmp_eq(x, special))

    def exponentials(self, s):
        """exp(s - peak), its row sums with 1 for an empty row, and Stats."""
        peak = self.unless_equal(self.along_keys(s, reduction_mode.MAX, "peak"), -math.inf, 0.0)
        e = self.g.exp(s - peak)
        total = self.along_keys(e, reduction_mode.ADD, "total")
        return e, self.unless_equal(total, 0.0, 1.0), peak + self.g.log(total)

    def times_v(self, weights):
        return self.g.matmul(rounded(self.g, weights, self.case.dtype), self.live("v"), name="mix")

    def amax(self, name, x):
        if self.case.is_fp8:
            self.rig.output(name, self.g.reduction(x, reduction_mode.AMAX))

    def finish(self, o, stats):
        result(self.rig, self.case, "O", o)
        self.rig.output("Stats", stats, self.case.dim("stats"))

    def group_sum(self, gradient, name):
        dim = self.case.dim(name)
        is_shared = dim[HEADS] != self.case.heads[0]
        return reduced(self.g, gradient, reduction_mode.ADD, dim) if is_shared else gradient


# Ways to spell softmax(s) @ V. Each returns O and Stats.


def divide_the_weights(a, s):
    e, total, stats = a.exponentials(s)
    return a.times_v(e / total), stats


def multiply_by_the_reciprocal(a, s):
    e, total, stats = a.exponentials(s)
    return a.times_v(a.g.reciprocal(total) * e), stats


def divide_the_output(a, s):
    e, total, stats = a.exponentials(s)
    return a.times_v(e) / total, stats


def subtract_the_log_sum(a, s):
    _, _, stats = a.exponentials(s)
    return a.times_v(a.g.exp(s - stats)), stats


def skip_the_peak(a, s):
    e = a.g.exp(s)
    total = a.along_keys(e, reduction_mode.ADD)
    return a.times_v(e / total), a.g.log(total)


def add_the_negated_peak(a, s):
    peak = a.along_keys(s, reduction_mode.MAX)
    e = a.g.exp(a.g.neg(peak) + s)
    total = a.along_keys(e, reduction_mode.ADD)
    return a.times_v(e / total), a.g.log(total) + peak


SOFTMAXES = (
    divide_the_weights,
    multiply_by_the_reciprocal,
    divide_the_output,
    subtract_the_log_sum,
    skip_the_peak,
    add_the_negated_peak,
)


def add_forward_by_hand(rig, case, softmax=divide_the_weights):
    a = ByHand(rig, case)
    s = a.masked(a.scores())
    if not case.is_fp8:
        a.finish(*softmax(a, s))
        return
    e, total, stats = a.exponentials(s)
    o = a.scaled(a.times_v(e * 256.0) / (total * 256.0), "scale_s", "descale_s", "descale_v")
    a.amax("amax_s", e / total)
    a.amax("amax_o", o)
    a.finish(a.scaled(o, "scale_o"), stats)


def add_backward_by_hand(rig, case):
    a, g = ByHand(rig, case), rig.graph
    q, k, v, o, do = map(a.live, ("q", "k", "v", "o", "dO"))
    stats = a.live("stats", rig.input("stats", case.dim("stats"), torch.float32))

    p = g.exp(a.masked(a.scores()) - g.binary_select(math.inf, stats, g.cmp_eq(stats, -math.inf)))
    delta = a.scaled(a.along_keys(do * o, reduction_mode.ADD), "descale_dO", "descale_o")
    dp = a.scaled(g.matmul(do, transposed(g, v)), "descale_dO", "descale_v")
    ds = (dp - delta) * p * case.scale
    a.amax("amax_dP", ds)

    p = rounded(g, a.scaled(p, "scale_s"), case.dtype)
    ds = rounded(g, a.scaled(ds, "scale_dP"), case.dtype)
    dk = a.group_sum(g.matmul(transposed(g, ds), q), "k")
    dv = a.group_sum(g.matmul(transposed(g, p), do), "v")
    gradients = {
        "dQ": a.scaled(g.matmul(ds, k), "descale_dP", "descale_k"),
        "dK": a.scaled(dk, "descale_dP", "descale_q"),
        "dV": a.scaled(dv, "descale_s", "descale_dO"),
    }
    for name, gradient in gradients.items():
        a.amax(f"amax_{name}", gradient)
        result(rig, case, name, a.scaled(gradient, f"scale_{name}"))


def add_squashed_weights(rig, case):
    a = ByHand(rig, case)
    e, total, _ = a.exponentials(a.masked(a.scores()))
    result(rig, case, "O", a.times_v(rig.graph.tanh(e / total)))
