"""The card, and the libraries that can be raced on it."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
import triton

import sdpa_graph
from sdpa_graph.bench.crew import Turn
from sdpa_graph.bench.entrants import Entrant
from sdpa_graph.bench.flash import Flash3, TorchFlash
from sdpa_graph.bench.flex import Flex
from sdpa_graph.bench.graph_entrants import Cudnn, GraphEntrant
from sdpa_graph.bench.results import CUDNN, FLASH, FLASH_3, FLEX, OURS, Refusal
from sdpa_graph.harness.launch import Engine


@dataclass(frozen=True)
class Machine:
    engine: Engine
    card: str
    entrants: Mapping[str, Entrant | Refusal]

    def describe(self) -> dict[str, str]:
        facts = {"card": self.card, "torch": str(torch.__version__), "Triton": triton.__version__}
        for entrant in self.entrants.values():
            if not isinstance(entrant, Refusal):
                facts |= entrant.versions
        return facts


def find_machine(engine: Engine, peers: Sequence[str], turn: Turn | None = None) -> Machine:
    ours: dict[str, Entrant | Refusal] = {OURS: GraphEntrant(sdpa_graph, backend=engine.backend)}
    if not engine.is_timed:
        return Machine(engine, "none", ours | dict.fromkeys(peers, Refusal("it needs a GPU")))
    finders: dict[str, Callable[[], Entrant | Refusal]] = {
        CUDNN: find_cudnn,
        FLASH_3: lambda: _imported(Flash3, "fa3_fwd_interface", "fa3-fwd"),
        FLEX: lambda: Flex(turn or Turn()),
        FLASH: TorchFlash,
    }
    return Machine(engine, torch.cuda.get_device_name(), ours | {x: finders[x]() for x in peers})


def find_cudnn() -> Entrant | Refusal:
    return _imported(Cudnn, "cudnn", "nvidia-cudnn-frontend")


def _imported(
    make: Callable[[ModuleType], Entrant], module: str, package: str
) -> Entrant | Refusal:
    try:
        return make(importlib.import_module(module))
    except ModuleNotFoundError:
        return Refusal(f"not installed (pip install {package})")
    except (ImportError, OSError, RuntimeError) as error:
        return Refusal(f"failed to load: {error}")
