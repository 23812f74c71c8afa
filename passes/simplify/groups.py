"""Expressions that see an axis only in groups of neighbours, as keys see the query heads."""

import math

from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import ZERO, Constant, Pointwise, Value, substitute, walk


def _quotients(value: Value, axis: Axis) -> dict[Value, int]:
    quotients: dict[Value, int] = {}
    for part in walk([value]):
        match part:
            case Pointwise(op=Op.FLOORDIV, args=(x, Constant(number=n))) if x is axis and n > 0:
                quotients[part] = int(n)
    return quotients


def group_size(value: Value, axis: Axis) -> int:
    """How many neighbours along `axis` share each element of `value`, or 0 if all do."""
    quotients = _quotients(value, axis)
    if axis in substitute(value, dict.fromkeys(quotients, ZERO)).axes:
        return 1
    return math.gcd(*quotients.values())


def in_groups(value: Value, axis: Axis, size: int, groups: Value) -> dict[Value, Value]:
    """Replacements that rewrite the quotients of `axis` in `value`, given `axis // size`."""
    return {
        quotient: groups if divisor == size else groups // (divisor // size)
        for quotient, divisor in _quotients(value, axis).items()
        if divisor % size == 0
    }


def heads_sharing(operand: Value, h: Axis) -> int:
    """How many neighbouring heads read the same operand."""
    return math.gcd(group_size(operand, h), h.size)
