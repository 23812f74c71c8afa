"""One graph on its way to built plans. Each step first takes the earlier ones that are missing."""

from collections.abc import MutableMapping
from functools import cached_property

from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.planning.plans import ExecutionPlan, execution_plans
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.planning.verdicts import raise_problems
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.passes.infer import infer

DEFAULT_MODES = (HeurMode.A,)


class Compilation:
    """The graph's sizes may be traced. `binaries`, by key, is asked before the store on disk."""

    def __init__(
        self,
        declared: Graph,
        targeting: Targeting,
        binaries: MutableMapping[str, Binary] | None = None,
        modes: tuple[HeurMode, ...] = DEFAULT_MODES,
    ) -> None:
        self.declared, self.targeting, self.modes = declared, targeting, modes
        self.binaries = {} if binaries is None else binaries
        self.created_plans: list[ExecutionPlan] = []
        self.selected_index = 0
        self._is_validated = False

    @cached_property
    def inferred(self) -> Graph:
        return infer(self.declared)

    def validate(self) -> None:
        if not self._is_validated:
            raise_problems(self.declared, self.targeting.target_name())
            self._is_validated = True

    def use_modes(self, modes: tuple[HeurMode, ...]) -> None:
        if modes != self.modes:
            self.modes, self.created_plans, self.selected_index = modes, [], 0

    @property
    def plans(self) -> list[ExecutionPlan]:
        if not self.created_plans:
            self.validate()
            target, backend = self.targeting.target(), self.targeting.backend()
            self.created_plans = execution_plans(
                self.declared, target, backend, self.modes, self.binaries
            )
        return self.created_plans

    @property
    def plan(self) -> ExecutionPlan:
        """The selected one."""
        return (self.created_plans or self.plans)[self.selected_index]
