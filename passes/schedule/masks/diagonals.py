"""Expressions that see a query and a key only through the distance between them."""

from sdpa_graph.nodes.dtypes import INT64, INTEGERS
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.op_table import Op, TypeRule
from sdpa_graph.nodes.values import Constant, Pointwise, Value, walk
from sdpa_graph.passes.simplify.limits import Limits, limits_finder


def constant_on_diagonals(root: Value, i: Axis, j: Axis) -> set[Value]:
    """The parts of `root` that stay the same when i and j both grow by one."""
    slopes: dict[Value, int | None] = {}
    limits = limits_finder()

    def may_wrap(value: Value) -> bool:
        """A diagonal is also followed back from its first element to row 0, past the first key."""
        slope = slopes[value]
        if not slope:
            return False
        margin = abs(slope) * (limits(i).high + 1)
        return not limits(value).plus(Limits(-margin, margin)).fits(value.dtype)

    for value in walk([root]):
        if value is i or value is j:
            slopes[value] = 1
        elif value.axes.isdisjoint((i, j)):
            slopes[value] = 0
        else:
            known = [slope for x in value.operands if (slope := slopes[x]) is not None]
            is_known = 0 < len(known) == len(value.operands)
            if is_known and _shows_wrapping(value):
                is_known = not any(map(may_wrap, value.operands))
            slopes[value] = _slope(value, known) if is_known else None
    return {value for value, slope in slopes.items() if slope == 0}


def _shows_wrapping(value: Value) -> bool:
    """Sums and products wrap back again. An order does not, nor does a wider type."""
    if not isinstance(value, Pointwise):
        return False
    widens = value.op is Op.CAST and value.dtype is INT64
    return widens or value.op in (Op.LT, Op.LE, Op.MAX, Op.MIN)


def _slope(value: Value, slopes: list[int]) -> int | None:
    """How much `value` grows at each step along a diagonal, given that of its operands."""
    if not any(slopes):
        return 0
    if not isinstance(value, Pointwise):
        return None
    if value.op.rule is TypeRule.COMPARISON:
        return 0 if slopes[0] == slopes[1] else None
    if value.dtype not in INTEGERS:
        return None
    match value.op, value.args:
        case Op.CAST, _:
            return slopes[0]
        case Op.NEG | Op.BIT_NOT, _:
            return -slopes[0]
        case Op.ADD, _:
            return slopes[0] + slopes[1]
        case Op.SUB, _:
            return slopes[0] - slopes[1]
        case (Op.MUL, (_, Constant(number=n))) | (Op.MUL, (Constant(number=n), _)):
            return sum(slopes) * int(n)
        case Op.MAX | Op.MIN, _ if slopes[0] == slopes[1]:
            return slopes[0]
        case Op.SELECT, _ if slopes[0] == 0 and slopes[1] == slopes[2]:
            return slopes[1]
    return None
