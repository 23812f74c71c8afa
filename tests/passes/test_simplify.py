"""The algebra that makes a generated inner loop as short as a hand-written one."""

import math

import pytest

from sdpa_graph.nodes.dtypes import FLOAT, INT32, DataType
from sdpa_graph.nodes.elements import load, runtime_axis, scratch, slot
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import TRUE, Pointwise, cast, constant, exp, minimum, walk, where
from sdpa_graph.passes.simplify.factors import fold_factors, split_factor
from sdpa_graph.passes.simplify.identities import simplify
from sdpa_graph.passes.simplify.loads import trim_loads
from sdpa_graph.passes.simplify.reassociation import Reassociation

i, j = runtime_axis("i", 8), runtime_axis("j", 8)
s, row, a, b = slot("s", i, j), slot("row", i), slot("a"), slot("b")


def ops_per_element(root):
    inner = [value for value in walk([root]) if isinstance(value, Pointwise) and j in value.axes]
    return [value.op for value in inner]


@pytest.mark.parametrize(
    ("value", "simpler"),
    [
        (s * 1.0 + 0.0, s),
        (-(-s), s),  # noqa: B002
        (constant(2.0) * 3.0 + s, 6.0 + s),
        (where(TRUE & (j < i), s, a), where(j < i, s, a)),
        (where(constant(1) < 2, s, a), s),
        (cast(j, FLOAT) <= cast(i, FLOAT) + 2.0, j <= i + 2),
        (cast(j < i, INT32) & (j < 3), (j < i) & (j < 3)),
    ],
)
def test_identities(value, simpler):
    assert simplify(value) is simpler


@pytest.mark.parametrize(
    "value",
    [
        s * 0.0,
        s - s,
        s / s,
        constant(1.0) / 0.0 + s,
        cast(cast(s, DataType.HALF), FLOAT),
        cast(j, FLOAT) <= cast(i, FLOAT) + 0.5,
    ],
    ids=["times zero", "minus itself", "over itself", "over zero", "rounding", "half an index"],
)
def test_what_nan_infinity_or_rounding_would_change_is_left_alone(value):
    assert simplify(value) is value


def test_nan_constants_are_not_folded_by_pythons_rules():
    value = Pointwise(Op.MAX, FLOAT, (constant(1.0), constant(math.nan)))
    assert simplify(value) is value


def test_factors_that_do_not_vary_along_the_loop_are_split_off():
    core, factor = split_factor(a * s * row / b, j)
    assert core is s
    assert factor is a * row / b


def test_a_chain_of_scales_costs_one_multiplication():
    assert ops_per_element(fold_factors(s * a * b * 0.125, i, j)) == [Op.MUL]


def test_a_scaled_exponential_costs_one_multiply_add_and_one_exp2():
    weight = exp(s * a - row) * b
    reassociation = Reassociation(i, j)
    assert ops_per_element(reassociation.rewritten([weight], [])[weight]) == [
        Op.MUL,
        Op.ADD,
        Op.EXP2,
    ]
    assert (b > 0.0) in set(reassociation.conditions)


def test_a_masked_load_tests_each_thing_once():
    cache, length = scratch("cache", FLOAT, (8,)), cast(a, INT32)
    page = load(scratch("table", INT32, (8,)), [j])
    in_range = where(page < 8, page, 0)
    guarded = load(cache, [in_range], j.in_range & (page < 8) & (j < length))
    assert trim_loads(guarded) is load(cache, [page], (j < minimum(j.extent, length)) & (page < 8))
    unguarded = load(cache, [in_range], j.in_range)
    assert trim_loads(unguarded) is unguarded
