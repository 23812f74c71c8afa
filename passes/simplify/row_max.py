"""Finds whether an epilogue needs each row's true maximum, or only some number near it.

Had the softmax subtracted `row_max + x`, then `unit` would be `exp(-x)` times as large. Each value
of the epilogue is followed under that change: it gains a sum of unknowns, or a factor of their
exponential. An operation that is not understood makes an unknown of its own, which never cancels by
mistake.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from sdpa_graph.nodes.elements import Store
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.regions import Softmax
from sdpa_graph.nodes.values import INFINITY, Pointwise, Value, is_constant, walk
from sdpa_graph.passes.simplify.identities import simplify


@dataclass(frozen=True)
class _Change:
    """How many times each unknown is added to a value, or if `is_factor` to its logarithm."""

    counts: Mapping[Value, int] = field(default_factory=dict)
    is_factor: bool = False

    def plus(self, other: "_Change", sign: int) -> "_Change":
        unknowns = {**self.counts, **other.counts}
        counts = {x: self.counts.get(x, 0) + sign * other.counts.get(x, 0) for x in unknowns}
        counts = {x: count for x, count in counts.items() if count}
        return _Change(counts, bool(counts) and (self.is_factor or other.is_factor))

    @property
    def fixed_point(self) -> float:
        """The number that it leaves alone, which an empty row has."""
        return 0.0 if self.is_factor else -INFINITY


_NONE = _Change()


def needs_true_max(softmax: Softmax, stores: Iterable[Store]) -> bool:
    row_max, writes = softmax.row_max, [simplify(write) for write in stores]
    changes: dict[Value, _Change] = {row_max: _Change({row_max: 1})}
    changes[softmax.unit] = _Change({row_max: -1}, is_factor=True)
    for value in walk(writes):
        if value not in changes:
            is_fixed = all(changes[operand] == _NONE for operand in value.operands)
            change = _NONE if is_fixed else _followed(value, changes, softmax)
            changes[value] = change or _Change({value: 1})
    return any(changes[write] != _NONE for write in writes)


def _followed(value: Value, changes: Mapping[Value, _Change], softmax: Softmax) -> _Change | None:
    if not isinstance(value, Pointwise):
        return None
    own = [changes[arg] for arg in value.args]
    kinds = {change.is_factor for change in own if change != _NONE}
    match value.op, value.args:
        case Op.ADD | Op.SUB, _ if kinds == {False}:
            return own[0].plus(own[1], 1 if value.op is Op.ADD else -1)
        case Op.ADD | Op.SUB, _ if own[0] == own[1]:
            return own[0]
        case Op.MUL | Op.DIV, _ if kinds == {True}:
            return own[0].plus(own[1], 1 if value.op is Op.MUL else -1)
        case Op.NEG | Op.ABS, _ if kinds == {True}:
            return own[0]
        case Op.EXP | Op.LOG, _ if kinds == {value.op is Op.LOG}:
            return _Change(own[0].counts, is_factor=value.op is Op.EXP)
        case Op.SELECT, (Pointwise(op=Op.EQ, args=(x, empty)), _, other) if other is x:
            # The guard of an empty row, which has no row max to move.
            domain = softmax.domain
            is_of_row = x.axes <= {domain.b, domain.h, domain.i}
            return own[2] if is_of_row and is_constant(empty, own[2].fixed_point) else None
        case Op.SELECT, (_, kept, other) if own[0] == _NONE:
            if own[1] == own[2] or is_constant(other, own[1].fixed_point):
                return own[1]
            return own[2] if is_constant(kept, own[2].fixed_point) else None
    return None
