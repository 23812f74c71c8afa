"""What can be said of a `score_mod`'s derivative without meeting a score."""

from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.primitives import Broadcast
from sdpa_graph.nodes.values import ONE, Pointwise, Value, maximum, walk

_WITHIN_ONE = Op.TANH, Op.SIGMOID, Op.SIN, Op.COS, Op.ERF


def is_one(slope: Value) -> bool:
    while isinstance(slope, Broadcast):
        slope = slope.x
    return slope is ONE


def largest_magnitude(slope: Value) -> Value | None:
    """A bound for each head, if one follows from the form of `slope`."""
    bounds: dict[Value, Value] = {}
    for value in walk([slope]):
        if (bound := _bound(value, bounds)) is not None:
            bounds[value] = bound
    return bounds.get(slope)


def _bound(value: Value, bounds: dict[Value, Value]) -> Value | None:
    if all(size == 1 for size in value.shape[-2:]):
        return abs(value)
    match value:
        case Pointwise(op=op) if op in _WITHIN_ONE:
            return ONE
        case Pointwise(op=Op.SUB, args=(one, x)) if one is ONE and _is_fraction(x):
            return ONE
        case Broadcast(x=x) | Pointwise(op=Op.NEG | Op.ABS | Op.CAST, args=(x,)):
            return bounds.get(x)
        case Pointwise(op=Op.MUL, args=(x, y)) if x in bounds and y in bounds:
            return bounds[x] * bounds[y]
        case Pointwise(op=Op.DIV, args=(x, y)) if x in bounds and max(y.shape[-2:], default=1) == 1:
            return bounds[x] / abs(y)
        case Pointwise(op=Op.ADD | Op.SUB, args=(x, y)) if x in bounds and y in bounds:
            return bounds[x] + bounds[y]
        case Pointwise(op=Op.SELECT, args=(_, x, y)) if x in bounds and y in bounds:
            return maximum(bounds[x], bounds[y])
    return None


def _is_fraction(value: Value) -> bool:
    """Whether it lies between 0 and 1."""
    match value:
        case Pointwise(op=Op.MUL, args=(Pointwise(op=op) as x, y)) if x is y:
            return op in _WITHIN_ONE
    return isinstance(value, Pointwise) and value.op is Op.SIGMOID
