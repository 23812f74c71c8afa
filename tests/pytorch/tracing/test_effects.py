"""Writes, aliases and a backward of the user's own: each has its effect, or is refused."""

from functools import partial

import pytest
import torch

import sdpa_graph
from tests.pytorch.tracing.support import assert_matches, assert_same, inputs, plain, results
from tests.support.sweeps import slow

attention = partial(sdpa_graph.attention, return_lse=True)
compiled = partial(torch.compile, fullgraph=True, backend="aot_eager")


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def _augmented(x):
    x *= 2


def _assigned(x):
    x[1:] = 3.0


def _without_grad(x):
    with torch.no_grad():
        x.add_(1)


WRITES = {
    "method": lambda x: x.mul_(2),
    "operator": _augmented,
    "item": _assigned,
    "view": lambda x: x.T[2:].neg_(),
    "out": lambda x: torch.neg(x.detach(), out=x.detach()),
    "inplace": partial(torch.nn.functional.relu, inplace=True),
    "no_grad": _without_grad,
    "data": lambda x: x.data.mul_(2),
    "aten": lambda x: torch.ops.aten.mul_.Tensor(x, 2),
}


def read_write_read(write, attend, t):
    def score_mod(s, b, h, i, j):
        table = t.table.clone()
        before = table[h, j]
        write(table)
        return s + before - 2 * table[h, i + j]

    return attend(t.q, t.k, t.v, score_mod=score_mod)


def assert_as_plain(function, wrap=lambda f: f):
    ours = results(partial(wrap(function), attention), inputs(), torch.float32)
    assert_same(ours, results(partial(function, plain), inputs(), torch.float64))


@pytest.mark.parametrize("write", WRITES)
def test_each_read_sees_the_tensor_as_it_is_then(write):
    assert_as_plain(partial(read_write_read, WRITES[write]))


@pytest.mark.parametrize("write", ["method", "operator", "item", "view"])
def test_each_read_sees_the_tensor_as_it_is_then_under_compile(write):
    # Where Dynamo hides an assignment, the mod runs eagerly.
    wrap = partial(compiled, fullgraph=write != "item")
    assert_as_plain(partial(read_write_read, WRITES[write]), wrap)


def test_a_row_is_a_copy_even_in_inference_mode():
    t = inputs()

    def score_mod(s, b, h, i, j):
        table = t["table"].clone()
        row = table[h]
        table.zero_()
        return s + row[j]

    with torch.inference_mode():
        got, want = (
            attention(t["q"], t["k"], t["v"], score_mod=mod)
            for mod in (score_mod, lambda s, b, h, i, j: s + t["table"][h, j])
        )
    torch.testing.assert_close(got, want)


ALIASES = [
    lambda x: x.to(x.dtype),
    lambda x: x.type_as(x).contiguous(),
    lambda x: +x,
    lambda x: x.detach(),
    lambda x: x.clone(),
    lambda x: x.to(x.dtype, copy=True),
    lambda x: x.floor(),
    lambda x: x.long(),
]


def written_through_each(t, s, b, h, i, j):
    gap = i - j
    for alias in ALIASES:
        other = alias(gap)
        other += j
    return s + gap * gap / 500


def test_an_alias_shares_a_write_and_a_copy_does_not():
    assert_matches(written_through_each)
    assert_as_plain(
        lambda attend, t: attend(t.q, t.k, t.v, score_mod=partial(written_through_each, t)),
        compiled,
    )


@pytest.mark.parametrize("view", [lambda x: x[0], lambda x: x[1:][None], lambda x: x[...]])
@pytest.mark.parametrize("writes_view", [False, True])
def test_a_value_that_changed_by_way_of_a_view_is_refused(view, writes_view):
    t = inputs()

    def score_mod(s, b, h, i, j):
        source = t["table"][:, j] * 2
        written, stale = (source, view(source))[:: -1 if writes_view else 1]
        written += 1
        return s + stale[None].sum()

    with pytest.raises(TypeError, match="changed in place by way of a view"):
        attention(t["q"], t["k"], t["v"], score_mod=score_mod)


def own_backward(forward):
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return -gradient

    return lambda x: Reversed.apply(x)


def _cloned_without_grad(x):
    with torch.no_grad():
        return x.clone()


def _assigned_to_itself(x):
    x = x[None] * 1
    x[0] = 0.0
    return x[0]


def _hooked(x):
    x.register_hook(lambda gradient: -gradient)
    return x


@torch.library.custom_op("sdpa_graph_tests::doubled", mutates_args=())
def _doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


_doubled.register_fake(torch.empty_like)

CHANGED_GRADIENTS = {
    "straight through": own_backward(torch.round),
    "identity": own_backward(lambda x: x),
    "comparison": own_backward(lambda x: (x > 0).float()),
    "no_grad": _cloned_without_grad,
    "hook": _hooked,
    "data": lambda x: x.data,
    "assignment": _assigned_to_itself,
    "custom op": _doubled,
}


@pytest.mark.parametrize("name", CHANGED_GRADIENTS)
@pytest.mark.parametrize("mode", ["eager", slow("compiled"), "fullgraph"])
def test_a_gradient_that_is_not_derived_from_the_ops_is_refused(name, mode):
    q, change = inputs()["q"].requires_grad_(), CHANGED_GRADIENTS[name]

    def function(q):
        return attention(q, q, q, score_mod=lambda s, b, h, i, j: change(s) * 2)

    error = torch._dynamo.exc.Unsupported if mode == "fullgraph" else TypeError
    with pytest.raises(error, match=r"cannot be traced|autograd\.Function|setitem"):
        (function if mode == "eager" else compiled(function, fullgraph=mode == "fullgraph"))(q)


@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_function_of_captured_tensors_alone_keeps_its_backward(wrap):
    change = CHANGED_GRADIENTS["straight through"]

    def function(attend, t):
        return attend(t.q, t.k, t.v, score_mod=lambda s, b, h, i, j: s + change(t.table)[h, j])

    assert_as_plain(function, wrap)


def test_asking_whether_a_score_is_a_tensor_is_no_function():
    def score_mod(t, s, b, h, i, j):
        isinstance(s, torch.Tensor)
        scaled = s * t.scalar.double()
        isinstance(s, torch.Tensor)
        return torch.tanh(scaled) + t.table.exp()[h, j]

    assert_matches(score_mod)
