"""Torch's functions of one value: roundings, elementary functions and activations."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from sdpa_graph.pytorch.tracing.arithmetic import div, mul, power, sub, where
from sdpa_graph.pytorch.tracing.dtypes import FLOATS, PROMOTED
from sdpa_graph.pytorch.tracing.errors import UntraceableError
from sdpa_graph.pytorch.tracing.tape import Tape, Value

Unary: TypeAlias = Callable[[Tape, Any], Value]


def floating(op: str) -> Unary:
    """A function that gives a float, whatever it is given."""

    def record(tape: Tape, input: Any) -> Value:
        return _floating(tape, op, input)

    return record


def _floating(tape: Tape, op: str, input: Any) -> Value:
    x = tape.value(input)
    return tape.unary(op, x, PROMOTED[x.dtype]["float"])


def keeping_type(op: str) -> Unary:
    def record(tape: Tape, input: Any) -> Value:
        x = tape.value(input)
        if x.dtype == "bool":
            raise UntraceableError(f"{op} takes a number, not a bool; use ~, or convert it")
        return tape.unary(op, x, x.dtype)

    return record


def rounding(op: str) -> Unary:
    def record(tape: Tape, input: Any) -> Value:
        x = tape.value(input)
        return tape.unary(op if x.dtype in FLOATS else "cast", x, x.dtype)

    return record


def rounded(tape: Tape, input: Any, *, decimals: int = 0) -> Value:
    if decimals == 0:
        return rounding("round")(tape, input)
    unit = 10.0 ** abs(decimals)  # a negative power of ten would not be exact
    if decimals < 0:
        return mul(tape, _floating(tape, "round", div(tape, input, unit)), unit)
    return div(tape, _floating(tape, "round", mul(tape, input, unit)), unit)


def frac(tape: Tape, input: Any) -> Value:
    return sub(tape, input, rounding("trunc")(tape, input))


def square(tape: Tape, input: Any) -> Value:
    return power(tape, input, 2)


def isnan(tape: Tape, input: Any) -> Value:
    return tape.compare("ne", input, input)


def isinf(tape: Tape, input: Any) -> Value:
    return tape.compare("eq", _floating(tape, "abs", input), math.inf)


def isfinite(tape: Tape, input: Any) -> Value:
    return tape.compare("lt", _floating(tape, "abs", input), math.inf)


def logaddexp(tape: Tape, input: Any, other: Any) -> Value:
    x, y = tape.value(input), tape.value(other)
    return tape.binary("logaddexp", x, y, PROMOTED[PROMOTED[x.dtype][y.dtype]]["float"])


def leaky_relu(tape: Tape, input: Any, negative_slope: float = 0.01) -> Value:
    return where(tape, tape.compare("gt", input, 0), input, mul(tape, input, negative_slope))


def elu(tape: Tape, input: Any, alpha: float = 1.0) -> Value:
    below = mul(tape, _floating(tape, "expm1", input), alpha)
    return where(tape, tape.compare("gt", input, 0), input, below)


def hardtanh(tape: Tape, input: Any, min_val: float = -1.0, max_val: float = 1.0) -> Value:
    """As `clamp`, but with no gradient at the bounds."""
    capped = where(tape, tape.compare("ge", input, max_val), max_val, input)
    return where(tape, tape.compare("le", input, min_val), min_val, capped)


def gelu(tape: Tape, input: Any, *, approximate: str = "none") -> Value:
    if approximate not in ("none", "tanh"):
        raise UntraceableError(f"gelu's approximate is {approximate!r}, not 'none' or 'tanh'")
    return _floating(tape, "gelu" if approximate == "none" else "gelu_approx_tanh", input)


def softplus(tape: Tape, input: Any, beta: float = 1.0, threshold: float = 20.0) -> Value:
    scaled = mul(tape, input, beta)
    smooth = div(tape, _floating(tape, "softplus", scaled), beta)
    return where(tape, tape.compare("gt", scaled, threshold), input, smooth)


def logsigmoid(tape: Tape, input: Any) -> Value:
    return _floating(tape, "neg", _floating(tape, "softplus", _floating(tape, "neg", input)))
