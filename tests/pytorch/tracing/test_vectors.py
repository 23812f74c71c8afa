"""A mod may reduce short vectors, and search sorted sequences."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import sdpa_graph
from sdpa_graph.pytorch.tracing import trace
from sdpa_graph.pytorch.tracing.shapes import MAX_ELEMENTS
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, on
from tests.pytorch.tracing.support import KV, Q, assert_exact, assert_same, plain, results
from tests.support.sweeps import slow


def tensors(device="cpu"):
    generator = torch.Generator().manual_seed(0)
    randn, randint = (partial(f, generator=generator) for f in (torch.randn, torch.randint))
    made = {
        "q": randn(2, 2, Q, 16),
        "k": randn(2, 2, KV, 16),
        "v": randn(2, 2, KV, 16),
        "left": randn(2, Q, 3),
        "right": randn(KV, 3),
        "mixing": randn(2, 3, 3),
        "weights": randn(3),
        "ties": randint(2, (KV, 3)).float(),
        "table": randn(8, 2),
        "tags": randint(6, (KV, 3)),
        "edges": torch.tensor([-5, -1, 0, 0, 2, 7]),
    }
    return {name: x.to(device) for name, x in made.items()}


def one_at_a_time(mod):
    """As FlexAttention runs a mod."""
    return lambda *at: torch.vmap(mod)(*(x.flatten() for x in at)).view(at[0].shape)


def assert_bias_matches(bias, backend="reference", device="cpu", attention=None):
    def run(attend, wrap, t):
        score_mod = wrap(lambda s, b, h, i, j: s + bias(t, s, h, i, j))
        return attend(t.q, t.k, t.v, score_mod=score_mod)

    attend = partial(sdpa_graph.attention, return_lse=True, backend=backend)
    ours = (attention or (lambda f: f))(partial(run, attend, lambda mod: mod))
    exact = results(partial(run, plain, one_at_a_time), tensors(device), torch.float64)
    assert_same(results(ours, tensors(device), torch.float32), exact)


def unpacked(t, s, h, i, j):
    x, y, z = t.left[h, i] - t.right[j]
    return x * y - z


def changed_in_place(t, s, h, i, j):
    x = t.right[j] * s
    before = x.sum()
    x *= t.weights
    return before * x.mean()


BIASES = {
    "dot": lambda t, s, h, i, j: torch.dot(t.left[h, i], t.right[j]) + t.weights.dot(t.right[j]),
    "@": lambda t, s, h, i, j: t.left[h][i] @ t.mixing[h] @ t.right[j] + t.weights @ t.right[j],
    "matrices": lambda t, s, h, i, j: (t.mixing[h] @ t.mixing[0] @ t.right[j])[1],
    "sum": lambda t, s, h, i, j: (t.weights * (i - j) + s).cos().sum() + t.tags[j].sum(-1),
    "columns": lambda t, s, h, i, j: (t.left[:, i, 1:].mean(0) * t.right[j, ::2]).prod(),
    "outer": lambda t, s, h, i, j: (t.left[h, i][:, None] * t.right[j]).tanh().sum(1).amin(),
    "ties": lambda t, s, h, i, j: t.ties[j].amax() * s + t.right[j].min() + t.ties[j].max(0)[0],
    "argmax": lambda t, s, h, i, j: t.weights[t.right[j].argmax()] + t.tags[j].min(dim=-1).indices,
    "norm": lambda t, s, h, i, j: (
        torch.linalg.norm(t.ties[i] - t.ties[j]) + t.right[j].norm(p=1) + t.ties[j].norm(math.inf)
    ),
    "any": lambda t, s, h, i, j: (
        (t.tags[i].unsqueeze(-1) == t.tags[j]).any() * s + (t.tags[j] > h).all(0) * 1.5
    ),
    "counts": lambda t, s, h, i, j: (t.edges <= i - j).sum() + torch.count_nonzero(t.tags[j]),
    "picked": lambda t, s, h, i, j: (t.right[j] * s)[i % 6 - 3] + torch.ones_like(t.tags[j]).sum(),
    "bag": lambda t, s, h, i, j: F.embedding(t.tags[j], t.table).sum(0)[h] * t.tags[i][0],
    "where": lambda t, s, h, i, j: torch.where(t.tags[j] > 2, t.left[h, i], s).clamp(-1, 1).sum(),
    "bucketize": lambda t, s, h, i, j: t.table[torch.bucketize(i - j, t.edges), h],
    "unpacked": unpacked,
    "in place": changed_in_place,
}


@pytest.mark.parametrize("name", BIASES)
def test_values_and_gradients(name):
    assert_bias_matches(BIASES[name])


@on(INTERPRETER, GPU)
@pytest.mark.parametrize("name", ["dot", slow("bucketize")])
def test_in_kernels(name, backend, device):
    assert_bias_matches(BIASES[name], backend, device)


@on(INTERPRETER, GPU)
def test_gradients_that_share_a_pass_over_several_tiles(backend, device):
    generator = torch.Generator().manual_seed(0)
    shapes = dict.fromkeys("qkv", (1, 2, 70, 16)) | {"own": (2, 70, 9), "by_distance": (70, 9)}
    made = {name: torch.randn(x, generator=generator).to(device) for name, x in shapes.items()}

    def run(attend, t):
        def score_mod(s, b, h, i, j):
            return s + (t.own[h, i] * (t.by_distance[i - j] + t.own[h, j])).sum(-1) / 4

        return attend(t.q, t.k, t.v, score_mod=score_mod, mask_mod=lambda b, h, i, j: i >= j)

    attention = partial(sdpa_graph.attention, return_lse=True, backend=backend)
    ours = results(partial(run, attention), made, torch.float32)
    assert_same(ours, results(partial(run, plain), made, torch.float64))


@pytest.mark.parametrize("names", ["@ bucketize", slow("ties any")])
def test_under_compile(names):
    torch.compiler.reset()
    compiled = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_bias_matches(
        lambda *at: sum(BIASES[name](*at) for name in names.split()), attention=compiled
    )


@on(REFERENCE, INTERPRETER)
@pytest.mark.parametrize("right", [False, True])
@pytest.mark.parametrize("length", [1, 4, 7, 1000])
def test_searching(length, right, backend, device):
    edges = (torch.arange(length) // 2).float()
    xs = torch.tensor([-math.inf, -1, 0, 0.5, 1, 3, 250, 499, 499.5, math.inf, math.nan])

    def search(x, y):
        shuffled = torch.searchsorted(edges.flip(0), y, sorter=torch.arange(length).flip(0))
        return torch.bucketize(x, edges, right=right, out_int32=True) * 2000 + shuffled

    assert_exact(search, xs, torch.tensor([-1, 1, 2, 600]), backend, device)


def test_each_batch_has_its_own_sorted_sequence():
    t, starts = tensors(), torch.tensor([[0, 4, 9], [0, 1, 2]])
    ids = torch.searchsorted(starts, torch.arange(KV).repeat(2, 1), side="right")

    def searched(b, h, i, j):
        own, other = (torch.searchsorted(starts[b], x, side="right") for x in (i, j))
        return own == other

    got, want = (
        sdpa_graph.attention(t["q"], t["k"], t["v"], mask_mod=mod)
        for mod in (searched, lambda b, h, i, j: ids[b, i] == ids[b, j])
    )
    assert torch.equal(got, want)


def test_a_long_vector_is_refused_at_once():
    def dot(length):
        table = torch.zeros(1).expand(4, length)
        return trace(lambda s, b, h, i, j: s + table[i] @ table[j], None).program

    assert dot(MAX_ELEMENTS).count("\n") == dot(2).count("\n")
    for length in (MAX_ELEMENTS + 1, 10**9):
        with pytest.raises(TypeError, match=f"may hold 1 to {MAX_ELEMENTS} numbers"):
            dot(length)


ROWS = torch.zeros(4, 16)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda s, i: s.sum(), "sum cannot be traced as a reduction of a value with no axes"),
        (lambda s, i: ROWS[i] @ ROWS[i, :3], "have no product"),
        (lambda s, i: ROWS[i] + ROWS[i, :3], "do not broadcast"),
        (lambda s, i: ROWS[i][:, None] * ROWS[i], r"gives shape \(16, 16\)"),
        (lambda s, i: ROWS[i].sum(1), "dim is 1, but the value has 1 axes"),
        (lambda s, i: ROWS[i].long().mean(), "mean takes floats"),
        (lambda s, i: ROWS[i].norm(p=3), "order 3"),
        (lambda s, i: s.add_(ROWS[i]), r"cannot store shape \(16,\)"),
        (lambda s, i: torch.searchsorted(ROWS, s), "index it down to one axis"),
    ],
)
def test_refusals(function, cause):
    with pytest.raises(TypeError, match=cause):
        trace(lambda s, b, h, i, j: function(s, i), None)
