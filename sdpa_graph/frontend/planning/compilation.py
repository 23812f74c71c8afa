"""From declarations to built plans. Each step first takes the earlier ones that are missing."""

from collections.abc import Iterable

from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.arguments import as_int, as_member, wrong_type
from sdpa_graph.frontend.building.builder import Builder
from sdpa_graph.frontend.enums import BuildPlanPolicy, HeurMode
from sdpa_graph.frontend.planning import targeting
from sdpa_graph.frontend.planning.log import log_graph
from sdpa_graph.frontend.planning.plans import ExecutionPlan, execution_plans
from sdpa_graph.frontend.planning.verdicts import raise_problems
from sdpa_graph.nodes.errors import Report
from sdpa_graph.nodes.plan import Plan


class LifeCycle(Builder):
    _targeting: targeting.Targeting
    _binaries: dict[str, Binary]  # by key
    _modes: tuple[HeurMode, ...] = (HeurMode.A,)

    def _changed(self) -> None:
        super()._changed()
        self._plans: list[ExecutionPlan] = []
        self._selected_index = 0

    def check(self, target: str | None = None, rules: str = "native") -> Report:
        """Reports every problem on `target`, or on the graph's own. No graph makes it raise.

        With `rules="cudnn"` the verdict is cuDNN's, whatever sdpa_graph can run.
        """
        if rules not in ("native", "cudnn"):
            raise ValueError(f'rules must be "native" or "cudnn", not {rules!r}')
        target_name = self._targeting.target_name() if target is None else str(target)
        return targeting.check(self._declared(), target_name, rules)

    def validate(self) -> None:
        """Raises InvalidGraphError, or cudnnGraphNotSupportedError if nothing is invalid."""
        if not self._is_validated:
            raise_problems(self._declared(), self._targeting.target_name())
            self._is_validated = True

    def build_operation_graph(self) -> None:
        self.validate()

    def create_execution_plans(self, modes: Iterable[HeurMode] | None = None) -> None:
        modes = self._modes if modes is None else modes
        if not isinstance(modes, Iterable):
            raise wrong_type("modes", "a list such as [heur_mode.A]", modes)
        modes = tuple(as_member(mode, HeurMode, "each entry of modes") for mode in modes)
        if not modes:
            raise ValueError("modes is empty: pass a list such as [heur_mode.A]")
        if modes != self._modes:
            self._modes, self._plans, self._selected_index = modes, [], 0
        self._created_plans()

    def check_support(self) -> None:
        self._created_plans()

    def build_plans(self, policy: BuildPlanPolicy = BuildPlanPolicy.HEURISTICS_CHOICE) -> None:
        """Compiles and loads kernels, so that `execute` only has to launch them."""
        builds_all = as_member(policy, BuildPlanPolicy, "policy") is BuildPlanPolicy.ALL
        for plan in self._created_plans() if builds_all else [self._selected_plan()]:
            plan.build()

    def build(self, modes: Iterable[HeurMode] | None = None) -> None:
        """Takes every step from `validate` to `build_plans`."""
        self.create_execution_plans(modes)
        self.build_plans()

    def get_execution_plan_count(self) -> int:
        return len(self._plans)

    def get_plan_name_at_index(self, index: int) -> str:
        return self._plan_at(index).name

    def build_plan_at_index(self, index: int) -> None:
        """Builds one plan, and makes it the one that the graph runs."""
        self._plan_at(index).build()
        self._selected_index = index

    def explain(self) -> str:
        """The selected plan's stages, with the nodes that each one fused and what it costs."""
        from sdpa_graph.explain import explain

        return explain(self._plan())

    def compile(self) -> list[str]:
        """Compiles the selected plan into the kernel store, with no GPU, and names its stages."""
        self._selected_plan().compile()
        return [stage.name for stage in self._plan().stages]

    def _created_plans(self) -> list[ExecutionPlan]:
        if not self._plans:
            self.validate()
            target, backend = self._targeting.target(), self._targeting.backend()
            log_graph(self)
            self._plans = execution_plans(
                self._declared(), target, backend, self._modes, self._binaries
            )
        return self._plans

    def _selected_plan(self) -> ExecutionPlan:
        return self._created_plans()[self._selected_index]

    def _plan_at(self, index: int) -> ExecutionPlan:
        plans = self._created_plans()
        if not 0 <= as_int(index, "index") < len(plans):
            raise IndexError(f"there is no plan {index}: the indices are 0 to {len(plans) - 1}")
        return plans[index]

    def _plan(self) -> Plan:
        return self._selected_plan().kernels
