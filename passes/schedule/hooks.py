"""Prepares a spec's hooks for emission: guards them, and hoists what no loop changes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from sdpa_graph.nodes.elements import Axis, Load, Slot, Store, is_per_head
from sdpa_graph.nodes.regions import WHOLE, Domain
from sdpa_graph.nodes.specs.spec import UNIFORMS, AnyHook, Hook, KernelSpec, Signature, map_results
from sdpa_graph.nodes.values import TRUE, ZERO, Value, extract, substitute, walk
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.simplify.identities import simplify
from sdpa_graph.passes.simplify.loads import trim_loads

SomeSpec = TypeVar("SomeSpec", bound=KernelSpec)


def prepared(
    spec: SomeSpec,
    guards: Guards,
    domain: Domain | None = None,
    held_rows: Axis | None = None,
    copied_tile: Load | None = None,
) -> SomeSpec:
    """A hook that takes uniforms finds there what is constant for a head.

    So it does what is loaded for each of the `held_rows`, and last of all a `copied_tile`, which
    the skeleton has fetched by itself.
    """
    aliases: dict[Value, Value] = {}
    if domain and domain.part is not WHOLE:
        parts = domain.part.extent
        aliases = {domain.h: domain.h // parts, domain.part: domain.h % parts}
    stand_ins: dict[Value, Value] = {}
    if domain and copied_tile is not None:
        stand_ins = {copied_tile: Slot("u[-1]", copied_tile.dtype, (domain.i, domain.j))}
    preparation = _Preparation(guards, aliases, stand_ins, held_rows)
    spec = spec.with_hooks(preparation.hook)
    uniforms: AnyHook = Hook(tuple(preparation.uniforms) or (ZERO,))
    return spec.with_each(Hook, lambda hook: uniforms if hook is UNIFORMS else hook)


@dataclass
class _Preparation:
    guards: Guards
    aliases: Mapping[Value, Value]
    stand_ins: Mapping[Value, Value]
    held_rows: Axis | None
    uniforms: dict[Value, Slot] = field(default_factory=dict)

    def hook(self, hook: AnyHook, signature: Signature) -> AnyHook:
        if hook is UNIFORMS:
            return hook
        edge = partial(self._value, has_uniforms="u" in signature, inside=())
        interior = partial(edge, inside=hook.inside)
        whole = interior if hook.interior is None else edge
        stores = tuple(write for write in map(whole, hook.stores) if isinstance(write, Store))
        results = map_results(whole, hook.results)
        if hook.interior is None:
            return Hook(results, stores)
        return Hook(results, stores, map_results(interior, hook.interior))

    def _value(self, value: Value, has_uniforms: bool, inside: Iterable[Axis]) -> Value:
        if self.stand_ins and has_uniforms:
            value = substitute(simplify(value), self.stand_ins)
        facts: dict[Value, Value] = {axis.in_range: TRUE for axis in inside}
        value = substitute(trim_loads(simplify(self.guards.guarded(value), facts)), self.aliases)
        if not has_uniforms:
            return value
        lost_guards = self.held_rows is not None and self.held_rows.in_range in facts
        return extract(value, self._is_uniform, self._guarded if lost_guards else self._uniform)

    def _guarded(self, value: Value) -> Value:
        """Uniforms are loaded even for rows that overhang, and so meet no interior tile."""
        is_of_rows = self.held_rows in value.axes
        return self._uniform(trim_loads(self.guards.guarded(value)) if is_of_rows else value)

    def _uniform(self, value: Value) -> Value:
        axes = tuple(x for x in [self.held_rows] if x is not None and x in value.axes)
        return self.uniforms.setdefault(value, Slot(f"u[{len(self.uniforms)}]", value.dtype, axes))

    def _is_uniform(self, value: Value) -> bool:
        varying = {axis for axis in value.axes if not is_per_head(axis)}
        if not value.operands or not varying <= {self.held_rows}:
            return False
        parts = walk([value])
        is_loaded = any(isinstance(x, Load) and not is_per_head(x) for x in parts)
        return (is_loaded or not varying) and not any(isinstance(x, Slot) for x in parts)
