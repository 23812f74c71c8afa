"""A replay gives what its function would, and is made only of one that does nothing but launch."""

from unittest import mock

import pytest
import torch

from sdpa_graph.pytorch.fp8 import quantisers
from sdpa_graph.pytorch.runtime.cache import CachedGraph
from sdpa_graph.pytorch.runtime.replay import forbid_replay, replayed
from tests.pytorch.support import call_of, randn


def rows(*shape):
    return randn(*shape, 16, requires_grad=False)


def packed_from_one_row():
    return call_of(rows(1, 2).expand(9, 2, 16), *rows(2, 9, 2), cu_seqlens=torch.tensor([0, 9]))


def runs_for(calls, function=quantisers.quantised_operands):
    counted = mock.Mock(side_effect=function)
    for call in calls:
        found, want = replayed(counted, call), function(call)
        torch.testing.assert_close(found, want, rtol=0, atol=0, check_stride=True)
    return counted.call_count


@pytest.mark.parametrize(
    ("make", "runs"),
    [
        (lambda: call_of(*rows(3, 1, 2, 9)), 1),
        (lambda: call_of(rows(1, 2, 9), *rows(2, 1, 2, 0)), 2),
        (packed_from_one_row, 2),
    ],
    ids=["plain", "a result is filled", "an input is copied"],
)
def test_the_second_call(make, runs):
    torch.manual_seed(0)
    assert runs_for([make(), make()]) == runs


def test_a_tensor_that_was_given_twice_may_be_two():
    q, k, v = rows(3, 1, 2, 8)
    assert runs_for([call_of(q, q, q), call_of(q, k, v), call_of(k, k, k)]) == 2


_DOUBLE = CachedGraph("double", lambda given, _: given.output("y", given.input("x") * 2.0))


def doubled(x, into=None):
    y = x.new_empty(x.shape) if into is None else into
    _DOUBLE(None, {"x": x, "y": y})
    return y


def of_two_types(q):
    memory = q.new_empty(3, *q.shape)
    wide = memory[1:].flatten().view(torch.float32).view(q.shape)
    return {"wide": doubled(q, wide), "narrow": doubled(wide, memory[0])}


def by_what_it_holds(q):
    forbid_replay()
    return {"y": doubled(q if q.sum() > 0 else doubled(q))}


FUNCTIONS = {
    "views of temporaries": (lambda q: {"y": doubled(doubled(doubled(q)[:, 1:])[..., 3:])}, 1),
    "a view of an input": (lambda q: {"y": doubled(q[:, :1].mT)}, 1),
    "a transposed result": (lambda q: {"y": doubled(q).mT}, 1),
    "a part of a result": (lambda q: {"y": doubled(q)[:, 1:, ::2]}, 1),
    "halves of a result": (lambda q: dict(zip("ab", doubled(q).chunk(2, 1), strict=True)), 1),
    "results of two types in one storage": (of_two_types, 1),
    "a view that starts later": (lambda q: {"y": doubled(q[:, 1:])}, 3),
    "an input is returned": (lambda q: {"y": doubled(q), "q": q}, 3),
    "torch works in between": (lambda q: {"y": doubled(doubled(q) + 1)}, 3),
    "an input is read": (by_what_it_holds, 3),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_what_can_be_replayed(name):
    function, runs = FUNCTIONS[name]
    calls = [call_of(*rows(3, 1, 2, 8)) for _ in range(3)]
    assert runs_for(calls, lambda call: function(call.tensors["q"])) == runs


def test_operands_that_shared_a_storage_may_lie_apart():
    def of_keys(call):
        return {"y": doubled(call.tensors["k"][:, :1])}

    apart = [rows(1, 2, 8) for _ in "qkv"]
    assert runs_for([call_of(*rows(3, 1, 2, 8)), call_of(*apart)], of_keys) == 1


def test_a_replay_may_be_made_of_a_function_that_replays():
    def twice(call):
        return {"y": doubled(replayed(quantisers.quantised_operands, call)["key_mean"])}

    replayed(quantisers.quantised_operands, call_of(*rows(3, 1, 2, 8)))
    assert runs_for([call_of(*rows(3, 1, 2, 8)) for _ in range(2)], twice) == 1
