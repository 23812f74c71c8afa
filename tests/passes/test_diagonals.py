"""Which expressions are constant along diagonals, against trying every element."""

from itertools import product

import pytest

from sdpa_graph.nodes.dtypes import INT64
from sdpa_graph.nodes.values import cast, maximum, minimum, where
from sdpa_graph.passes.schedule.masks.diagonals import constant_on_diagonals
from tests.passes.expressions import evaluate, i, j

EXPRESSIONS = {
    "difference": i - j,
    "offset first": (i + j.extent) - j,
    "negated": -j + i,
    "widened": cast(i, INT64) - cast(j, INT64),
    "scaled": (i * 3 - 3 * j) // 7,
    "spread": maximum(i, j) - minimum(i, j),
    "chosen": where(i > j, i, j) - j,
    "comparison": i + 2 < j,
    "sum": i + j,
    "steep": i * 2 - j,
    "steep comparison": i * 2 < j,
    "chunks": i // 4 - j // 4,
    "clamped row": minimum(i, 5) - j,
    "product": (i - j) * i,
    "chosen by row": where(i > 3, i - j, 0),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_an_expression_is_found_exactly_if_it_follows_from_the_distance(name):
    value = EXPRESSIONS[name]
    is_constant = all(
        evaluate(value, {i: y, j: x}) == evaluate(value, {i: y + 1, j: x + 1})
        for y, x in product(range(9), repeat=2)
    )
    assert (value in constant_on_diagonals(value, i, j)) == is_constant
