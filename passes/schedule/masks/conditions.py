"""Finds the mask in a tile expression: the conditions without which it is -inf, or zero.

What a mask hides stays hidden, even beside an infinity or NaN: padding may hold either.
"""

import operator
from collections.abc import Iterable, Sequence
from functools import reduce

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.elements import Axis, Load
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.recursion import Recursion, unrolled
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
from sdpa_graph.passes.simplify.identities import conjuncts, simplify, simplify_last
from sdpa_graph.passes.simplify.steps import has_slot

Conditions = tuple[Value, ...]


def visible(score: Value) -> Conditions:
    """Where any of these is false, `score` is -inf."""
    return _conditions([score], -INFINITY)


def support(weights: Sequence[Value]) -> Conditions:
    """Where any of these is false, every weight is zero."""
    return _conditions(weights, 0.0)


def assuming(value: Value, conditions: Conditions, i: Axis, j: Axis) -> Value:
    """`value` where the conditions hold. It stays a whole tile, even if only a number is left."""
    facts: dict[Value, Value] = dict.fromkeys(conditions, TRUE)
    for condition in conditions:
        if isinstance(condition, Pointwise) and condition.op is Op.NOT:
            facts[condition.args[0]] = FALSE
    # What is computed once a row is also computed for masked rows, and keeps its own guards.
    # So does a load, which an edge makes for hidden scores too.
    parts = walk([value])
    facts |= {x: x for x in parts if x.dtype.is_float and j not in x.axes}
    facts = {x: x for x in parts if isinstance(x, Load)} | facts
    unmasked = simplify(value, facts)
    lost = [axis for axis in (i, j) if axis not in unmasked.axes]
    return where(all_of(axis >= 0 for axis in lost), unmasked, 0.0) if lost else unmasked


def _conditions(roots: Sequence[Value], root_fill: float) -> Conditions:
    # A set of conditions is an integer with a bit for each, so that joining two copies neither.
    bits: dict[Value, int] = {}

    def with_bits(conditions: Iterable[Value]) -> int:
        return sum(1 << bits.setdefault(condition, len(bits)) for condition in conditions)

    @unrolled
    def needed(value: Value, fill: float) -> Recursion[int]:
        if not isinstance(value, Pointwise):
            return 0
        match value.op, value.args:
            case Op.SELECT, (condition, kept, other) if is_constant(other, fill):
                provenance.folded([value], *(parts := conjuncts(condition)))
                return with_bits(parts) | (yield kept, fill)
            case Op.SELECT, (condition, other, kept) if is_constant(other, fill):
                provenance.folded([value, condition], shows := simplify_last(~condition))
                return with_bits([shows]) | (yield kept, fill)
            case Op.CAST, (x,) if x.dtype.is_float and value.dtype.itemsize > 1:
                return (yield x, fill)
            case Op.EXP | Op.COARSE_EXP, (x,) if fill == 0:
                return (yield x, -INFINITY)
            case Op.NEG | Op.DIV, (x, *_) if fill == 0:
                return (yield x, fill)
            case Op.ADD | Op.SUB, (x, y) if fill == 0:
                return (yield x, fill) & (yield y, fill)
            case Op.MUL | Op.ADD as op, (x, y) if (op is Op.MUL) == (fill == 0):
                return (yield x, fill) | (yield y, fill)
            case Op.SUB, (x, _):
                return (yield x, fill)
            case Op.MUL, (x, Constant(number=factor)) if factor > 0:
                return (yield x, fill)
        return 0

    shared = reduce(operator.and_, (needed(root, root_fill) for root in roots))
    # A condition on the scores themselves is not known until their tile has been computed.
    reads_scores = unrolled(has_slot)
    return tuple(x for x, bit in bits.items() if shared >> bit & 1 and not reads_scores(x))
