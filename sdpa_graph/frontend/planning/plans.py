"""Execution plans: the ways to run one valid graph, and the executables built from them."""

import sys
import warnings
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from sdpa_graph.backends import Executable, KernelCompileError, SharedMemoryError
from sdpa_graph.backends.devices import CPU, device_name
from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.planning.targeting import Backend, current_gpu
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.plan import Plan
from sdpa_graph.nodes.primitives import Program
from sdpa_graph.nodes.specs.spec import PORTABLE
from sdpa_graph.nodes.targets import Target

Compiled = TypeVar("Compiled")

# The scheduler only estimates what Triton will need of shared memory.
_TILE_SHRINKAGE, _SMALLEST_TILE_FRACTION = 0.6, 0.15


class ExecutionPlan:
    """Back ends are imported on first use, because they import torch and triton."""

    def __init__(
        self,
        program: Program,
        target: Target,
        backend: Backend,
        portable: bool,
        binaries: MutableMapping[str, Binary] | None = None,
    ) -> None:
        self._program = program
        self._target = target
        self._binaries = {} if binaries is None else binaries
        self.is_portable = portable
        self.backend = backend
        self.executables: dict[int, Executable] = {}  # by device

    @cached_property
    def kernels(self) -> Plan:
        """The reference back end needs these only to explain or compile them."""
        from sdpa_graph.passes.pipeline import make_plan

        return make_plan(self._program, self._target, portable=self.is_portable)

    @property
    def name(self) -> str:
        return "reference" if self.backend is Backend.REFERENCE else self.kernels.family

    @property
    def workspace_bytes(self) -> int:
        if self.executables:
            return max(executable.workspace_bytes for executable in self.executables.values())
        return 0 if self.backend is Backend.REFERENCE else self.kernels.workspace_bytes

    @cached_property
    def frugal(self) -> "ExecutionPlan":
        """The plan that needs the least workspace: it splits no keys unless it is told to."""
        return self._like(self._program, replace(self._target, splits_keys=False))

    def reshaped(self, graph: Graph) -> "ExecutionPlan":
        """The same choices, for a valid graph of other shapes."""
        from sdpa_graph.passes.pipeline import lower

        return self._like(lower(graph), self._target)

    def _like(self, program: Program, target: Target) -> "ExecutionPlan":
        return ExecutionPlan(program, target, self.backend, self.is_portable, self._binaries)

    def build(self, gpu: int | None = None) -> Executable:
        """Builds for a GPU, the current one by default, or for the CPU, or for both."""
        if self.backend is Backend.TRITON:
            return self._build_for_gpu(current_gpu(self._target) if gpu is None else gpu)
        if self.backend is Backend.INTERPRETER:
            return self._build_interpreted()
        return self._build_reference(gpu)

    def compile(self) -> tuple[Binary, ...]:
        from sdpa_graph.backends.triton.compiler import compile_plan

        return self._with_fallback(lambda kernels: compile_plan(kernels, self._binaries))

    def _build_for_gpu(self, ordinal: int) -> Executable:
        from sdpa_graph.backends.triton.launcher import GpuExecutable

        if ordinal not in self.executables:
            self.executables[ordinal] = self._with_fallback(
                lambda kernels: GpuExecutable(kernels, ordinal, self._binaries)
            )
        return self.executables[ordinal]

    def _build_interpreted(self) -> Executable:
        from sdpa_graph.backends.triton.interpreter import InterpretedExecutable

        if not self.executables:
            self.executables[CPU] = InterpretedExecutable(self.kernels)
        return self.executables[CPU]

    def _build_reference(self, ordinal: int | None) -> Executable:
        from sdpa_graph.backends.reference import ReferenceExecutable

        ordinal = _likely_device() if ordinal is None else ordinal
        for device in (ordinal, CPU):
            if device not in self.executables:
                self.executables[device] = ReferenceExecutable(self._program, device_name(device))
        return self.executables[ordinal]

    def _with_fallback(self, compile_kernels: Callable[[Plan], Compiled]) -> Compiled:
        """Plans again without the tuned kernels, or with smaller tiles, until one compiles."""
        unshrunk = self._target
        while True:
            try:
                return compile_kernels(self.kernels)
            except KernelCompileError as error:
                fraction = self._target.tile_fraction
                if isinstance(error, SharedMemoryError) and fraction > _SMALLEST_TILE_FRACTION:
                    self._target = replace(self._target, tile_fraction=fraction * _TILE_SHRINKAGE)
                elif (family := self.kernels.family) != PORTABLE:
                    message = (
                        f"the {family.title()} kernels did not compile, so portable ones are used"
                    )
                    warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=1)
                    self.is_portable, self._target = True, unshrunk
                else:
                    raise
            del self.kernels


def _likely_device() -> int:
    """The current GPU if there is one. Torch counts them without starting CUDA."""
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return 0 if torch.cuda.device_count() else CPU


def execution_plans(
    graph: Graph,
    target: Target,
    backend: Backend,
    modes: Sequence[HeurMode],
    binaries: MutableMapping[str, Binary],
) -> list[ExecutionPlan]:
    """In the order of `modes`. FALLBACK stands for the portable plan, any other for all plans."""
    from sdpa_graph.passes.pipeline import lower

    program = lower(graph)
    portable = ExecutionPlan(program, target, backend, portable=True, binaries=binaries)
    if backend is Backend.INTERPRETER or set(modes) == {HeurMode.FALLBACK}:
        return [portable]
    best = ExecutionPlan(program, target, backend, portable=False, binaries=binaries)
    if best.name in (PORTABLE, "reference"):
        return [best]
    return [portable, best] if modes[0] is HeurMode.FALLBACK else [best, portable]
