"""Local rewrites: constants are folded, and identities and redundant casts dropped."""

import math
from collections.abc import Mapping

from sdpa_graph.nodes.dtypes import BOOLEAN, FLOAT, INT32, INT64, INTEGERS, DataType
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.ops import Op, TypeRule
from sdpa_graph.nodes.values import (
    FALSE,
    ONE,
    TRUE,
    Constant,
    Pointwise,
    Value,
    apply,
    cast,
    constant,
    is_constant,
    rewrite,
    walk,
    where,
)


def simplify(root: Value, replacements: Mapping[Value, Value] | None = None) -> Value:
    return rewrite(root, _simplified, replacements)


def _simplified(value: Value) -> Value:
    if not isinstance(value, Pointwise):
        return value
    numbers = [arg.number for arg in value.args if isinstance(arg, Constant)]
    if value.op.fold and len(numbers) == len(value.args) and not any(map(math.isnan, numbers)):
        try:
            return _wrapped(value.op.fold(*numbers), value.dtype)
        except (ZeroDivisionError, ValueError):  # the second is a negative shift
            return value
    if value.op.rule is TypeRule.COMPARISON:
        return _comparison(value)
    if value.op.rule is TypeRule.CONVERSION:
        return _conversion(value)
    if value.op.rule in (TypeRule.LOGICAL, TypeRule.SELECTION):
        return _logic(value)
    return _arithmetic(value)


def _wrapped(number: float, dtype: DataType) -> Value:
    """Integers overflow as a kernel's do. Python's would grow without bound."""
    if dtype in INTEGERS:
        half = 2 ** (8 * dtype.itemsize - 1)
        number = (number + half) % (2 * half) - half
    return constant(number, dtype)


def _arithmetic(value: Pointwise) -> Value:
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
        case Op.MUL | Op.DIV | Op.FLOORDIV, (x, one) if is_constant(one, 1):
            return x
        case Op.MUL, (one, x) if is_constant(one, 1):
            return x
        case Op.MUL, args if value.dtype in INTEGERS and any(is_constant(a, 0) for a in args):
            return constant(0, value.dtype)
        case Op.FLOORMOD, (_, one) if is_constant(one, 1):
            return constant(0, value.dtype)
        case Op.MAX | Op.MIN, (x, y) if x is y:
            return x
        case Op.NEG, (Pointwise(op=Op.NEG, args=(x,)),):
            return x
        case Op.EXP, (zero,) if is_constant(zero, 0):
            return ONE
    return value


def _logic(value: Pointwise) -> Value:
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
    if isinstance(x, Constant):
        widens = value.dtype is INT64 and math.isfinite(x.number)
        return constant(x.number, INT64) if widens else cast(x, value.dtype)
    match x:
        case Pointwise(op=Op.CAST, args=(narrow,)) if narrow.dtype is value.dtype:
            is_lossless = (narrow.dtype.is_float and x.dtype is FLOAT) or x.dtype is INT64
            if is_lossless and x.dtype.is_float == narrow.dtype.is_float:
                return narrow
        case Pointwise(op=Op.SELECT, args=(condition, kept, zero)) if is_constant(zero, 0):
            narrowed = _simplified(cast(kept, value.dtype))
            if narrowed in kept.operands and value.dtype.is_float:
                return where(condition, narrowed, 0)
    return value


def _comparison(value: Pointwise) -> Value:
    left, right = value.args
    if value.op is Op.NE and is_constant(right, 0):
        inner = left
        while isinstance(inner, Pointwise) and inner.op is Op.CAST:
            inner = inner.args[0]
        if inner.dtype is BOOLEAN:
            return inner
    if left.dtype is FLOAT:
        # Index maths is often declared in floats. As integers, the mask analysis can read it.
        as_integers = _as_integer(left), _as_integer(right)
        if as_integers[0] is not None and as_integers[1] is not None:
            return apply(value.op, as_integers[0], as_integers[1])
    return value


def _as_integer(root: Value) -> Value | None:
    """The integer sum that a float expression spells, if it spells one."""
    integers: dict[Value, Value] = {}
    for value in walk([root], stop=lambda x: not _applies(x, Op.ADD, Op.SUB)):
        match value:
            case Constant(number=number) if abs(number) < 2**24 and number == int(number):
                integers[value] = constant(number, INT32)
            case Pointwise(op=Op.CAST, args=(x,)) if x.dtype in INTEGERS:
                # A sum of floats does not wrap around, and only an index is sure to be small.
                integers[value] = x if value is root or isinstance(x, Axis) else cast(x, INT64)
            case Pointwise(op=Op.ADD | Op.SUB, args=(x, y)):
                integers[value] = apply(value.op, integers[x], integers[y])
            case _:
                return None
    return integers[root]


def _applies(value: Value, *ops: Op) -> bool:
    return isinstance(value, Pointwise) and value.op in ops


def terms(root: Value, op: Op) -> list[Value]:
    """The distinct operands of a nest of `op`, from left to right."""
    return [x for x in walk([root], stop=lambda x: not _applies(x, op)) if not _applies(x, op)]


def conjuncts(condition: Value) -> list[Value]:
    return [part for part in terms(condition, Op.AND) if part is not TRUE]
