"""A tile's verdict from the ranges of its vectors, against trying every element."""

import random
from itertools import product

import pytest

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Slot, load, scratch
from sdpa_graph.nodes.values import equal
from sdpa_graph.passes.schedule.masks.ranges import Ranges
from tests.passes.expressions import evaluate, i, j

ids = scratch("ids", INT32, (99,))
x, y = load(ids, (i,)), load(ids, (j,))
# name: (mask, whether the ranges always tell)
MASKS = {
    "less": (x < y, True),
    "at most": (y <= x, True),
    "negated": (~(x < y), True),
    "keys alone": (y > 1, True),
    "equal": (equal(x, y), False),
    "unequal": (~equal(x, y), False),
    "both": (equal(x, y) & (y > 0), False),
    "either": ((x < y) | (x > 2), False),
    "mixed": ((x * y < 3) & (x <= y), False),
}


def verdict(mask, xs, ys):
    ranges, known = Ranges(mask, i, j), {}
    for n, vector in enumerate(ranges.vectors):
        numbers = [evaluate(vector, {x: a, y: b}) for a, b in product(xs, ys)]
        for name, end in (("lows", min), ("highs", max)):
            known[Slot(f"{name}[{n}]", vector.dtype, ())] = end(numbers)
    return tuple(bool(evaluate(each, known)) for each in ranges.verdict)


@pytest.mark.parametrize("name", MASKS)
def test_no_outcome_that_occurs_is_ruled_out(name):
    (mask, is_exact), draw = MASKS[name], random.Random(0)
    for _ in range(300):
        xs, ys = (draw.choices(range(4), k=2) for _ in range(2))
        found = {bool(evaluate(mask, {x: a, y: b})) for a, b in product(xs, ys)}
        may_show, may_hide = verdict(mask, xs, ys)
        allowed = {outcome for outcome, may in ((True, may_show), (False, may_hide)) if may}
        assert found == allowed if is_exact else found <= allowed


def test_only_tiles_that_a_document_ends_in_need_a_closer_look():
    assert verdict(equal(x, y), [2, 2], [2, 2]) == (True, False)
    assert verdict(equal(x, y), [2, 3], [0, 1]) == (False, True)
    assert verdict(equal(x, y), [2, 3], [3, 3]) == (True, True)
