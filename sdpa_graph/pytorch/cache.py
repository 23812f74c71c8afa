"""Runs graphs on torch tensors, and keeps them for the next call."""

import threading
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from sdpa_graph.backends import Executable
from sdpa_graph.frontend.dlpack import CPU
from sdpa_graph.frontend.kernel_cache import create_kernel_cache
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch.declarations import Declarations, Layout

Settings = TypeVar("Settings", bound=Hashable)

_MAX_LAUNCHES = 2048
_KERNELS = create_kernel_cache()


class _Launch(NamedTuple):
    executable: Executable
    positions: tuple[int, ...]  # in the graph, of each tensor of the call
    workspace_bytes: int


class CachedGraph(Generic[Settings]):
    """`build(declarations, settings)` adds a graph's nodes, and must read nothing else."""

    def __init__(self, build: Callable[[Declarations, Settings], None]) -> None:
        self._build = build
        self._launches: dict[tuple[Any, ...], _Launch] = {}
        self._lock = threading.Lock()

    def __call__(
        self,
        settings: Settings,
        tensors: Mapping[str, torch.Tensor],
        integers: tuple[int, ...] = (),
        backend: str = "auto",
    ) -> None:
        """Launches on the current stream. `tensors` has the outputs too, and none is empty."""
        addresses: list[int] = []
        facts: list[Any] = [settings, integers, backend]
        for name, x in tensors.items():
            addresses.append(address := x.data_ptr())
            facts += name, x.dtype, x.shape, x.stride(), x.get_device(), address % VECTOR_BYTES
        key = tuple(facts)
        launch = self._launches.get(key) or self._add(key, settings, tensors, integers, backend)
        executable, positions, size = launch
        device = x.get_device()
        # Freed on return, which is safe: torch reuses memory in the order of its stream.
        workspace = x.new_empty(size, dtype=torch.uint8) if size else None
        executable.run(
            dict(zip(positions, addresses, strict=False)),
            0 if workspace is None else workspace.data_ptr(),
            0 if device == CPU else torch._C._cuda_getCurrentRawStream(device),
        )

    def _add(
        self,
        key: tuple[Any, ...],
        settings: Settings,
        tensors: Mapping[str, torch.Tensor],
        integers: tuple[int, ...],
        backend: str,
    ) -> _Launch:
        device = _one_device(tensors)
        if backend == "auto":
            backend = "reference" if device == CPU else "triton"
        layouts = {name: _layout(tensor) for name, tensor in tensors.items()}
        with self._lock, nullcontext() if device == CPU else torch.cuda.device(device):
            graph = PyGraph("attention", FLOAT, FLOAT, kernel_cache=_KERNELS, backend=backend)
            declarations = Declarations(graph, layouts, integers)
            self._build(declarations, settings)
            graph.build()
            executable = graph._selected_plan().executables[device]
            declared = declarations.declared
            positions = (declared[name]._position if name in declared else -1 for name in tensors)
            launch = _Launch(executable, tuple(positions), executable.workspace_bytes)
            if len(self._launches) >= _MAX_LAUNCHES:
                del self._launches[next(iter(self._launches))]
            self._launches[key] = launch
        return launch


def _one_device(tensors: Mapping[str, torch.Tensor]) -> int:
    (first, witness), *others = tensors.items()
    for name, tensor in others:
        if tensor.device != witness.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first} is on {witness.device}")
    return witness.get_device()


def _layout(tensor: torch.Tensor) -> Layout:
    address = tensor.data_ptr()
    alignment = VECTOR_BYTES if address % VECTOR_BYTES == 0 else tensor.element_size()
    return Layout(tensor.dtype, tuple(tensor.shape), tuple(_strides(tensor))[::-1], alignment)


def _strides(tensor: torch.Tensor) -> Iterator[int]:
    """From the last axis. One of size 1 may have any stride, and is given a dense one."""
    reach = 1
    for size, step in zip(tensor.shape[::-1], tensor.stride()[::-1], strict=True):
        yield reach if size == 1 else step
        reach = max(reach, size * step if size > 1 else 1)
