"""Collects a stage's hooks, and keeps their loads and stores inside the tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from sdpa_graph.nodes.elements import Axis, Fold, Load, Slot, Store, Update, is_per_head
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.plan import Hook, Results, map_results
from sdpa_graph.nodes.regions import WHOLE, Domain
from sdpa_graph.nodes.values import (
    TRUE,
    ZERO,
    Parameter,
    Pointwise,
    Value,
    all_of,
    extract,
    is_constant,
    rewrite,
    substitute,
    walk,
    where,
)
from sdpa_graph.passes.simplify.identities import conjuncts, simplify
from sdpa_graph.passes.simplify.loads import trim_loads


class Hooks:
    """`blocks` gives the tile size along each tiled axis. A tile may overhang the axis's end.

    What is loaded for each of the `held_rows` joins the uniforms. `stand_ins` are what the skeleton
    adds to those, in place of values that it has fetched itself.
    """

    def __init__(
        self,
        blocks: Mapping[Axis, int],
        domain: Domain | None = None,
        held_rows: Axis | None = None,
        stand_ins: Mapping[Value, Value] | None = None,
    ) -> None:
        self._blocks = blocks
        self._held_rows = held_rows
        self._stand_ins = stand_ins or {}
        self._aliases: dict[Value, Value] = {}
        if domain and domain.part is not WHOLE:
            h, parts = domain.h, domain.part.extent
            self._aliases = {h: h // parts, domain.part: h % parts}
        self._hooks: list[Hook] = []
        self._uniforms: dict[Value, Slot] = {}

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

    def add(
        self,
        name: str,
        parameters: str,
        results: Results = (),
        stores: Iterable[Value] = (),
        interior: "Results | None" = None,
        inside: Iterable[Axis] = (),
    ) -> None:
        """A hook with a parameter `u` takes what is constant for a whole head from there.

        It needs no guard along the axes `inside`, so its accesses can be whole vectors. Where there
        is an `interior`, that holds only there.
        """
        names = tuple(parameters.split())

        def prepared(value: Value, inside: Iterable[Axis] = ()) -> Value:
            if self._stand_ins and "u" in names:
                value = substitute(simplify(value), self._stand_ins)
            facts: dict[Value, Value] = {axis.in_range: TRUE for axis in inside}
            value = substitute(trim_loads(simplify(self.guarded(value), facts)), self._aliases)
            return extract(value, self._is_uniform, self._uniform) if "u" in names else value

        whole = partial(prepared, inside=inside if interior is None else ())
        writes = tuple(write for write in map(whole, stores) if isinstance(write, Store))
        hook = Hook(name, names, map_results(whole, results), writes)
        if interior is not None:
            hook = replace(hook, interior=map_results(partial(prepared, inside=inside), interior))
        self._hooks.append(hook)

    def _uniform(self, value: Value) -> Value:
        axes = (
            (self._held_rows,)
            if self._held_rows is not None and self._held_rows in value.axes
            else ()
        )
        return self._uniforms.setdefault(
            value, Slot(f"u[{len(self._uniforms)}]", value.dtype, axes)
        )

    def _is_uniform(self, value: Value) -> bool:
        varying = {axis for axis in value.axes if not is_per_head(axis)}
        if not value.operands or not varying <= {self._held_rows}:
            return False
        parts = walk([value])
        is_loaded = any(isinstance(x, Load) and not is_per_head(x) for x in parts)
        return (is_loaded or not varying) and not any(isinstance(x, Slot) for x in parts)

    def finished(self) -> tuple[Hook, ...]:
        if not any("u" in hook.parameters for hook in self._hooks):
            return tuple(self._hooks)
        parameters = ("b", "h") if self._held_rows is None else ("b", "h", self._held_rows.name)
        return (Hook("uniforms", parameters, tuple(self._uniforms) or (ZERO,)), *self._hooks)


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
