"""Keeps the loads and stores of a tile inside their tensors."""

from collections.abc import Iterable, Mapping

from sdpa_graph.nodes.elements import Axis, Fold, Load, Store, Update
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.values import (
    TRUE,
    Parameter,
    Pointwise,
    Value,
    all_of,
    is_constant,
    rewrite,
    walk,
    where,
)
from sdpa_graph.passes.simplify.identities import conjuncts, simplify


class Guards:
    """`blocks` gives the tile size along each tiled axis. A tile may overhang the axis's end."""

    def __init__(self, blocks: Mapping[Axis, int]) -> None:
        self._blocks = blocks

    def _overhangs(self, axis: Axis) -> bool:
        block = self._blocks.get(axis, 1)
        return isinstance(axis.extent, Parameter) or axis.size % block != 0

    def _in_range(self, axes: frozenset[Value]) -> Value:
        return all_of(a.in_range for a in self._blocks if a in axes and self._overhangs(a))

    def within(self, value: Value, axes: Iterable[Axis], fill: float) -> Value:
        """`value` over a whole tile of `axes`, with `fill` past their ends."""
        value = simplify(value)
        tests = [a.in_range for a in axes if a not in value.axes or self._overhangs(a)]
        return where(all_of(tests), value, fill) if tests else value

    def guarded(self, root: Value) -> Value:
        return simplify(rewrite(simplify(root), self._guard))

    def _guard(self, value: Value) -> Value:
        match value:
            case Load():
                return _masked(value, self._in_range(value.axes))
            case Pointwise(op=Op.SELECT, args=(condition, kept, zero)) if is_constant(zero, 0):
                masked = _loaded_if(condition, kept)
                return value if masked is None else masked
            case Fold(kind=kind, term=term, over=over, row=row):
                return Fold(kind, self.within(term, [over], kind.identity), over, row)
            case Store(update=Update.AMAX, value=tile):
                live = where(self._in_range(tile.axes), tile, 0.0)
                return Store(value.buffer, value.indices, live, Update.AMAX, TRUE)
            case Store(indices=(*leading, last), update=update):
                # The address must vary wherever the value does. Such an axis has size 1.
                addressed = frozenset().union(*(index.axes for index in value.indices))
                for axis in self._blocks:
                    if axis in value.value.axes - addressed and update is Update.SET:
                        last = last + axis
                mask = _both(value.mask, self._in_range(value.axes))
                return Store(value.buffer, (*leading, last), value.value, value.update, mask)
        return value


def _loaded_if(condition: Value, value: Value) -> Value | None:
    """`value` or zero, with no selection, if it is a load or a converted one."""
    match value:
        case Load(buffer=buffer) if not buffer.on_host:
            # A condition that reads the element itself would have it loaded twice.
            if condition.axes <= value.axes and value not in walk([condition]):
                return _masked(value, condition)
        case Pointwise(op=Op.CAST, args=(x,)) if x.dtype.is_float:
            masked = _loaded_if(condition, x)
            return None if masked is None else value.with_operands([masked])
    return None


def _masked(load: Load, condition: Value) -> Value:
    return load.with_operands([*load.indices, _both(load.mask, condition)])


def _both(first: Value, second: Value) -> Value:
    return all_of([*conjuncts(first), *conjuncts(second)])
