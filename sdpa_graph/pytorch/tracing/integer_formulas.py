"""The nodes for each step on integers or bools. A result may need wrapping to a narrow dtype."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.pytorch.tracing.float_formulas import multiplied_out, remainder

Formula = Callable[..., GraphTensor]

_BITWISE = "and", "or", "xor", "not", "left_shift", "right_shift"


def _power(graph: PyGraph, x: Any, exponent: Any, bits: int) -> GraphTensor:
    """By squaring. Powers wrap, so every bit of the exponent counts."""
    if isinstance(exponent, int):
        return multiplied_out(graph, x, exponent) if exponent else graph.mul(x, 0) + 1
    if isinstance(x, int) and x == 2:
        return graph.bitwise_left_shift(exponent * 0 + 1, exponent)
    result = exponent * 0 + 1
    square = base = result * x
    for bit in range(bits - 1):
        is_set = graph.bitwise_and(exponent, 1 << bit)
        result, square = graph.binary_select(result * square, result, is_set), square * square
    is_unit = graph.cmp_eq(abs(base), 1)
    return graph.binary_select(result, 0, (exponent >= 0) | is_unit)


LOGIC: dict[str, Formula] = {
    **dict.fromkeys(("and", "mul", "minimum", "clamp_max"), PyGraph.logical_and),
    **dict.fromkeys(("or", "add", "maximum", "clamp_min"), PyGraph.logical_or),
    "xor": PyGraph.cmp_neq,
    "not": PyGraph.logical_not,
}

FORMULAS: dict[str, Formula] = {
    **{name: getattr(PyGraph, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(PyGraph, f"bitwise_{name}") for name in _BITWISE},
    **dict.fromkeys(("maximum", "clamp_min"), PyGraph.max),
    **dict.fromkeys(("minimum", "clamp_max"), PyGraph.min),
    "floor_divide": PyGraph.floor_div,
    "trunc_divide": lambda graph, x, y: (x - graph.mod(x, y)) // y,
    "fmod": PyGraph.mod,
    "remainder": remainder,
    "relu": lambda graph, x: graph.max(x, 0),
    "sign": lambda graph, x: graph.min(graph.max(x, -1), 1),
}


def apply(graph: PyGraph, op: str, bits: int, operands: Sequence[Any]) -> GraphTensor:
    """`bits` is the width of the registers."""
    formula = partial(_power, bits=bits) if op == "pow" else FORMULAS[op]
    return formula(graph, *operands)
