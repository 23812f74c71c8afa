"""The algebra's work follows an expression's length, and takes none of Python's stack."""

import cProfile
import pstats
from functools import reduce

import pytest

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import slot
from sdpa_graph.nodes.values import INFINITY, cast, equal, exp, where
from sdpa_graph.passes.schedule.masks.bounds import loop_bounds, tile_mask
from sdpa_graph.passes.schedule.masks.conditions import support
from sdpa_graph.passes.schedule.masks.diagonals import constant_on_diagonals
from sdpa_graph.passes.schedule.masks.ranges import Ranges
from sdpa_graph.passes.simplify.identities import simplify
from sdpa_graph.passes.simplify.reassociation import Reassociation
from tests.passes.expressions import i, j

s, row, scale = slot("s", i, j), slot("row", i), slot("scale")
# name: (start, step, end)
MASKS = {
    "sum": (i, lambda x, n: x + n, lambda x: x >= j),
    "float sum": (cast(i, FLOAT), lambda x, n: x + 1.0, lambda x: x >= cast(j, FLOAT)),
    "logic": (j <= i, lambda x, n: ~x if n % 50 else x | equal(j, n), lambda x: x),
}
SCORES = {
    "scales": lambda x, n: x * scale,
    "doublings": lambda x, n: x + x,
    "row terms": lambda x, n: x - row,
    "masks": lambda x, n: where(j < n, x, -INFINITY),
}


def assert_linear(work):
    """Calls are counted, since times would vary with the machine's load."""
    counts = []
    for length in (300, 1200):
        with cProfile.Profile() as profile:
            work(length)
        counts.append(pstats.Stats(profile).total_calls)
    assert counts[1] < 5 * counts[0]


@pytest.mark.parametrize("name", MASKS)
def test_a_long_mask(name):
    start, step, end = MASKS[name]

    def work(length):
        mask = simplify(end(reduce(step, range(length), start)))
        loop_bounds(mask, j, i), tile_mask(mask, i, j), Ranges(mask, i, j)
        constant_on_diagonals(mask, i, j)

    assert_linear(work)


@pytest.mark.parametrize("name", SCORES)
def test_a_long_score(name):
    def work(length):
        weight = exp(reduce(SCORES[name], range(length), s) - row) * scale
        support([weight])
        fast = Reassociation(i, j)
        fast.contracted(fast.rewritten([weight], [])[weight])

    assert_linear(work)
