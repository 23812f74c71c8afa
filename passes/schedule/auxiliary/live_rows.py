"""How far a generic kernel's rows hold anything, so that a short sequence costs only its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Axis, Fold, Load, Store, is_per_head
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.values import (
    FALSE,
    Pointwise,
    Value,
    cast,
    maximum,
    minimum,
    rewrite,
    walk,
)
from sdpa_graph.passes.simplify.identities import simplify, simplify_last


@dataclass(frozen=True)
class LiveRows:
    """From row `end` on, every one of the `tests` is false."""

    end: Value
    tests: Sequence[Value]

    def past_end(self, value: Value) -> Value:
        """What an expression comes to in a tile that lies wholly past the end."""
        return rewrite(simplify(value), _vacated, dict.fromkeys(self.tests, FALSE))

    def stores_past_end(self, stores: Sequence[Store]) -> list[Store]:
        rest = map(self.past_end, stores)
        return [x for x in rest if isinstance(x, Store) and x.mask is not FALSE]


def live_rows(roots: Sequence[Value], row: Axis) -> LiveRows | None:
    """None unless the row is compared with some length that is read from memory."""
    limits = {}
    for value in walk(map(simplify, roots)):
        match value:
            case Pointwise(op=Op.LT, args=(left, limit)) if left is row and is_per_head(limit):
                if limit.dtype is INT32 and any(isinstance(x, Load) for x in walk([limit])):
                    limits[value] = limit
    if not limits:
        return None
    return LiveRows(minimum(reduce(maximum, limits.values()), row.extent), [*limits])


def _vacated(value: Value) -> Value:
    match value:
        case Load(mask=mask) if mask is FALSE:
            return cast(0, value.dtype)
        case Fold(kind=ReduceKind.MAX | ReduceKind.MIN, term=term) if value.over not in term.axes:
            return term
        case Fold(kind=ReduceKind.SUM, term=term) if not term.axes and value.over is not value.row:
            return term * value.over.extent
    return simplify_last(value)
