"""A mod means what it means to torch, also where its numbers wrap, round or overflow."""

import sys

import pytest
import torch

from tests.pytorch.support import GPU, INTERPRETER, on
from tests.support.eager import assert_matches_eager

INT_MAX, LONG_MAX, FLOAT_MIN = 2**31 - 1, sys.maxsize, torch.finfo(torch.float32).min
SHAPE = 2, 1, 70, 70

# `t` makes a tensor with a number for each batch.
MASKS = {
    "no window": lambda b, i, j, t: (i >= j) & ((i - j).long() < LONG_MAX),
    "no window, negated": lambda b, i, j, t: (i >= j) & ((j - i).long() > -LONG_MAX - 1),
    "steep": lambda b, i, j, t: i * 2**26 >= j,
    "far offset": lambda b, i, j, t: j <= i + INT_MAX,
    "loaded offset": lambda b, i, j, t: j <= i + t(INT_MAX - 40, -5).int()[b],
    "loaded long offset": lambda b, i, j, t: i - j + t(LONG_MAX - 9, 3)[b] >= 0,
    "loaded on both sides": lambda b, i, j, t: i + t(LONG_MAX - 9, 3)[b] >= j + t(-9, 2**62)[b],
    "rounded": lambda b, i, j, t: (i + 2**26).float() >= (j + 2**26).float(),
    "rounded sum": lambda b, i, j, t: i.float() + t(2**25, 7)[b] - t(2**25, 2)[b] >= j.float(),
    "rounded ids": lambda b, i, j, t: (i + t(2**27, 0)[b]).float() == (j + t(2**27, 0)[b]).float(),
    "true quotients": lambda b, i, j, t: (i / t(3, 41)[b]).floor() >= (j / t(3, 41)[b]).floor(),
    "circle": lambda b, i, j, t: (i * i + j * j).sqrt() <= t(25, 65)[b],
    "sign of zero": lambda b, i, j, t: 1 / ((j - i).float() * 0.0 + 0.0) > 0,
}
SCORES = {
    "wrapping lookup": lambda s, b, i, j, t: (
        s + t(0.0, 3.0)[(i + t(INT_MAX - 40, 0).int()[b] > j).int()]
    ),
    # On a GPU, torch would multiply by a Python number's reciprocal, and 41 / 41 would fall short.
    "bucket edges": lambda s, b, i, j, t: s + ((i - j) * 0.1 * 10.0 / s.new_tensor(41.0)).floor(),
    "rounded product": lambda s, b, i, j, t: s + ((i - j) * 0.1 + (j - i) * 0.1 > 0) * 2.0,
    "lowest float": lambda s, b, i, j, t: s + (j > i).float() * FLOAT_MIN / 0.5,
    "loaded lowest float": lambda s, b, i, j, t: s + (j > i).float() * t(FLOAT_MIN, -1e9)[b] * 2.0,
}


def numbers_on(device):
    return lambda *numbers: torch.tensor(numbers, device=device)


@on(INTERPRETER, GPU)
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_is_torchs(name, backend, device):
    def mask_mod(b, h, i, j):
        return MASKS[name](b, i, j, numbers_on(device))

    assert_matches_eager(SHAPE, backend, device, mask_mod=mask_mod)


@on(INTERPRETER, GPU)
@pytest.mark.parametrize("name", SCORES)
def test_a_score_is_torchs(name, backend, device):
    def score_mod(s, b, h, i, j):
        return SCORES[name](s, b, i, j, numbers_on(device))

    assert_matches_eager(SHAPE, backend, device, score_mod=score_mod)


@on(INTERPRETER, GPU)
def test_a_plan_for_small_offsets_does_not_serve_one_that_wraps(backend, device):
    for step in (5, 9, INT_MAX - 30, 7):
        assert_matches_eager(
            SHAPE, backend, device, mask_mod=lambda b, h, i, j, step=step: j <= i + step
        )
