"""Mods under torch.compile, where Dynamo inlines the tracer."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import sdpa_graph
from tests.pytorch.support import DEVICES
from tests.pytorch.tracing import variants
from tests.pytorch.tracing.support import assert_same, inputs, plain, results

attention = partial(sdpa_graph.attention, return_lse=True)


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def assert_compiles(function, device="cpu", **options):
    """`function(attention, t)` gives, when compiled, what it does with plain attention."""
    compiled = torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | options)
    tensors = inputs(device=device)
    ours = results(partial(compiled, attention), tensors, torch.float32)
    assert_same(ours, results(partial(function, plain), tensors, torch.float64))


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "dynamic"),
    [
        (variants.alibi, variants.prefix_lm, True),
        (variants.bucketed_distance, variants.padded_chunks, False),
        (variants.masked_by_score, variants.neighbourhood, True),
    ],
)
def test_mods_from_outside(score_mod, mask_mod, dynamic):
    def function(attend, t):
        return attend(t.q, t.k, t.v, score_mod=partial(score_mod, t), mask_mod=partial(mask_mod, t))

    assert_compiles(function, dynamic=dynamic)


@pytest.mark.parametrize("device", DEVICES)
def test_inductor_with_mods_that_close_over_intermediates(device):
    def function(attend, t):
        gates, shift = t.q.sum(-1).sigmoid(), t.k.shape[2] - t.q.shape[2]

        def score_mod(score, b, h, i, j):
            return score * gates[b, h, i] + t.table[h, i - j] * torch.tensor(0.5)

        return attend(
            t.q, t.k, t.v, score_mod=score_mod, mask_mod=lambda b, h, i, j: j <= i + shift
        )

    assert_compiles(function, device, backend="inductor", dynamic=True)


def test_operands_on_the_left_and_pythons_own_functions():
    count, factor = 3, 0.25

    def function(attend, t):
        def score_mod(s, b, h, i, j):
            gap = i - j
            before = abs(gap)
            gap -= count
            before += abs(abs(gap) - 1)
            s = t.scalar - abs(s) / np.sqrt(2.0) + factor * before
            return s - (count - i) / (t.k.shape[2] - j) + abs(t.scalar) ** (count > j).int()

        def mask_mod(b, h, i, j):
            return ~(t.lengths[b] + count < abs(i - j)) & (t.q.shape[2] >= j)

        return attend(t.q, t.k, t.v, score_mod=score_mod, mask_mod=mask_mod)

    assert_compiles(function, dynamic=True)


def test_inside_a_checkpoint():
    def function(attend, t):
        def layer(q):
            return attend(q, t.k, t.v, score_mod=lambda s, b, h, i, j: s + t.table[h, abs(i - j)])

        return checkpoint(layer, t.q, use_reentrant=False)

    assert_compiles(function)


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.distances = torch.nn.Embedding(32, 3)
        self.temperature = torch.nn.Parameter(torch.tensor(1.5))
        self.cap = 20.0

    def score_mod(self, score, b, h, i, j):
        bias = self.distances((i - j).clamp(0, 31))[h]
        return self.cap * torch.tanh(score / self.cap) * self.temperature + bias

    def forward(self, q, k, v, window):
        offset = k.shape[2] - q.shape[2]

        def mask_mod(b, h, i, j):
            return (j <= i + offset) & (i + offset - j < window)

        return sdpa_graph.attention(q, k, v, score_mod=self.score_mod, mask_mod=mask_mod)


def test_new_lengths_and_windows_compile_nothing_and_parameters_get_gradients():
    layer, counter = Layer(), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for queries, keys, window in ((9, 13, 5), (7, 20, 11), (10, 11, 4)):
        t = inputs(queries, keys)
        outputs = (run(t["q"], t["k"], t["v"], window) for run in (compiled, layer))
        ours, eager = (
            (o, *torch.autograd.grad(o.square().sum(), [*layer.parameters()])) for o in outputs
        )
        torch.testing.assert_close(ours, eager)
        assert all(gradient.any() for gradient in ours)
        if window == 5:
            frames = counter.frame_count
    assert counter.frame_count == frames


def test_a_changed_constant_is_not_stale():
    t = inputs()

    def function(factor, block):
        def score_mod(score, b, h, i, j):
            return score * factor + j // block

        return sdpa_graph.attention(t["q"], t["k"], t["v"], score_mod=score_mod)

    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for constants in ((0.5, 4), (1.5, 4), (1.5, 3)):
        torch.testing.assert_close(compiled(*constants), function(*constants))


def test_a_graph_break_inside_a_mod():
    def function(attend, t):
        def score_mod(score, b, h, i, j):
            distance = abs(i - j)
            torch._dynamo.graph_break()
            return score + t.table[h, distance] * (t.q.shape[2] < j)

        return attend(t.q, t.k, t.v, score_mod=score_mod)

    assert_compiles(function, fullgraph=False, dynamic=True)


@pytest.mark.parametrize("fullgraph", [True, False])
@pytest.mark.parametrize("op", [torch.atan, torch.rand_like])
def test_an_op_that_cannot_be_traced_is_named(op, fullgraph):
    q = inputs()["q"]

    @torch.compile(fullgraph=fullgraph, backend="eager")
    def function():
        return sdpa_graph.attention(q, q, q, score_mod=lambda s, b, h, i, j: s + op(s))

    error = torch._dynamo.exc.Unsupported if fullgraph else TypeError
    with pytest.raises(error, match=f"{op.__name__} cannot be traced"):
        function()


@pytest.mark.parametrize("strict", [True, False])
def test_export_with_dynamic_lengths(strict):
    class Shifted(torch.nn.Module):
        def forward(self, q, k):
            shift = k.shape[2] - q.shape[2]
            return sdpa_graph.attention(q, k, k, mask_mod=lambda b, h, i, j: j <= i + shift)

    first, second = (inputs(*lengths) for lengths in ((9, 13), (5, 20)))
    lengths = [{2: torch.export.Dim.DYNAMIC}] * 2
    exported = torch.export.export(
        Shifted(), (first["q"], first["k"]), dynamic_shapes=lengths, strict=strict
    )
    q, k = second["q"], second["k"]
    torch.testing.assert_close(exported.module()(q, k), Shifted()(q, k))


def test_a_decay_by_float64_timestamps():
    times = torch.arange(13, dtype=torch.float64) / 4 + 1.7e9

    def function(attend, t):
        def score_mod(score, b, h, i, j):
            return score - abs(times[i] - times[j]) + (times[j] > 1700000001.1) * t.scalar

        return attend(t.q, t.k, t.v, score_mod=score_mod)

    assert_compiles(function)
