"""The libraries that take part, each driven through the same calls."""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.backends.torch_interop import torch_dtype
from sdpa_graph.bench.cases import Case
from sdpa_graph.bench.graphs import declare

# All ones is a NaN in every float format that a case uses.
POISON_BYTE = 0xFF


@dataclass(frozen=True)
class Refusal:
    """Why an entrant, or one of its graphs, is missing from a comparison."""

    reason: str


@dataclass(frozen=True)
class Built:
    """One entrant's graph for a case, ready to run."""

    api: ModuleType
    handle: object
    case: Case
    graph: Any
    tensors: Mapping[str, Any]


class Entrant:
    def __init__(self, api: ModuleType, **graph_options: object) -> None:
        self.api = api
        self._handle = api.create_handle()
        self._graph_options = graph_options

    def build(self, case: Case) -> Built | Refusal:
        api = self.api
        try:
            graph, tensors = declare(api, case, handle=self._handle, **self._graph_options)
            graph.build([api.heur_mode.A, api.heur_mode.FALLBACK])
        except (api.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
            return Refusal(str(error).strip())
        return Built(api, self._handle, case, graph, tensors)


def find_cudnn() -> Entrant | Refusal:
    if not torch.cuda.is_available():
        return Refusal("no GPU")
    try:
        return Entrant(importlib.import_module("cudnn"))
    except ModuleNotFoundError:
        return Refusal("not installed (pip install nvidia-cudnn-frontend)")
    except (ImportError, OSError, RuntimeError) as error:
        return Refusal(f"failed to load: {error}")


class Launch:
    """A built graph bound to inputs, with outputs and workspace of its own. Call it to run."""

    def __init__(self, built: Built, inputs: Mapping[str, Tensor]) -> None:
        case, device = built.case, inputs["q"].device
        self._built = built
        self.outputs = {
            port: torch.empty(
                case.shape.dims(port), dtype=torch_dtype(case.dtype(port)), device=device
            )
            for port in case.kind.outputs
        }
        self.workspace_bytes: int = built.graph.get_workspace_size()
        self._workspace = torch.empty(self.workspace_bytes or 1, dtype=torch.uint8, device=device)
        self._pack = {built.tensors[port]: x for port, x in {**inputs, **self.outputs}.items()}

    def __call__(self) -> None:
        built = self._built
        if self._workspace.is_cuda:
            built.api.set_stream(built.handle, torch.cuda.current_stream().cuda_stream)
        built.graph.execute(self._pack, self._workspace, handle=built.handle)

    def fresh_outputs(self) -> dict[str, Tensor]:
        """Runs over outputs full of NaN, so that an element left unwritten shows."""
        for output in self.outputs.values():
            output.view(torch.uint8).fill_(POISON_BYTE)
        self()
        return self.outputs
