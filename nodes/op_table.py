"""The op table: one row gives a pointwise primitive's type rule, evaluation and Triton text."""

import math
import operator
from collections.abc import Callable
from enum import Enum, auto
from typing import Any


class TypeRule(Enum):
    """How operands are converted. Floats are always computed in fp32."""

    NUMERIC = auto()  # integers stay integers
    FLOATING = auto()
    COMPARISON = auto()  # as NUMERIC, with a boolean result
    LOGICAL = auto()
    SELECTION = auto()  # a condition, then two values of one type
    CONVERSION = auto()
    FIXED = auto()  # the function that makes the value gives every type


_NUMERIC, _FLOATING = TypeRule.NUMERIC, TypeRule.FLOATING
_COMPARISON, _LOGICAL = TypeRule.COMPARISON, TypeRule.LOGICAL


# A coarse exponential has round(x * EIGHTHS + COARSE_BIAS) eighths of a binade. Between two powers
# of two a straight line is 4% too high on average, which the bias makes up for.
EIGHTHS, COARSE_BIAS = 8 * math.log2(math.e), -7 / 16
# Below this, a softmax's shift can be a whole number of binades to within 0.3% of an eighth.
MAX_WHOLE_SHIFT = 2.0**12


def _left(x: int, count: int) -> int:
    return x << (count if 0 <= count < 64 else 64)


def _right(x: int, count: int) -> int:
    return x >> (count if count >= 0 else 64)


class Op(Enum):
    """(type rule, torch function, Triton text, Python function for folding constants).

    Operands are variable names or bracketed literals, so precedence never matters.
    """

    ADD = _NUMERIC, "add", "{0} + {1}", operator.add
    SUB = _NUMERIC, "sub", "{0} - {1}", operator.sub
    MUL = _NUMERIC, "mul", "{0} * {1}", operator.mul
    # Triton's minus subtracts from zero, which loses the sign of a zero.
    NEG = _NUMERIC, "neg", "{0} * -1", operator.neg
    ABS = _NUMERIC, "abs", "tl.abs({0})", abs
    MAX = _NUMERIC, "maximum", "tl.maximum({0}, {1}, tl.PropagateNan.ALL)", max
    MIN = _NUMERIC, "minimum", "tl.minimum({0}, {1}, tl.PropagateNan.ALL)", min
    # The remainder has the dividend's sign, as in C.
    MOD = _NUMERIC, "fmod", "{0} % {1}"
    # For indices only: Triton truncates, which floors when nothing is negative.
    FLOORDIV = _NUMERIC, "floor_divide", "{0} // {1}", operator.floordiv
    FLOORMOD = _NUMERIC, "remainder", "{0} % {1}", operator.mod
    BIT_AND = _NUMERIC, "bitwise_and", "{0} & {1}", operator.and_
    BIT_OR = _NUMERIC, "bitwise_or", "{0} | {1}", operator.or_
    BIT_XOR = _NUMERIC, "bitwise_xor", "{0} ^ {1}", operator.xor
    BIT_NOT = _NUMERIC, "bitwise_not", "~{0}", operator.invert
    # As in torch, a count that is negative or reaches the width shifts every bit out.
    SHIFT_LEFT = _NUMERIC, "bitwise_left_shift", "lib.shift_left({0}, {1}, {dtype})", _left
    SHIFT_RIGHT = _NUMERIC, "bitwise_right_shift", "lib.shift_right({0}, {1}, {dtype})", _right
    # One of a batch's lengths, which add up to no more than the second operand.
    SHARE = _NUMERIC, "minimum", "tl.minimum({0}, {1})"
    DIV = _FLOATING, "div", "{0} / {1}", operator.truediv
    FMA = _FLOATING, "addcmul", "tl.fma({1}, {2}, {0})"
    POW = _FLOATING, "pow", "lib.power({0}, {1})"
    EXP = _FLOATING, "exp", "tl.exp2({0} * 1.4426950408889634)"
    EXP2 = _FLOATING, "exp2", "tl.exp2({0})"
    # A float's bits are nearly linear in its logarithm. These write the exponent straight into
    # them, in eighths of a binade, which leaves the three bits of mantissa that e4m3 has.
    COARSE_EXP = _FLOATING, "", "lib.coarse_exp({0})"
    # Of 0 to 1, for 0 to 256 binades. It keeps no NaN, and is only for what cannot overflow.
    FROM_BINADES = _FLOATING, "", "lib.from_binades({0})"
    LOG = _FLOATING, "log", "tl.log({0})"
    LOG2 = _FLOATING, "log2", "tl.log2({0})"
    SQRT = _FLOATING, "sqrt", "tl.sqrt({0})"
    RSQRT = _FLOATING, "rsqrt", "tl.rsqrt({0})"
    CEIL = _FLOATING, "ceil", "tl.ceil({0})"
    # The least power of two that is no smaller than the magnitude, or 0 for 0.
    POW2_CEIL = _FLOATING, "", "lib.pow2_ceil({0})"
    FLOOR = _FLOATING, "floor", "tl.floor({0})"
    SIN = _FLOATING, "sin", "tl.sin({0})"
    COS = _FLOATING, "cos", "tl.cos({0})"
    ERF = _FLOATING, "erf", "tl.erf({0})"
    TANH = _FLOATING, "tanh", "lib.tanh({0})"
    SIGMOID = _FLOATING, "sigmoid", "1.0 / (1.0 + tl.exp2({0} * -1.4426950408889634))"
    # Its operand, rounded to fp32: no factor moves through it and into an FMA.
    ROUNDED = _FLOATING, "positive", "{0}"
    EQ = _COMPARISON, "eq", "{0} == {1}", operator.eq
    NE = _COMPARISON, "ne", "{0} != {1}", operator.ne
    LT = _COMPARISON, "lt", "{0} < {1}", operator.lt
    LE = _COMPARISON, "le", "{0} <= {1}", operator.le
    AND = _LOGICAL, "logical_and", "{0} & {1}", operator.and_
    OR = _LOGICAL, "logical_or", "{0} | {1}", operator.or_
    NOT = _LOGICAL, "logical_not", "{0} == 0", operator.not_
    SELECT = TypeRule.SELECTION, "where", "tl.where({0}, {1}, {2})"
    CAST = TypeRule.CONVERSION, "", "tl.cast({0}, {dtype})"
    RANDOM_KEY = TypeRule.FIXED, "", "philox.head_key({0}, {1}, {2}, {3})"
    RANDOM_BITS = TypeRule.FIXED, "", "philox.bits({0}, {1}, {2})"

    def __init__(
        self, rule: TypeRule, torch_name: str, source: str, fold: Callable[..., Any] | None = None
    ) -> None:
        self.rule = rule
        self.torch_name = torch_name
        self.source = source
        self.fold = fold


EXPONENTIALS = Op.EXP, Op.COARSE_EXP


class ReduceKind(Enum):
    """(combining op, its identity, torch function, Triton text that reduces an axis of a tile)."""

    SUM = Op.ADD, 0.0, "sum", "tl.sum({0}, {axis})"
    PRODUCT = Op.MUL, 1.0, "prod", "lib.row_product({0}, {axis})"
    MAX = Op.MAX, float("-inf"), "amax", "lib.row_max({0}, {axis})"
    MIN = Op.MIN, float("inf"), "amin", "-lib.row_max(-{0}, {axis})"

    def __init__(self, op: Op, identity: float, torch_name: str, source: str) -> None:
        self.op = op
        self.identity = identity
        self.torch_name = torch_name
        self.source = source
