"""A replay gives what its function would, and is made only of one that does nothing but launch."""

from unittest import mock

import pytest
import torch

from sdpa_graph.pytorch.fp8 import quantisers
from sdpa_graph.pytorch.runtime.replay import replayed
from tests.pytorch.support import call_of, randn


def rows(*shape):
    return randn(*shape, 16, requires_grad=False)


def packed_from_one_row():
    return call_of(rows(1, 2).expand(9, 2, 16), *rows(2, 9, 2), cu_seqlens=torch.tensor([0, 9]))


def runs_for(calls):
    function = mock.Mock(side_effect=quantisers.quantised_operands)
    for call in calls:
        found, want = replayed(function, call), quantisers.quantised_operands(call)
        torch.testing.assert_close(found, want, rtol=0, atol=0)
    return function.call_count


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
