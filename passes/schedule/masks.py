"""Finds the mask in a tile expression: the conditions without which it is -inf, or zero."""

from collections.abc import Sequence
from functools import cache

from sdpa_graph.nodes.elements import Axis, Slot
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.values import (
    FALSE,
    INFINITY,
    TRUE,
    Constant,
    Pointwise,
    Value,
    all_of,
    is_constant,
    walk,
    where,
)
from sdpa_graph.passes.simplify.identities import conjuncts, simplify

Conditions = tuple[Value, ...]


def visible(score: Value) -> Conditions:
    """Where any of these is false, `score` is -inf."""
    return _conditions(score, -INFINITY)


def support(weights: Sequence[Value]) -> Conditions:
    """Where any of these is false, every weight is zero."""
    first, *others = (_conditions(weight, 0.0) for weight in weights)
    return tuple(condition for condition in first if all(condition in other for other in others))


def assuming(value: Value, conditions: Conditions, i: Axis, j: Axis) -> Value:
    """`value` where the conditions hold. It stays a whole tile, even if only a number is left."""
    facts: dict[Value, Value] = dict.fromkeys(conditions, TRUE)
    for condition in conditions:
        if isinstance(condition, Pointwise) and condition.op is Op.NOT:
            facts[condition.args[0]] = FALSE
    # What is computed once a row is also computed for masked rows, and keeps its own guards.
    facts |= {x: x for x in walk([value]) if x.dtype.is_float and j not in x.axes}
    unmasked = simplify(value, facts)
    lost = [axis for axis in (i, j) if axis not in unmasked.axes]
    return where(all_of(axis >= 0 for axis in lost), unmasked, 0.0) if lost else unmasked


def _conditions(root: Value, root_fill: float) -> Conditions:
    @cache
    def needed(value: Value, fill: float) -> Conditions:
        if not isinstance(value, Pointwise):
            return ()
        passing: list[Value] = []
        own: list[Value] = []
        match value.op, value.args:
            case Op.SELECT, (condition, kept, other) if is_constant(other, fill):
                own, passing = conjuncts(condition), [kept]
            case Op.SELECT, (condition, other, kept) if is_constant(other, fill):
                own, passing = [simplify(~condition)], [kept]
            case Op.CAST, (x,) if x.dtype.is_float and value.dtype.itemsize > 1:
                passing = [x]
            case Op.EXP, (x,) if fill == 0:
                return needed(x, -INFINITY)
            case (Op.MUL | Op.NEG, args) if fill == 0:
                passing = list(args)
            case Op.DIV, (x, _) if fill == 0:
                passing = [x]
            case Op.ADD, args if fill == -INFINITY:
                passing = list(args)
            case Op.ADD | Op.SUB, (x, y) if fill == 0:
                return tuple(each for each in needed(x, fill) if each in needed(y, fill))
            case Op.SUB, (x, _) if fill == -INFINITY:
                passing = [x]
            case Op.MUL, (x, Constant(number=factor)) if factor > 0:
                passing = [x]
        inherited = [condition for x in passing for condition in needed(x, fill)]
        return tuple(dict.fromkeys([*own, *inherited]))

    # A condition on the scores themselves is not known until their tile has been computed.
    return tuple(
        condition
        for condition in needed(root, root_fill)
        if not any(isinstance(value, Slot) for value in walk([condition]))
    )
