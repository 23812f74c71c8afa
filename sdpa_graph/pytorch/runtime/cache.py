"""Runs graphs on torch tensors, and keeps them for the next call."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic

import torch

from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.torch_interop import Allocator, allocator, made_current, new_workspace
from sdpa_graph.backends.torch_private import current_raw_stream
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch.graphs.declarations import Declarations, Layout
from sdpa_graph.pytorch.runtime.keeping import Keeper
from sdpa_graph.pytorch.runtime.planning import Launch, Planner, Settings
from sdpa_graph.pytorch.runtime.storage import FAR_FROM_NULL, check_memory


class CachedGraph(Generic[Settings]):
    """`build(declarations, settings)` adds a graph's nodes, and must read nothing else."""

    def __init__(self, build: Callable[[Declarations, Settings], None]) -> None:
        self._planner = Planner(build)
        self._launches: dict[tuple[Any, ...], Launch] = {}
        self._keeper = Keeper()
        self._lock = threading.Lock()

    def __call__(
        self,
        settings: Settings,
        tensors: Mapping[str, torch.Tensor],
        integers: tuple[int, ...] = (),
        backend: str = "auto",
    ) -> None:
        """Launches on the current stream. `tensors` has the outputs too, and none is empty."""
        addresses = [x.data_ptr() for x in tensors.values()]
        if min(addresses) <= FAR_FROM_NULL:
            check_memory(tensors)
        device = next(iter(tensors.values())).get_device()
        run(
            self.launch_for(settings, tensors, integers, backend),
            addresses,
            device,
            allocator(device),
        )

    def launch_for(
        self,
        settings: Settings,
        tensors: Mapping[str, torch.Tensor],
        integers: tuple[int, ...],
        backend: str,
    ) -> Launch:
        facts: list[Any] = [settings, integers, backend]
        for name, x in tensors.items():
            facts += name, x.dtype, x.shape, x.stride(), x.get_device(), x.data_ptr() % VECTOR_BYTES
        key = tuple(facts)
        return self._launches.get(key) or self._add(key, settings, tensors, integers, backend)

    def _add(
        self,
        key: tuple[Any, ...],
        settings: Settings,
        tensors: Mapping[str, torch.Tensor],
        integers: tuple[int, ...],
        backend: str,
    ) -> Launch:
        device = _one_device(tensors)
        if backend == "auto":
            backend = "reference" if device == CPU else "triton"
        layouts = {name: layout_of(tensor) for name, tensor in tensors.items()}
        with self._lock, made_current(device):
            launch = self._planner.launch(settings, layouts, integers, backend, device)
            self._keeper.add(self._launches, key, launch)
        return launch


def run(launch: Launch, addresses: Sequence[int], device: int, allocate: Allocator) -> None:
    executable, positions = launch
    # Freed on return, which is safe: torch reuses memory in the order of its stream.
    workspace = new_workspace(executable.workspace_bytes, allocate)
    executable.run(
        dict(zip(positions, addresses, strict=False)),
        0 if workspace is None else workspace.data_ptr(),
        0 if device == CPU else current_raw_stream(device),
    )


def _one_device(tensors: Mapping[str, torch.Tensor]) -> int:
    (first, witness), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != witness.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {witness.device}")
    return witness.get_device()


def layout_of(tensor: torch.Tensor) -> Layout:
    address = tensor.data_ptr()
    alignment = VECTOR_BYTES if address % VECTOR_BYTES == 0 else tensor.element_size()
    return Layout(tensor.dtype, tuple(tensor.shape), tuple(_strides(tensor))[::-1], alignment)


def _strides(tensor: torch.Tensor) -> Iterator[int]:
    """From the last axis. One of size 1 may have any stride, and is given a dense one."""
    reach = 1
    for size, step in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        yield reach if size == 1 else step
        reach = max(reach, size * step if size > 1 else 1)
