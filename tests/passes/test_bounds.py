"""Loop bounds, against trying every element of the mask."""

import pytest

from sdpa_graph.nodes.dtypes import FLOAT, INT32, INT64
from sdpa_graph.nodes.elements import load, scratch
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import ZERO, Parameter, cast, equal, walk
from sdpa_graph.passes.schedule.masks.bounds import FIRST, LAST, loop_bounds, tile_mask, unsolvable
from sdpa_graph.passes.simplify.identities import simplify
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


def tiles(mask, along, across, known=()):
    """For each tile: (visited, unmasked, where it has a visible element, where it has no other)."""
    bounds, known = loop_bounds(mask, along, across), dict(known)
    for first in range(0, across.size, TILE):
        tile = range(first, min(first + TILE, across.size))
        start, inner, inner_stop, stop = (
            evaluate(b, known | {FIRST: first, LAST: tile[-1]}) for b in bounds
        )
        kept = [
            [evaluate(mask, known | {along: x, across: y}) for y in tile] for x in range(along.size)
        ]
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


step, offset = Parameter("step", 5, INT32), load(scratch("offsets", INT32, (1,)), [ZERO])
long_offset = load(scratch("offsets", INT64, (1,)), [ZERO])
EVERYDAY_MASKS = {
    "run-time step": j <= i + step,
    "loaded offset": j <= i + offset,
    "loaded long offset": j <= i + long_offset,
    "loaded window": (i - j <= long_offset) & (-(i - j) <= long_offset),
    "shifted window": (j <= i + offset) & (i + offset - j < step),
    "no window": (j <= i) & (cast(i - j, INT64) < 2**63 - 1),
    "in floats": cast(j, FLOAT) <= cast(i, FLOAT) + cast(offset, FLOAT),
}
ALL_EVERYDAY_MASKS = EVERYDAY_MASKS | {
    "loaded on both sides": j + offset <= i + long_offset,
    "lengths in floats": cast(j, FLOAT)
    <= cast(i, FLOAT) + cast(long_offset, FLOAT) - cast(offset, FLOAT),
}
LOADED = {offset: 3, long_offset: 7}


@either_loop
@pytest.mark.parametrize("name", ALL_EVERYDAY_MASKS)
def test_numbers_that_could_wrap_but_do_not_leave_the_bounds_tight(name, along, across):
    mask = simplify(ALL_EVERYDAY_MASKS[name])
    assert not unsolvable([mask], along, across)
    for visited, unmasked, some, every in tiles(mask, along, across, LOADED):
        assert (visited, unmasked) == (some, every)


@either_loop
@pytest.mark.parametrize("name", EVERYDAY_MASKS)
def test_an_edge_compares_each_element_at_most_twice(name, along, across):
    mask = tile_mask(simplify(EVERYDAY_MASKS[name]), along, across)
    per_element = [x.op for x in walk([mask]) if along in x.axes and x is not along]
    assert per_element in ([Op.LT], [Op.LE, Op.LT, Op.AND])
