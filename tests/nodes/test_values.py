import math

import pytest
import torch

from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT32, INT64, DataType
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.primitives import Input, Repeat, is_within, matmul
from sdpa_graph.nodes.values import (
    Parameter,
    cast,
    constant,
    exp,
    maximum,
    minimum,
    substitute,
    walk,
    where,
)

x, y = Input(0, (2, 1, 5), DataType.HALF), Input(1, (3, 1), FLOAT)
n = Input(2, (5,), INT32)


def test_values_that_are_built_alike_are_one_object():
    assert exp(x * 2.0 + y) is exp(x * 2.0 + y)
    assert x + y is not y + x


def test_constants_are_told_apart_by_their_bits_and_type():
    assert constant(math.nan) is constant(math.nan)
    assert constant(0.0) is not constant(-0.0)
    assert len({constant(1), constant(1.0), constant(True)}) == 3


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (x + x, FLOAT),
        (n + 1, INT32),
        (n + 2**31, INT64),
        (n / 2, FLOAT),
        (n < x, BOOLEAN),
        (where(n, x, 0), DataType.HALF),
        (where(n, x, 1.0), FLOAT),
    ],
)
def test_result_types(value, dtype):
    assert value.dtype is dtype


def test_shapes_broadcast_from_the_last_axis():
    assert (x + y).shape == (2, 3, 5)


def test_a_cast_between_narrow_floats_goes_through_fp32():
    assert cast(x, DataType.FP8_E4M3).operands == (cast(x, FLOAT),)


def test_a_value_refuses_to_be_a_python_condition():
    with pytest.raises(TypeError, match="no truth"):
        bool(x < y)


def test_a_chain_longer_than_pythons_stack_is_walked_and_rewritten():
    def chain(start):
        for _ in range(3000):
            start = exp(start)
        return start

    other = Input(3, (3, 1), FLOAT)
    assert len(walk([chain(y)])) == 3001
    assert substitute(chain(y), {y: other}) is chain(other)


def test_matmul_shares_heads_in_groups():
    q, k = Input(0, (2, 6, 5, 8), FLOAT), Input(1, (1, 2, 8, 7), FLOAT)
    product = matmul(q, k)
    assert product.shape == (2, 6, 5, 7)
    assert product.operands == (q, Repeat(k, 1, 3))


@pytest.mark.parametrize("op", [op for op in Op if op.fold], ids=lambda op: op.name)
def test_folding_an_op_agrees_with_evaluating_it(op):
    is_logical = op in (Op.AND, Op.OR, Op.NOT)
    pairs = [(True, False), (True, True)] if is_logical else [(7, 2), (2, 2), (-6, 4)]
    for pair in pairs:
        numbers = pair[: 1 + ("{1}" in op.source)]
        assert op.fold(*numbers) == getattr(torch, op.torch_name)(*map(torch.tensor, numbers))


@pytest.mark.parametrize("kind", ReduceKind, ids=lambda kind: kind.name)
def test_a_reductions_identity_changes_nothing(kind):
    assert getattr(torch, kind.torch_name)(torch.tensor([-3.5, kind.identity])) == -3.5


@pytest.mark.parametrize(
    ("lowest", "highest", "dtype", "expected"),
    [(0, 9, INT32, True), (0, 10, INT32, False), (-1, 9, INT32, False), (0, 9, FLOAT, False)],
)
def test_a_clamped_index_needs_no_guard_if_both_ends_are_inside(lowest, highest, dtype, expected):
    index = minimum(maximum(Input(0, (4,), dtype), lowest), Parameter("last", highest, dtype))
    assert is_within(index, 10) is expected
