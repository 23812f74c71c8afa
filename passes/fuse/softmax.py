"""The online-softmax rewrite: exp(score - anything) is a running exponential times a row factor."""

from sdpa_graph.nodes.dtypes import FLOAT, SIXTEEN_BIT
from sdpa_graph.nodes.elements import Slot
from sdpa_graph.nodes.op_table import EXPONENTIALS, Op, ReduceKind
from sdpa_graph.nodes.regions import Domain, Softmax
from sdpa_graph.nodes.values import (
    INFINITY,
    ONE,
    Pointwise,
    Value,
    equal,
    exp,
    rewrite,
    walk,
    where,
)
from sdpa_graph.passes.fuse.cluster import UnfusableError
from sdpa_graph.passes.simplify.factors import split_factor
from sdpa_graph.passes.simplify.identities import simplify


def find_softmax(weight: Value, domain: Domain, product: Slot) -> Softmax:
    """The softmax whose exponential is a factor of `weight`."""
    for value in reversed(walk([weight])):
        if isinstance(value, Pointwise) and value.op in EXPONENTIALS:
            score, _ = _score_and_shift(value, domain)
            if {slot for slot in walk([score]) if isinstance(slot, Slot)} == {product}:
                return Softmax(score, domain, value.op is Op.COARSE_EXP)
    raise UnfusableError("its weights hold no exponential of the scores")


def factorise(value: Value, softmax: Softmax) -> tuple[Value, Value]:
    """(core, factor): the loop can compute the core from `e`, and the factor waits for its end."""

    def online(x: Value) -> Value:
        if isinstance(x, Pointwise) and x.op is (Op.COARSE_EXP if softmax.is_coarse else Op.EXP):
            score, shift = _score_and_shift(x, softmax.domain)
            if score is softmax.score:
                return softmax.e * (softmax.unit * _correction(shift, softmax))
        unrounded = _unrounded(x)
        return unrounded if unrounded is not x and softmax.e in walk([x]) else x

    core, factor = split_factor(rewrite(simplify(value), online), softmax.domain.j)
    if not _is_proportional(core, softmax):
        raise UnfusableError("its weights are not proportional to the softmax's exponential")
    return core, factor


def row_reduction(kind: ReduceKind, term: Value, softmax: Softmax) -> Value:
    """A reduction of `term` along j, from what the online softmax leaves."""
    if kind is ReduceKind.MAX and simplify(term) is softmax.score:
        return softmax.row_max
    if kind is ReduceKind.SUM:
        return softmax.total * _factor_of_e(term, softmax)
    raise UnfusableError("it is neither the softmax's maximum nor its sum")


def row_amax(term: Value, weight: Value, softmax: Softmax) -> Value:
    """The largest magnitude of `term` in a row, given the core of the accumulation's weights."""
    if softmax.is_coarse:
        raise UnfusableError("the largest of a row's coarse weights is not kept")
    core, factor = factorise(term, softmax)
    if core is softmax.e:  # the largest is the one at the row max, where `unit * e` is 1
        return where(equal(softmax.row_max, -INFINITY), 0.0, 1.0) * factor / softmax.unit
    if core is not weight:
        raise UnfusableError("it is not proportional to the weights")
    return softmax.weight_max * factor


def _factor_of_e(term: Value, softmax: Softmax) -> Value:
    core, factor = factorise(term, softmax)
    if core is not softmax.e:
        raise UnfusableError("it reduces more than the softmax's exponential")
    return factor


def _correction(shift: Value | None, softmax: Softmax) -> Value:
    """exp(row max - shift). An empty row's sums are zero, so there any finite factor will do."""
    row_max = softmax.row_max
    if shift is where(equal(row_max, -INFINITY), 0.0, row_max):
        return ONE
    return exp(row_max if shift is None else row_max - shift)


def _score_and_shift(exponential: Pointwise, domain: Domain) -> tuple[Value, Value | None]:
    argument = _unrounded(exponential.args[0])
    match argument:
        case Pointwise(op=Op.SUB, args=(score, shift)) if domain.j not in shift.axes:
            return score, shift
    return argument, None


def _unrounded(value: Value) -> Value:
    """Looks through a round trip to 16 bits, which a row factor may move past."""
    match value:
        case Pointwise(op=Op.CAST, args=(Pointwise(op=Op.CAST, args=(exact,)) as narrow,)):
            if narrow.dtype in SIXTEEN_BIT and value.dtype is exact.dtype is FLOAT:
                return exact
    return value


def _is_proportional(value: Value, softmax: Softmax) -> bool:
    """Whether `value` is `e` times factors that owe nothing to the softmax."""
    state = {softmax.e, softmax.row_max, softmax.total, softmax.unit, softmax.weight_max}
    while isinstance(value, Pointwise) and value.op is Op.MUL:
        dependent = [arg for arg in value.args if not state.isdisjoint(walk([arg]))]
        if len(dependent) != 1:
            return False
        (value,) = dependent
    return value is softmax.e
