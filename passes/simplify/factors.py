"""Moves factors that do not vary inside a loop to where they cost nothing."""

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.values import ONE, Pointwise, Value, rewrite
from sdpa_graph.passes.simplify.identities import simplify, terms


def split_factor(value: Value, *inner: Axis) -> tuple[Value, Value]:
    """(core, factor), whose product is `value`, and where the factor varies along no inner axis."""
    splits: dict[Value, tuple[Value, Value]] = {}

    def split(x: Value) -> tuple[Value, Value]:
        if x not in splits:
            splits[x] = split_once(x)
        return splits[x]

    def split_once(x: Value) -> tuple[Value, Value]:
        if x.dtype is not FLOAT:
            return x, ONE
        if x.axes.isdisjoint(inner):
            return ONE, x
        match x:
            case Pointwise(op=Op.MUL, args=(left, right)):
                (left_core, left_factor), (right_core, right_factor) = split(left), split(right)
                if not is_power(left_core, right_core):
                    return left_core * right_core, left_factor * right_factor
            case Pointwise(op=Op.DIV, args=(top, bottom)) if bottom.axes.isdisjoint(inner):
                core, factor = split(top)
                return core, factor / bottom
            case Pointwise(op=Op.NEG, args=(negated,)):
                core, factor = split(negated)
                return core, -factor
        return x, ONE

    core, factor = split(value)
    return simplify(core), simplify(factor)


def is_power(left: Value, right: Value) -> bool:
    """A power keeps its factor: apart, one of the two could overflow as the other underflows."""
    shared = set(terms(left, Op.MUL)).intersection(terms(right, Op.MUL))
    return any(term.axes for term in shared)


def fold_factors(root: Value, *inner: Axis) -> Value:
    """Turns each chain of multiplications by outer factors into one multiplication."""

    def folded(value: Value) -> Value:
        if isinstance(value, Pointwise) and value.op in (Op.MUL, Op.DIV, Op.NEG):
            core, factor = split_factor(value, *inner)
            if core is not ONE and factor is not ONE:
                return core * factor
        return value

    return simplify(rewrite(root, folded))
