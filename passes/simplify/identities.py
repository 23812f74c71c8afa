"""Local rewrites: constants are folded, and identities and redundant casts dropped.

Each gives the very same result for every value of its types.
"""

import math
from collections.abc import Mapping
from functools import cached_property

from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT64, INTEGERS, DataType
from sdpa_graph.nodes.op_table import Op, TypeRule
from sdpa_graph.nodes.values import (
    FALSE,
    ONE,
    TRUE,
    Constant,
    Pointwise,
    Value,
    cast,
    constant,
    is_constant,
    rewrite,
    walk,
    where,
)
from sdpa_graph.passes.simplify.float_sums import FloatSums
from sdpa_graph.passes.simplify.limits import of_type
from sdpa_graph.passes.simplify.steps import Sharpening, is_step

# These ops tell 0.0 from -0.0 in the operand at this position.
_POLES = {Op.DIV: 1, Op.RSQRT: 0, Op.POW: 0}


def simplify(root: Value, replacements: Mapping[Value, Value] | None = None) -> Value:
    return rewrite(root, _Rules(root).simplified, replacements)


def simplify_last(value: Value) -> Value:
    """Only its last step, as if its operands were simple already."""
    return _Rules(value).simplified(value)


class _Rules:
    def __init__(self, root: Value) -> None:
        self._root = root

    @cached_property
    def _float_sums(self) -> FloatSums:
        return FloatSums()

    @cached_property
    def _sharpening(self) -> Sharpening:
        return Sharpening()

    @cached_property
    def _has_pole(self) -> bool:
        poles = (x for x in walk([self._root]) if isinstance(x, Pointwise) and x.op in _POLES)
        return any(x.args[_POLES[x.op]].operands for x in poles)

    def simplified(self, value: Value) -> Value:
        if not isinstance(value, Pointwise):
            return value
        if value.args[0].dtype is FLOAT and is_step(value):
            value = self._sharpening.of(value)
        if value.op.rule is TypeRule.COMPARISON:
            return self._comparison(value)
        if value.op.rule is TypeRule.CONVERSION:
            return _conversion(value)
        if value.op.rule in (TypeRule.LOGICAL, TypeRule.SELECTION):
            return _logic(value)
        simpler = _arithmetic(value)
        # Adding zero turns -0.0 into 0.0, which only a pole can show.
        drops_zero = value.op in (Op.ADD, Op.SUB) and value.dtype is FLOAT and simpler in value.args
        return value if drops_zero and self._has_pole else simpler

    def _comparison(self, value: Pointwise) -> Value:
        left, right = value.args
        if value.op is Op.NE and is_constant(right, 0):
            inner = left
            while isinstance(inner, Pointwise) and inner.op is Op.CAST:
                inner = inner.args[0]
            if inner.dtype is BOOLEAN:
                return inner
        if (folded := _folded(value)) is not None:
            return folded
        match self._float_sums.compared(value) if left.dtype is FLOAT else None:
            case (of_integers, guard) if guard is TRUE:
                return of_integers
        return value


def _folded(value: Pointwise) -> Value | None:
    if value.axes or not value.op.fold:
        return None
    numbers = [arg.number for arg in value.args if isinstance(arg, Constant)]
    if len(numbers) < len(value.args) or any(map(math.isnan, numbers)):
        return None
    try:
        number = value.op.fold(*numbers)
    except ZeroDivisionError:
        return None
    if value.dtype in INTEGERS:  # they overflow as a kernel's do, where Python's would grow
        low, high = of_type(value.dtype)
        number = (number - low) % (high - low + 1) + low
    return constant(number, value.dtype)


def _arithmetic(value: Pointwise) -> Value:
    if (folded := _folded(value)) is not None:
        return folded
    is_integer = value.dtype in INTEGERS
    match value.op, value.args:
        case Op.ADD | Op.SUB, (x, zero) if is_constant(zero, 0):
            return x
        case Op.ADD, (zero, x) if is_constant(zero, 0):
            return x
        case (Op.ADD, (x, Pointwise(op=Op.NEG, args=(y,)))) | (
            Op.ADD,
            (Pointwise(op=Op.NEG, args=(y,)), x),
        ):
            return x - y
        case Op.MUL | Op.DIV, (x, one) if is_constant(one, 1):
            return x
        case Op.MUL, (one, x) if is_constant(one, 1):
            return x
        case Op.MUL, args if is_integer and any(is_constant(a, 0) for a in args):
            return constant(0, value.dtype)
        case Op.FLOORDIV, (x, one) if is_integer and is_constant(one, 1):
            return x
        case Op.FLOORMOD, (_, one) if is_integer and is_constant(one, 1):
            return constant(0, value.dtype)
        case Op.MAX | Op.MIN, (x, y) if x is y:
            return x
        case Op.NEG, (Pointwise(op=Op.NEG, args=(x,)),):
            return x
        case Op.EXP, (zero,) if is_constant(zero, 0):
            return ONE
    return value


def _logic(value: Pointwise) -> Value:
    if (folded := _folded(value)) is not None:
        return folded
    match value.op, value.args:
        case Op.AND | Op.OR, (left, right):
            neutral, absorbing = (TRUE, FALSE) if value.op is Op.AND else (FALSE, TRUE)
            if absorbing in (left, right):
                return absorbing
            if left is neutral or left is right:
                return right
            if right is neutral:
                return left
        case Op.NOT, (Pointwise(op=Op.NOT, args=(x,)),):
            return x
        case Op.SELECT, (condition, if_true, if_false):
            if condition is TRUE:
                return if_true
            if condition is FALSE:
                return if_false
    return value


def _conversion(value: Pointwise) -> Value:
    (x,) = value.args
    match x:
        case Constant(number=number):
            low, high = of_type(INT64)
            fits = value.dtype is INT64 and low <= number <= high
            return constant(number, INT64) if fits else cast(x, value.dtype)
        case Pointwise(op=Op.SELECT, args=(condition, kept, zero)) if zero is constant(0.0):
            if (narrow := _before_widening(kept, value.dtype)) is not None:
                return where(condition, narrow, 0)
    # A cast to FP8 saturates an infinity, which a selection only passes on.
    narrow = None if value.dtype is DataType.FP8_E5M2 else _before_widening(x, value.dtype)
    return value if narrow is None else narrow


def _before_widening(x: Value, dtype: DataType) -> Value | None:
    """What a cast of `x` to `dtype` gives back whole."""
    match x:
        case Pointwise(op=Op.CAST, args=(narrow,)) if narrow.dtype is dtype:
            return narrow if x.dtype is (FLOAT if dtype.is_float else INT64) else None
    return None


def _is_conjunction(value: Value) -> bool:
    return isinstance(value, Pointwise) and value.op is Op.AND


def conjuncts(condition: Value) -> list[Value]:
    """The distinct operands of a nest of ANDs, from left to right."""
    parts = walk([condition], stop=lambda x: not _is_conjunction(x))
    return [part for part in parts if not _is_conjunction(part) and part is not TRUE]
