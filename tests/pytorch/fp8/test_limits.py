"""The figures under "Limits" in docs/fp8.md, for block scaling and for current scaling."""

import math

import pytest
import torch

from tests.pytorch.fp8.support import batch_of, error, exact_step, limit, module_of, step

SHAPE = (1, 16, 512, 64)
ALL, OTHERS = slice(None), torch.arange(512) != 5


def outlier(name):
    batch = batch_of("cpu", shape=SHAPE)
    batch[name][:, :, 5] *= 30
    return batch, {}


def faint_tail(binades):
    batch = batch_of("cpu", shape=SHAPE, q=0.3)
    batch["q"][..., 0], batch["k"][..., 0] = 8, 0
    batch["k"][:, :, 8:, 0] = -binades * math.log(2)
    return batch, {}


def nearly_equal_weights():
    batch = batch_of("cpu", shape=(1, 1, 2**16, 128), q=0.05, d_o=0.1)
    keys = batch_of("cpu", 1, (1, 1, 256, 128))
    return batch | {"k": keys["k"], "v": keys["v"], "d_o": batch["d_o"] + 1}, {}


def left_padding_under_the_lowest_float(size):
    batch, is_token = batch_of("cpu", shape=SHAPE), torch.arange(512) >= 100
    for name, factor in {"q": size, "k": size, "v": size, "d_o": 0}.items():
        batch[name][:, :, :100] *= factor
    is_shown = is_token.expand(512, 512).tril()
    return batch, {"attn_mask": torch.zeros(512, 512).where(is_shown, torch.finfo().min)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "arguments", "name", "rows", "figures"),
    [
        (outlier, ["q"], "o", OTHERS, (0.08, 0.05)),
        (outlier, ["q"], "d_k", ALL, (0.24, 1.36)),
        (outlier, ["k"], "d_q", ALL, (0.15, 0.44)),
        (faint_tail, [12], "d_k", slice(8, None), (0.43, 0.08)),
        (faint_tail, [16], "d_k", slice(8, None), (1.0, 0.08)),
        (faint_tail, [16], "d_k", ALL, (0.06, 0.08)),
        (nearly_equal_weights, [], "d_k", ALL, (0.11, 0.08)),
        (left_padding_under_the_lowest_float, [30], "o", slice(100, None), (0.22, 0.05)),
        (left_padding_under_the_lowest_float, [5], "o", slice(100, None), (0.05, 0.05)),
    ],
)
def test_the_errors_are_as_documented(make, arguments, name, rows, figures):
    batch, options = make(*arguments)
    want = exact_step(batch, **options)[name][:, :, rows]
    found = (step(module_of(x), batch, **options)[name][:, :, rows] for x in ("block", "current"))
    assert [error(x, want) for x in found] == pytest.approx(figures, rel=0.05, abs=0.01)


def test_under_a_mask_a_large_query_coarsens_no_other():
    (batch, _), mask = outlier("q"), torch.ones(1, 512, dtype=torch.bool)
    found, exact = step(module_of("block"), batch, attn_mask=mask), exact_step(batch)
    assert error(found["o"][:, :, OTHERS], exact["o"][:, :, OTHERS]) < limit("block", "o")


@pytest.mark.slow
def test_rows_that_round_at_different_places_even_out():
    """Softmax cannot tell a number that is added to a whole row."""
    batch, _ = nearly_equal_weights()
    found = step(module_of("block"), batch, score_mod=lambda s, b, h, i, j: s + i % 64 * 0.0108)
    assert error(found["d_k"], exact_step(batch)["d_k"]) < limit("block", "d_k")
