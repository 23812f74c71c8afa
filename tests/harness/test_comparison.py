import math

import pytest
import torch

from sdpa_graph import data_type
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.harness.comparison import compare
from tests.frontend.graphs import doubling


def agrees(got, wanted, dtype=data_type.FLOAT):
    graph, x, _ = doubling()
    x.set_data_type(dtype)
    return compare(
        compilation_of(graph).inferred, {0: torch.tensor(got)}, {0: torch.tensor(wanted)}
    )[0].ok


@pytest.mark.parametrize(
    ("got", "wanted", "is_ok"),
    [
        ([1.00001, -math.inf, math.nan], [1.0, -math.inf, math.nan], True),
        ([0.0], [0.0], True),
        ([1.001], [1.0], False),
        ([0.001], [0.0], False),
        ([1.0, math.nan], [1.0, 1.0], False),
        ([1.0, 1.0], [1.0, math.nan], False),
        ([1.0, math.inf], [1.0, -math.inf], False),
        ([1.005] + [1.0] * 9999, [1.0] * 10000, False),
        ([2**40 + 1], [2**40], False),
    ],
)
def test_what_counts_as_the_same(got, wanted, is_ok):
    assert agrees(got, wanted) == is_ok


def test_the_narrowest_float_sets_the_limit():
    assert agrees([1.01], [1.0], data_type.BFLOAT16)
    assert not agrees([1.01], [1.0], data_type.HALF)
