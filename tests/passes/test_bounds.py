"""Loop bounds, against trying every element of the mask."""

import pytest

from sdpa_graph.nodes.values import equal
from sdpa_graph.passes.schedule.bounds import FIRST, LAST, loop_bounds
from tests.passes.expressions import evaluate, i, j

TILE = 4

CONVEX_MASKS = {
    "causal": j <= i,
    "strictly causal": j < i,
    "negated": ~(j > i),
    "shifted": j <= i + (j.extent - i.extent),
    "shifted out of sight": j <= i - 9,
    "window": (j <= i) & (i - j < 7),
    "anti-diagonal": i + j >= 20,
    "diagonal": equal(i, j),
    "padded": (j <= i) & (j < 13),
}
OTHER_MASKS = {
    "prefix": (j <= i) | (j < 10),
    "sink and window": (j < 2) | ((j <= i) & (i - j < 5)),
    "dilated": equal((i + j) % 3, 0),
    "steep": j * 2 <= i,
    "quadratic": i * j < 100,
    "off the diagonal": ~equal(i, j),
}


def tiles(mask, along, across):
    """For each tile: (visited, unmasked, where it has a visible element, where it has no other)."""
    bounds = loop_bounds(mask, along, across)
    for first in range(0, across.size, TILE):
        tile = range(first, min(first + TILE, across.size))
        start, inner, inner_stop, stop = (
            evaluate(b, {FIRST: first, LAST: tile[-1]}) for b in bounds
        )
        kept = [[evaluate(mask, {along: x, across: y}) for y in tile] for x in range(along.size)]
        some, every = ({x for x, line in enumerate(kept) if test(line)} for test in (any, all))
        yield set(range(start, stop)), set(range(inner, inner_stop)), some, every


either_loop = pytest.mark.parametrize(("along", "across"), [(j, i), (i, j)], ids=["keys", "rows"])


@either_loop
@pytest.mark.parametrize("name", CONVEX_MASKS | OTHER_MASKS)
def test_no_visible_element_is_skipped_and_no_hidden_one_is_left_unmasked(name, along, across):
    for visited, unmasked, some, every in tiles((CONVEX_MASKS | OTHER_MASKS)[name], along, across):
        assert unmasked <= every
        assert some <= visited <= set(range(along.size))


@either_loop
@pytest.mark.parametrize("name", CONVEX_MASKS)
def test_the_bounds_of_a_band_are_tight(name, along, across):
    for visited, unmasked, some, every in tiles(CONVEX_MASKS[name], along, across):
        assert (visited, unmasked) == (some, every)
