"""Facts about strided layouts, against listing every address."""

import itertools
import math

import pytest

from sdpa_graph.nodes.tensor import may_overlap, memory_walk, row_major, span

LAYOUTS = list(
    itertools.product(
        [(2, 3, 2), (1, 4, 2), (3, 1, 1)], itertools.product([0, 1, 2, 3, 6, 7], repeat=3)
    )
)


def addresses(shape, strides):
    indices = itertools.product(*map(range, shape))
    return sorted(sum(i * step for i, step in zip(at, strides, strict=True)) for at in indices)


@pytest.mark.parametrize("shape", [(), (4,), (2, 1, 3, 5)])
def test_row_major_is_dense(shape):
    assert addresses(shape, row_major(shape)) == list(range(math.prod(shape)))
    assert not may_overlap(shape, row_major(shape))


def test_span_reaches_the_last_address():
    for shape, strides in LAYOUTS:
        assert span(shape, strides) == addresses(shape, strides)[-1] + 1


def test_no_overlap_is_missed():
    for shape, strides in LAYOUTS:
        if len(set(addresses(shape, strides))) < math.prod(shape):
            assert may_overlap(shape, strides), (shape, strides)


def test_a_memory_walk_covers_the_layouts_addresses():
    for shape, strides in LAYOUTS:
        walk = memory_walk(shape, strides)
        sizes, steps = [size for size, _ in walk], [step for _, step in walk]
        assert addresses(sizes, steps) == addresses(shape, strides)
