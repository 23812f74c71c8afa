"""Execution plans: the ways to run one valid graph, and the executables built from them."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from sdpa_graph.backends import Executable, KernelCompileError, SharedMemoryError, driver
from sdpa_graph.frontend.dlpack import CPU
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.targeting import Backend, current_gpu
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.plan import Plan
from sdpa_graph.nodes.primitives import Program
from sdpa_graph.nodes.targets import Target

Compiled = TypeVar("Compiled")

# The scheduler only estimates what Triton will need of shared memory.
_TILE_SHRINKAGE, _SMALLEST_TILE_FRACTION = 0.6, 0.15


class ExecutionPlan:
    """Back ends are imported on first use, because they import torch and triton."""

    def __init__(self, program: Program, target: Target, backend: Backend, portable: bool) -> None:
        self._program = program
        self._target = target
        self._portable = portable
        self.backend = backend
        self.executables: dict[int, Executable] = {}  # by device

    @cached_property
    def kernels(self) -> Plan:
        """The reference back end needs these only to explain or compile them."""
        from sdpa_graph.passes.pipeline import make_plan

        return make_plan(self._program, self._target, portable=self._portable)

    @property
    def name(self) -> str:
        return "reference" if self.backend is Backend.REFERENCE else self.kernels.family

    @property
    def workspace_bytes(self) -> int:
        if self.executables:
            return max(executable.workspace_bytes for executable in self.executables.values())
        return 0 if self.backend is Backend.REFERENCE else self.kernels.workspace_bytes

    def build(self) -> None:
        """Builds for the current GPU, or for the CPU, or on the reference back end for both."""
        if self.backend is Backend.TRITON:
            self._build_for_gpu(current_gpu(self._target))
        elif self.backend is Backend.INTERPRETER:
            self._build_interpreted()
        else:
            self._build_reference()

    def compile(self) -> None:
        from sdpa_graph.backends.triton.compiler import compile_plan

        self._with_fallback(compile_plan)

    def _build_for_gpu(self, ordinal: int) -> None:
        from sdpa_graph.backends.triton.launcher import GpuExecutable

        if ordinal not in self.executables:
            executable = self._with_fallback(lambda kernels: GpuExecutable(kernels, ordinal))
            self.executables[ordinal] = executable

    def _build_interpreted(self) -> None:
        from sdpa_graph.backends.triton.interpreter import InterpretedExecutable

        if not self.executables:
            self.executables[CPU] = InterpretedExecutable(self.kernels)

    def _build_reference(self) -> None:
        from sdpa_graph.backends.reference import ReferenceExecutable

        gpu = driver.present_device()
        for device in (gpu.ordinal, CPU) if gpu else (CPU,):
            if device not in self.executables:
                self.executables[device] = ReferenceExecutable(self._program, device_name(device))

    def _with_fallback(self, compile_kernels: Callable[[Plan], Compiled]) -> Compiled:
        """Plans again without the Hopper kernels, or with smaller tiles, until one compiles."""
        while True:
            try:
                return compile_kernels(self.kernels)
            except KernelCompileError as error:
                fraction = self._target.tile_fraction
                if isinstance(error, SharedMemoryError) and fraction > _SMALLEST_TILE_FRACTION:
                    self._target = replace(self._target, tile_fraction=fraction * _TILE_SHRINKAGE)
                elif self.kernels.family == "hopper":
                    message = "the Hopper kernels did not compile, so the portable ones are used"
                    warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=1)
                    self._portable = True
                else:
                    raise
            del self.kernels


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


def execution_plans(
    graph: Graph, target: Target, backend: Backend, modes: Sequence[HeurMode]
) -> list[ExecutionPlan]:
    """In the order of `modes`. FALLBACK stands for the portable plan, any other for all plans."""
    from sdpa_graph.passes.pipeline import lower

    program = lower(graph)
    portable = ExecutionPlan(program, target, backend, portable=True)
    if backend is Backend.INTERPRETER or set(modes) == {HeurMode.FALLBACK}:
        return [portable]
    best = ExecutionPlan(program, target, backend, portable=False)
    if best.name != "hopper":
        return [best]
    return [portable, best] if modes[0] is HeurMode.FALLBACK else [best, portable]
