"""The `pygraph` of a call, as `record` gives it."""

from typing import Any

from sdpa_graph.explain import explain
from sdpa_graph.frontend.building.builder import Builder
from sdpa_graph.frontend.planning.compilation import Compilation
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.pygraph import PyGraph, compilation_of
from sdpa_graph.nodes.sizes import Tape
from sdpa_graph.pytorch.graphs.declarations import GraphCall


class RecordedGraph(PyGraph):
    """Until it is changed, `explain` and `compile` take the very plan that the call does.

    That one is made for traced sizes, so it has other kernels than a plan for fixed sizes would:
    a batch of 1 is no broadcast, and a short axis is not compiled in. It alone has the call's
    packings, which trust a count of tokens that a buffer given to `execute` need not have.
    """

    def __init__(self, call: GraphCall, targeting: Targeting) -> None:
        super().__init__()
        self._builder = Builder(call.declare(call.sizes()).builder.graph)
        self._restart(targeting)
        self._call, self._as_recorded = call, self._builder.graph
        self._traced: Compilation | None = None

    def explain(self) -> str:
        return explain(self._plan_of_call().kernels)

    def compile(self) -> list[str]:
        plan = self._plan_of_call()
        plan.compile()
        return [stage.name for stage in plan.kernels.stages]

    def __getstate__(self) -> tuple[Any, ...]:
        attributes, *others = super().__getstate__()
        return attributes | {"_traced": None}, *others

    def _plan_of_call(self) -> ExecutionPlan:
        own = compilation_of(self)
        if own.declared is not self._as_recorded:
            return own.plan
        self.validate()
        if self._traced is None:
            graph = self._call.declare(Tape(self._call.sizes()).inputs).finished()
            self._traced = Compilation(graph, own.targeting, own.binaries)
        self._traced.use_modes(own.modes)
        return self._traced.plans[own.selected_index]
