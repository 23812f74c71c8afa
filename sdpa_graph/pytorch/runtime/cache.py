"""Runs graphs on torch tensors, and keeps their launches for the next call."""

import threading
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.torch_interop import allocator, made_current, new_workspace
from sdpa_graph.frontend.planning.specializations import Specializations
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch.graphs.declarations import Declarations, GraphCall, metadata_of
from sdpa_graph.pytorch.runtime.planning import Launch, OnCompile, Planner, stream_of
from sdpa_graph.pytorch.runtime.recording import note
from sdpa_graph.pytorch.runtime.storage import FAR_FROM_NULL, check_memory, has_memory

Settings = TypeVar("Settings", bound=Hashable)
Tensors = Mapping[str, torch.Tensor]

_MAX_LAUNCHES = 4096


class LaunchCache(dict[Hashable, Any]):
    """Any thread may read it while another adds to it.

    An entry keeps its plan and kernels alive, so the cache starts afresh once a planner has dropped
    some plans. Entries of the remaining plans are quick to make again.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._evictions = Specializations.evictions

    def add(self, key: Hashable, entry: object) -> None:
        with self._lock:
            if self._evictions != Specializations.evictions:
                self._evictions = Specializations.evictions
                self.clear()
            elif len(self) >= _MAX_LAUNCHES:
                del self[next(iter(self))]
            self[key] = entry


class Launched(NamedTuple):
    launch: Launch
    tensors: Tensors


@dataclass
class LaunchLog:
    launches: list[Launched] = field(default_factory=list)
    is_replayable: bool = True


LAUNCHES = LaunchCache()
# While there is one, it gains what each `CachedGraph` launches.
LAUNCH_LOG: ContextVar[LaunchLog | None] = ContextVar("log", default=None)


def key_of(tensors: Tensors, facts: list[Any]) -> tuple[Hashable, list[int]]:
    """The facts with the tensors' metadata, or None if one has no memory, and their addresses."""
    addresses = []
    for name, x in tensors.items():
        addresses.append(address := x.data_ptr())
        facts += name, x.dtype, x.shape, x.stride(), x.get_device(), address % VECTOR_BYTES
    if min(addresses) <= FAR_FROM_NULL and not all(map(has_memory, tensors.values())):
        return None, addresses
    return tuple(facts), addresses


class CachedGraph(Generic[Settings]):
    """`build(declarations, settings)` adds a graph's nodes, and must read nothing else."""

    def __init__(self, name: str, build: Callable[[Declarations, Settings], None]) -> None:
        self._name, self._build, self._planner = name, build, Planner()

    def __call__(
        self,
        settings: Settings,
        tensors: Tensors,
        integers: tuple[int, ...] = (),
        backend: str = "auto",
    ) -> None:
        """`tensors` has the outputs too, and none is empty. Meta tensors are only recorded."""
        key, addresses = key_of(tensors, [self, settings, integers, backend])
        if (launch := LAUNCHES.get(key)) is None:
            call = self.describe(settings, tensors, integers, backend)
            if next(iter(tensors.values())).is_meta:
                note(call)
                return
            check_memory(tensors)
            LAUNCHES.add(key, launch := self.plan(call))
        device = launch.call.device
        # Freed on return, which is safe: torch reuses memory in the order of its stream.
        workspace = new_workspace(launch.executable.workspace_bytes, allocator(device))
        launch.run(
            dict(zip(launch.positions, addresses, strict=False)),
            0 if workspace is None else workspace.data_ptr(),
            stream_of(device),
        )
        if (log := LAUNCH_LOG.get()) is not None:
            log.launches.append(Launched(launch, dict(tensors)))

    def describe(
        self, settings: Settings, tensors: Tensors, integers: tuple[int, ...], backend: str
    ) -> GraphCall:
        device = _one_device(tensors)
        if backend == "auto" and device.type != "meta":
            backend = "reference" if device.type == "cpu" else "triton"
        metadata = tuple((name, metadata_of(x)) for name, x in tensors.items())
        ordinal = device.index if device.type == "cuda" else CPU
        return GraphCall(self._name, self._build, settings, metadata, integers, backend, ordinal)

    def plan(self, call: GraphCall, on_compile: OnCompile = None) -> Launch:
        """On any thread."""
        with made_current(call.device):
            return self._planner.launch(call, on_compile)


def _one_device(tensors: Tensors) -> torch.device:
    (first, witness), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != witness.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {witness.device}")
    return witness.device
