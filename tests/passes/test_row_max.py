"""A softmax may keep a stale peak only if no result can tell."""

import pytest

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import feature_axis, runtime_axis, scratch, slot, store
from sdpa_graph.nodes.regions import Domain, Softmax
from sdpa_graph.nodes.values import INFINITY, ZERO, equal, exp, log, maximum, where
from sdpa_graph.passes.simplify.row_max import needs_true_max
from tests.support import variants
from tests.support.cases import E4M3, rig_of
from tests.support.variants import Variant

DOMAIN = Domain(*(runtime_axis(name, 8) for name in "bhij"))
SOFTMAX = Softmax(slot("s", DOMAIN.i, DOMAIN.j), DOMAIN)
PEAK, TOTAL = SOFTMAX.row_max, SOFTMAX.total * SOFTMAX.unit
SUMS = slot("acc", DOMAIN.i, feature_axis(64)) * SOFTMAX.unit
SHIFT = maximum(PEAK, 3.0)


def needs_it(value):
    return needs_true_max(SOFTMAX, [store(scratch("result", FLOAT, (1,)), (ZERO,), value)])


@pytest.mark.parametrize(
    "value",
    [
        SUMS / TOTAL,
        SUMS / where(equal(TOTAL, 0.0), 1.0, TOTAL),
        where(equal(PEAK, -INFINITY), 0.0, PEAK) + log(TOTAL),
        SUMS * exp(PEAK),
        SHIFT + log(TOTAL * exp(PEAK - SHIFT) + exp(3.0 - SHIFT)),
    ],
)
def test_the_peak_cancels(value):
    assert not needs_it(value)


@pytest.mark.parametrize(
    "value",
    [
        PEAK,
        TOTAL,
        SUMS,
        SUMS / (TOTAL + 1e-6),
        SUMS / (TOTAL * TOTAL),
        PEAK * 2.0 + log(TOTAL),
        SHIFT + log(TOTAL),
        where(PEAK > 0.0, SUMS / TOTAL, 0.0),
        where(equal(SUMS, 0.0), 1.0, SUMS) / TOTAL,
    ],
)
def test_the_peak_shows(value):
    assert needs_it(value)


@pytest.mark.parametrize(
    ("options", "is_kept"),
    [
        ({}, True),
        ({"sink": True, "lengths": ((9, 9), (9, 9)), "dropout": "random"}, True),
        ({"row_outputs": True}, False),
        ({"splits": 2}, False),
        ({"dtype": E4M3}, False),
    ],
)
def test_attention_keeps_its_peaks_unless_they_are_results(options, is_kept):
    plan = rig_of(variants.add_forward, Variant(s_q=200, **options)).plan
    (stage,) = (each for each in plan.stages if each.skeleton.family == "hopper")
    assert (stage.spec.lazy_exponentials is not None) is is_kept
