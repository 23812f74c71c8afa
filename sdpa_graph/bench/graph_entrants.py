"""sdpa_graph and cuDNN as entrants. Both are driven through cuDNN frontend's API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.bench import ports, storage
from sdpa_graph.bench.cases import Case, Pass
from sdpa_graph.bench.entrants import POISON_BYTE, Launch
from sdpa_graph.bench.graphs import CALLBACK_VARIANTS, declare
from sdpa_graph.bench.results import Refusal


@dataclass(frozen=True)
class GraphPlan:
    api: ModuleType
    handle: object
    case: Case
    graph: Any
    tensors: Mapping[str, Any]
    index: int

    def __call__(self, inputs: Mapping[str, Tensor]) -> "GraphLaunch":
        return GraphLaunch(self, inputs)


class GraphLaunch(Launch):
    """It has outputs and workspace of its own."""

    def __init__(self, built: GraphPlan, inputs: Mapping[str, Tensor]) -> None:
        case, graph, device = built.case, built.graph, inputs["q"].device
        self._built = built
        self._outputs = {
            port: storage.allocate(case.shape, case.kind.dtype, port, device)
            for port in ports.outputs(case)
        }
        self.plan = graph.get_plan_name_at_index(built.index)
        self.workspace_bytes = graph.get_workspace_size_plan_at_index(built.index)
        self.workspace = torch.empty(self.workspace_bytes or 1, dtype=torch.uint8, device=device)
        self.pack = {built.tensors[port]: x for port, x in {**inputs, **self._outputs}.items()}
        super().__init__(self._execute)

    def _execute(self) -> Mapping[str, Tensor]:
        built = self._built
        if self.workspace.is_cuda:
            built.api.set_stream(built.handle, torch.cuda.current_stream().cuda_stream)
        built.graph.execute_plan_at_index(self.pack, self.workspace, built.index, built.handle)
        return self._outputs

    def fresh_outputs(self) -> Mapping[str, Tensor]:
        """Runs over outputs full of NaN, so that an element left unwritten shows."""
        for output in self._outputs.values():
            output.view(torch.uint8).fill_(POISON_BYTE)
        return self()


class GraphEntrant:
    """sdpa_graph, with the plan that it would choose."""

    def __init__(self, api: ModuleType, **graph_options: object) -> None:
        self.api = api
        self._handle = api.create_handle()
        self._graph_options = graph_options

    @property
    def versions(self) -> Mapping[str, str]:
        return {}

    def build(self, case: Case) -> Sequence[GraphPlan] | Refusal:
        api = self.api
        try:
            graph, tensors = declare(api, case, handle=self._handle, **self._graph_options)
            indices = self._build_plans(graph, case)
        except (api.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            return Refusal.of(error)
        return [*map(partial(GraphPlan, api, self._handle, case, graph, tensors), indices)]

    def _build_plans(self, graph: Any, case: Case) -> list[int]:
        graph.build([self.api.heur_mode.FALLBACK if case.is_portable else self.api.heur_mode.A])
        return [0]


class Cudnn(GraphEntrant):
    """It offers the first plan of its heuristics, and the second where that can come close."""

    @property
    def versions(self) -> Mapping[str, str]:
        return {"cuDNN": self.api.backend_version_string(), "cuDNN frontend": self.api.__version__}

    def build(self, case: Case) -> Sequence[GraphPlan] | Refusal:
        if case.shape.variant in CALLBACK_VARIANTS:
            return Refusal("it has no mask_mod, and derives no gradient of a score_mod")
        if case.shape.has_fp8_cache:
            return Refusal("it needs Q in the type of K and V")
        return super().build(case)

    def _build_plans(self, graph: Any, case: Case) -> list[int]:
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([self.api.heur_mode.A, self.api.heur_mode.FALLBACK])
        graph.check_support()
        wanted = 2 if case.shape.is_decoding or case.kind is Pass.FP8_FORWARD else 1
        built: list[int] = []
        reason = "its heuristics offer no plan"
        for index in range(graph.get_execution_plan_count()):
            if len(built) == wanted:
                break
            try:
                graph.build_plan_at_index(index)
                built.append(index)
            except (self.api.cudnnGraphNotSupportedError, RuntimeError) as error:
                reason = str(error)
        if not built:
            raise RuntimeError(reason)
        return built
