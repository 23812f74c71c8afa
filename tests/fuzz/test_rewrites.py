"""Rewritten expressions and their tile classes, beside torch's evaluation of what was written."""

from random import Random

import pytest
import torch
from hypothesis import settings

from sdpa_graph.nodes.dtypes import INTEGERS
from sdpa_graph.nodes.elements import Slot
from sdpa_graph.nodes.values import maximum, minimum, walk
from sdpa_graph.passes.schedule.masks.bounds import FIRST, Tiles, prefix_length, tile_mask
from sdpa_graph.passes.schedule.masks.conditions import support, visible
from sdpa_graph.passes.schedule.masks.diagonals import constant_on_diagonals
from sdpa_graph.passes.schedule.masks.ranges import Ranges
from sdpa_graph.passes.simplify.identities import simplify
from sdpa_graph.passes.simplify.limits import limits_finder
from tests.fuzz.random_expressions import RandomExpressions

DRAWS = 100 * settings().max_examples
TILE = 4


def seeded(check):
    def test():
        for seed in range(DRAWS):
            try:
                check(RandomExpressions(Random(seed)))
            except AssertionError:
                pytest.fail(f"with seed {seed}")

    return test


def places(draw, axis, *landmarks):
    """All of a short axis. Of a long one, what lies near its ends, powers of two and landmarks."""
    extent = draw.extent(axis)
    centres = [0, 20, extent - 20, extent, 2**24, 2**29, draw.random.randrange(extent), *landmarks]
    near = {x + step for x in centres for step in range(-16, 16)}
    return torch.tensor(sorted(x for x in near if 0 <= x < extent), dtype=torch.int32)


def grid(draw):
    return {draw.i: places(draw, draw.i)[:, None], draw.j: places(draw, draw.j)[None]}


def is_same(x, y):
    return x.dtype == y.dtype and ((x == y) | (x != x) & (y != y)).all()


def either_loop(draw):
    return draw.random.sample([draw.i, draw.j], 2)


@seeded
def test_simplify_changes_no_value(draw):
    values = [draw.condition(1), draw.integer(2), draw.real(3), 1.0 / draw.real(2)]
    simpler = [simplify(value) for value in values]
    draw.relaunch()
    at = grid(draw)
    for value, rewritten in zip(values, simpler, strict=True):
        assert is_same(draw.by_torch(value, at), draw.by_torch(rewritten, at))


@seeded
def test_integers_stay_within_their_limits(draw):
    limits = limits_finder()
    found = {x: limits(x) for x in walk([draw.integer(3)]) if x.dtype in INTEGERS}
    draw.relaunch()
    known = grid(draw)
    for value, (low, high) in found.items():
        numbers = known[value] = draw.by_torch(value, known)
        assert low <= numbers.min().item() <= numbers.max().item() <= high


@seeded
def test_skipped_tiles_show_nothing_and_unmasked_ones_hide_nothing(draw):
    mask, (along, across) = draw.condition(draw.random.randint(0, 2)), either_loop(draw)
    bounds = Tiles(simplify(mask) & along.in_range, along, across, TILE, TILE).bounds()
    draw.relaunch()
    firsts = (places(draw, across) // TILE * TILE).unique()[:, None]
    start, low, high, stop = (draw.by_torch(x, {FIRST: firsts}) for x in bounds)
    is_ordered = (start >= 0) & (start <= low) & (low <= high) & (high <= stop)
    assert (is_ordered & (stop <= -(-draw.extent(along) // TILE))).all()

    ends = torch.cat([x.flatten() for x in (start, low, high, stop)]).unique().tolist()
    x = places(draw, along, *(TILE * end for end in ends))[None]
    tile = x // TILE
    for row in range(TILE):
        y = (firsts + row).clamp(max=draw.extent(across) - 1)
        shows = draw.by_torch(mask, {along: x, across: y})
        assert not (shows & ((tile < start) | (tile >= stop))).any()
        assert not (~shows & (tile >= low) & (tile < high)).any()


@seeded
def test_an_edge_masks_as_the_mask_was_written(draw):
    mask, (along, across) = draw.condition(draw.random.randint(0, 1)), either_loop(draw)
    merged, length = tile_mask(simplify(mask), along, across), prefix_length(simplify(mask), along)
    draw.relaunch()
    at = grid(draw)
    shows = draw.by_torch(mask, at)
    assert is_same(draw.by_torch(merged, at), shows)
    assert not draw.by_torch(merged, at | {along: torch.tensor([[draw.extent(along)]]).int()}).any()
    assert length is None or is_same(draw.by_torch(along < length, at), shows)


@seeded
def test_ranges_rule_out_no_outcome_that_occurs(draw):
    mask = draw.condition(draw.random.randint(0, 2))
    ranges = Ranges(simplify(mask), draw.i, draw.j)
    draw.relaunch()
    for _ in range(3):
        rows, keys = (draw.random.choices(places(draw, a).tolist(), k=2) for a in (draw.i, draw.j))
        at = {draw.i: torch.tensor(rows).int()[:, None], draw.j: torch.tensor(keys).int()[None]}
        ends = {
            Slot(f"{name}[{n}]", vector.dtype, ()): end(draw.by_torch(vector, at)).view(1, 1)
            for n, vector in enumerate(ranges.vectors)
            for name, end in (("lows", torch.min), ("highs", torch.max))
        }
        may_show, may_hide = (draw.by_torch(x, ends) for x in ranges.verdict)
        shows = draw.by_torch(mask, at)
        assert (may_show >= shows.any()) & (may_hide >= (~shows).any())


@seeded
def test_what_follows_from_the_distance_is_the_same_along_each_diagonal(draw):
    i, j, (near, far) = draw.i, draw.j, (draw.linear(0), draw.linear(1))
    shifted = [i + near, j - far, i - j, i, j]
    x, y = draw.random.sample([*shifted, *(each * 2**26 for each in shifted)], 2)
    roots = [draw.integer(2), draw.condition(0), x < y, x - y, maximum(x, y) - minimum(x, y)]
    found = [value for root in roots for value in constant_on_diagonals(root, i, j)]
    draw.relaunch()
    at = grid(draw)
    at = {i: at[i] + 0 * at[j], j: at[j] + 0 * at[i]}
    in_first_row = {i: 0 * at[i], j: at[j] - at[i]}
    for value in found:
        assert is_same(draw.by_torch(value, at), draw.by_torch(value, in_first_row))


@seeded
def test_a_mask_is_found_only_where_the_tile_is_filled_or_nan(draw):
    tile = draw.real(3)
    at = grid(draw)
    numbers = draw.by_torch(tile, at)
    for conditions, fill in ((visible(tile), -torch.inf), (support([tile]), 0.0)):
        for condition in conditions:
            assert (draw.by_torch(condition, at) | (numbers == fill) | numbers.isnan()).all()
