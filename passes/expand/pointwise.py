"""Every pointwise mode, in terms of the op table."""

import math
from collections.abc import Callable
from functools import partial

from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.operations import PointwiseMode as Mode
from sdpa_graph.nodes.primitives import is_within, unbroadcast
from sdpa_graph.nodes.values import (
    Constant,
    Value,
    apply,
    constant,
    equal,
    exp,
    log,
    maximum,
    minimum,
    where,
)

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _tanh(x: Value) -> Value:
    return apply(Op.TANH, x)


def _sigmoid(x: Value) -> Value:
    return apply(Op.SIGMOID, x)


def _normal_cdf(x: Value) -> Value:
    return 0.5 * (1.0 + apply(Op.ERF, x * math.sqrt(0.5)))


def _gelu_tanh(x: Value) -> Value:
    return _tanh(_GELU_SCALE * (x + _GELU_CUBIC * x * x * x))


def _gelu_tanh_slope(x: Value) -> Value:
    t = _gelu_tanh(x)
    inner_slope = _GELU_SCALE * (1.0 + 3 * _GELU_CUBIC * x * x)
    return 0.5 * (1.0 + t + x * (1.0 - t * t) * inner_slope)


def _number(value: Value) -> float | None:
    scalar = unbroadcast(value)
    return scalar.number if isinstance(scalar, Constant) else None


def _floor_div(a: Value, b: Value) -> Value:
    if a.dtype.is_float or b.dtype.is_float:
        return apply(Op.FLOOR, a / b)
    if is_within(a, 2**31) and (_number(b) or 0) > 0:
        return a // b  # the plain form, which the analysis of masks can read
    # Kernels round a quotient toward zero and torch rounds it down. They agree on an exact one.
    divisor = _defined_divisor(b)
    remainder = apply(Op.MOD, a, divisor)
    was_rounded_up = (remainder < 0) & (divisor > 0) | (remainder > 0) & (divisor < 0)
    quotient = (a - remainder) // divisor - was_rounded_up
    return quotient if divisor is b else where(equal(divisor, b), quotient, a * b)


def _mod(a: Value, b: Value) -> Value:
    return apply(Op.MOD, a, b if a.dtype.is_float or b.dtype.is_float else _defined_divisor(b))


def _defined_divisor(b: Value) -> Value:
    """1 in place of 0 and -1: to LLVM, `x / 0` is undefined, as is the least integer over -1."""
    return b if (_number(b) or 0) > 0 else where(equal(b, 0) | equal(b, -1), 1, b)


def _shift(op: Op, x: Value, count: Value) -> Value:
    """By a known count, an index is multiplied or divided: the analysis of masks reads that."""
    number = _number(count)
    if number is None or not 0 <= number < 31 or not is_within(x, 2**31):
        return apply(op, x, count)
    factor = constant(2 ** int(number), count.dtype)
    return x * factor if op is Op.SHIFT_LEFT else x // factor


def _relu(
    x: Value, negative_slope: float = 0.0, lower_clip: float = 0.0, upper_clip: float = math.inf
) -> Value:
    below = lower_clip + negative_slope * (x - lower_clip) if negative_slope else lower_clip
    return where(x <= lower_clip, below, x if upper_clip == math.inf else minimum(x, upper_clip))


def _relu_backward(
    loss: Value,
    x: Value,
    negative_slope: float = 0.0,
    lower_clip: float = 0.0,
    upper_clip: float = math.inf,
) -> Value:
    below = loss * negative_slope if negative_slope else 0.0
    return where(x <= lower_clip, below, where(x >= upper_clip, 0.0, loss))


def _swish_backward(loss: Value, x: Value, swish_beta: float = 1.0) -> Value:
    gate = _sigmoid(x * swish_beta)
    return loss * gate * (1.0 + swish_beta * x * (1.0 - gate))


_SAME_NAME = (
    "ADD SUB MUL DIV MAX MIN POW ABS CEIL FLOOR POW2_CEIL NEG EXP COARSE_EXP LOG SQRT RSQRT "
    "SIN COS ERF TANH"
)

FORMULAS: dict[Mode, Callable[..., Value]] = {
    **{Mode[name]: partial(apply, Op[name]) for name in _SAME_NAME.split()},
    Mode.ADD_SQUARE: lambda a, b: a + b * b,
    Mode.MOD: _mod,
    Mode.FLOOR_DIV: _floor_div,
    Mode.CMP_EQ: partial(apply, Op.EQ),
    Mode.CMP_NEQ: partial(apply, Op.NE),
    Mode.CMP_GT: lambda a, b: a > b,
    Mode.CMP_GE: lambda a, b: a >= b,
    Mode.CMP_LT: lambda a, b: a < b,
    Mode.CMP_LE: lambda a, b: a <= b,
    Mode.LOGICAL_AND: lambda a, b: a & b,
    Mode.LOGICAL_OR: lambda a, b: a | b,
    Mode.LOGICAL_NOT: lambda x: ~x,
    Mode.BITWISE_AND: partial(apply, Op.BIT_AND),
    Mode.BITWISE_OR: partial(apply, Op.BIT_OR),
    Mode.BITWISE_XOR: partial(apply, Op.BIT_XOR),
    Mode.BITWISE_NOT: partial(apply, Op.BIT_NOT),
    Mode.BITWISE_LEFT_SHIFT: partial(_shift, Op.SHIFT_LEFT),
    Mode.BITWISE_RIGHT_SHIFT: partial(_shift, Op.SHIFT_RIGHT),
    Mode.BINARY_SELECT: lambda a, b, mask: where(mask, a, b),
    Mode.IDENTITY: lambda x: x,
    Mode.RECIPROCAL: lambda x: 1.0 / x,
    Mode.TAN: lambda x: apply(Op.SIN, x) / apply(Op.COS, x),
    Mode.SIGMOID: _sigmoid,
    Mode.ELU: lambda x: where(x > 0.0, x, exp(x) - 1.0),
    Mode.GELU: lambda x: x * _normal_cdf(x),
    Mode.GELU_APPROX_TANH: lambda x: 0.5 * x * (1.0 + _gelu_tanh(x)),
    Mode.SOFTPLUS: lambda x: maximum(x, 0.0) + log(1.0 + exp(-abs(x))),
    Mode.RELU: _relu,
    Mode.SWISH: lambda x, swish_beta=1.0: x * _sigmoid(x * swish_beta),
    Mode.TANH_BACKWARD: lambda loss, x: loss * (1.0 - _tanh(x) * _tanh(x)),
    Mode.SIGMOID_BACKWARD: lambda loss, x: loss * _sigmoid(x) * (1.0 - _sigmoid(x)),
    Mode.ELU_BACKWARD: lambda loss, x: where(x > 0.0, loss, loss * exp(x)),
    Mode.GELU_BACKWARD: lambda loss, x: (
        loss * (_normal_cdf(x) + x * exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
    ),
    Mode.GELU_APPROX_TANH_BACKWARD: lambda loss, x: loss * _gelu_tanh_slope(x),
    Mode.SOFTPLUS_BACKWARD: lambda loss, x: loss * _sigmoid(x),
    Mode.RELU_BACKWARD: _relu_backward,
    Mode.SWISH_BACKWARD: _swish_backward,
}
