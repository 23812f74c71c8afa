"""FP4_E2M1 as arithmetic on bytes. Each holds two neighbours, the first in its lower half."""

from itertools import pairwise

from sdpa_graph.nodes.dtypes import FP4_MAGNITUDES, INT32
from sdpa_graph.nodes.primitives import Gather, indices_of
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.nodes.values import ZERO, Value, as_value, cast, equal, where

_SIGN, _CODES = 8, 16


def decoded(pairs: Value, tensor: Tensor) -> Value:
    """The numbers of `tensor`, whose bytes are `pairs`."""
    at, axis = list(indices_of(tensor.dim)), _paired_axis(tensor)
    is_first, at[axis] = equal(at[axis] % 2, 0), at[axis] // 2
    byte = Gather(pairs, tuple(at))
    code = where(is_first, byte % _CODES, byte // _CODES)
    magnitude = as_value(0.0)
    for count, number in enumerate(FP4_MAGNITUDES[1:], 1):
        magnitude = where(equal(code % _SIGN, count), number, magnitude)
    return where(code < _SIGN, magnitude, -magnitude)


def encoded(x: Value, tensor: Tensor) -> Value:
    """The bytes of `tensor`, if it holds `x`."""
    codes, at, axis = _rounded(x), indices_of(tensor.in_bytes.dim), _paired_axis(tensor)
    first, second = (Gather(codes, (*at[:axis], 2 * at[axis] + n, *at[axis + 1 :])) for n in (0, 1))
    return first + second * _CODES


def _rounded(x: Value) -> Value:
    """Counts the midpoints that it has passed, with ties to even. NaN passes none."""
    count: Value = ZERO
    for below, neighbours in enumerate(pairwise(FP4_MAGNITUDES)):
        midpoint = sum(neighbours) / 2
        count += cast(abs(x) >= midpoint if below % 2 else abs(x) > midpoint, INT32)
    return where(x < 0.0, count + _SIGN, count)


def _paired_axis(tensor: Tensor) -> int:
    assert tensor.paired_axis is not None
    return tensor.paired_axis
