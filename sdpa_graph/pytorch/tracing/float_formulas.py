"""The nodes for each step on floats. An operand is a graph's tensor or a number."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph

# Below this, 1 + x loses too many of x's digits, and five terms of a series lose none.
_NEAR_ZERO = 1 / 16
_LARGEST_MULTIPLIED_POWER = 16


def multiplied_out(graph: PyGraph, x: Any, exponent: int) -> GraphTensor:
    """x to a positive whole power, by squaring."""
    if exponent == 1:
        return graph.identity(x)
    root = multiplied_out(graph, x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def remainder(graph: PyGraph, x: Any, y: GraphTensor | float) -> GraphTensor:
    """With the divisor's sign."""
    if isinstance(y, GraphTensor) or not y > 0:
        return graph.identity(x) % y
    rest = graph.mod(x, y)
    return graph.binary_select(rest + y, rest, rest < 0)


def _power(graph: PyGraph, x: Any, y: Any) -> GraphTensor:
    if isinstance(y, float):
        if abs(y) == 0.5:
            return graph.sqrt(x) if y > 0 else graph.rsqrt(x)
        if y.is_integer() and 0 < abs(y) <= _LARGEST_MULTIPLIED_POWER:
            product = multiplied_out(graph, x, int(abs(y)))
            return product if y > 0 else 1.0 / product
    return graph.pow(x, y)


def _whole_quotient(graph: PyGraph, x: Any, y: Any, rest: GraphTensor) -> GraphTensor:
    # A kernel's division is not exact, so 6 / 3 may fall just short of 2.
    return graph.floor((x - rest) / y + 0.5)


def _trunc(graph: PyGraph, x: GraphTensor) -> GraphTensor:
    return graph.binary_select(graph.ceil(x), graph.floor(x), x < 0.0)


def _round(graph: PyGraph, x: GraphTensor) -> GraphTensor:
    """A half goes to the even neighbour."""
    below = graph.floor(x)
    is_odd = graph.floor(below * 0.5) < below * 0.5
    goes_up = (x - below > 0.5) | (x - below >= 0.5) & is_odd
    return graph.binary_select(below + 1.0, below, goes_up)


def _log2(graph: PyGraph, x: GraphTensor) -> GraphTensor:
    """Exact at the powers of two, where its floor sorts distances into buckets."""
    nearest = graph.floor(graph.log(x) / math.log(2) + 0.5)
    whole = graph.min(graph.max(nearest, -126.0), 126.0)
    return whole + graph.log(x * graph.pow(2.0, -whole)) / math.log(2)


def _with_series(
    graph: PyGraph, x: GraphTensor, coefficients: Sequence[float], far: GraphTensor
) -> GraphTensor:
    """`far`, but near zero the power series whose coefficients start with that of x."""
    series = x * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        series = x * (series + coefficient)
    return graph.binary_select(series, far, abs(x) < _NEAR_ZERO)


def _log1p(graph: PyGraph, x: GraphTensor) -> GraphTensor:
    return _with_series(graph, x, (1.0, -1 / 2, 1 / 3, -1 / 4, 1 / 5), graph.log(x + 1.0))


def _expm1(graph: PyGraph, x: GraphTensor) -> GraphTensor:
    return _with_series(graph, x, (1.0, 1 / 2, 1 / 6, 1 / 24, 1 / 120), graph.exp(x) - 1.0)


def _logaddexp(graph: PyGraph, x: Any, y: Any) -> GraphTensor:
    larger, gap = graph.max(x, y), abs(graph.sub(x, y))
    # The gap between equal infinities is NaN.
    return graph.binary_select(larger + graph.log(1.0 + graph.exp(-gap)), larger, gap >= 0.0)


_SAME_NAME = (
    "add sub mul div neg abs floor ceil exp log sqrt rsqrt reciprocal sin cos tan tanh erf "
    "sigmoid relu gelu gelu_approx_tanh softplus"
)

FORMULAS: dict[str, Callable[..., GraphTensor]] = {
    **{name: getattr(PyGraph, name) for name in _SAME_NAME.split()},
    "maximum": PyGraph.max,
    "minimum": PyGraph.min,
    "silu": PyGraph.swish,
    # Unlike maximum and minimum, these give x the whole gradient at a tie.
    "clamp_min": lambda graph, x, low: graph.binary_select(low, x, graph.cmp_lt(x, low)),
    "clamp_max": lambda graph, x, high: graph.binary_select(high, x, graph.cmp_gt(x, high)),
    "fmod": PyGraph.mod,
    "remainder": remainder,
    "floor_divide": lambda graph, x, y: _whole_quotient(graph, x, y, remainder(graph, x, y)),
    "trunc_divide": lambda graph, x, y: _whole_quotient(graph, x, y, graph.mod(x, y)),
    "pow": _power,
    "sign": lambda graph, x: graph.sub(x > 0.0, x < 0.0),
    "trunc": _trunc,
    "round": _round,
    "exp2": lambda graph, x: graph.pow(2.0, x),
    "expm1": _expm1,
    "log2": _log2,
    "log10": lambda graph, x: graph.log(x) / math.log(10),
    "log1p": _log1p,
    "logaddexp": _logaddexp,
    "sinh": lambda graph, x: (_expm1(graph, x) - _expm1(graph, -x)) * 0.5,
    "cosh": lambda graph, x: (graph.exp(x) + graph.exp(-x)) * 0.5,
}
