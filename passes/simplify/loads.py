"""Trims what a masked load computes, which a thread pays for at each row that it copies."""

from sdpa_graph.nodes.elements import Axis, Load, is_per_head
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import Pointwise, Value, all_of, minimum, rewrite
from sdpa_graph.passes.simplify.identities import conjuncts


def trim_loads(root: Value) -> Value:
    """Comes last: an address may now be out of range wherever its load's mask is false."""
    return rewrite(root, _trimmed)


def _trimmed(value: Value) -> Value:
    if not isinstance(value, Load):
        return value
    tests = conjuncts(value.mask)
    indices = (_given(tests, index) for index in value.indices)
    return value.with_operands([*indices, _with_one_limit_an_axis(tests)])


def _given(tests: list[Value], index: Value) -> Value:
    match index:
        case Pointwise(op=Op.SELECT, args=(condition, chosen, _)) if chosen.axes == index.axes:
            return chosen if {*conjuncts(condition)} <= {*tests} else index
    return index


def _with_one_limit_an_axis(tests: list[Value]) -> Value:
    limits: dict[Value, Value] = {}
    others = []
    for test in tests:
        match test:
            case Pointwise(op=Op.LT, args=(Axis() as axis, limit)) if is_per_head(limit):
                limits[axis] = minimum(limits[axis], limit) if axis in limits else limit
            case _:
                others.append(test)
    return all_of([*(axis < limit for axis, limit in limits.items()), *others])
