"""Has calls on CPU tensors take a GPU's way: plans for sm_90, the kernel store, and launches."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass

from sdpa_graph.backends import driver, store
from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.torch_interop import allocator
from sdpa_graph.backends.triton import compiler, launcher
from sdpa_graph.pytorch.ops import launches
from sdpa_graph.pytorch.runtime import cache, planning, recording, replay

STREAM = 77


@dataclass
class _Binary:
    key: str
    shared_bytes: int = 0
    tensor_memory_columns: int = 0


class FakeGpu:
    """Kernels have their real keys, and are neither compiled nor run."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.stored, self.compiled, self.launched, self.threads = {}, [], [], set()
        monkeypatch.setattr(store, "read", self.stored.get)
        monkeypatch.setattr(compiler, "_compile", self._compile)
        monkeypatch.setattr(driver, "present_device", lambda: None)

    def _compile(self, key, stage, _request):
        self.compiled.append(stage.name)
        return self.stored.setdefault(key, _Binary(key))

    def plug_in(self, processors=132):
        """With no plans in memory, as in a new process."""
        patch, gpu = self._monkeypatch.setattr, self
        describe, planners = cache.CachedGraph.describe, {}

        class Executable:
            workspace_bytes = 0

            def __init__(self, plan, _ordinal, known):
                gpu.threads.add(threading.current_thread())
                compiler.compile_plan(plan, known)

            def resized(self, _value_of):
                return self

            def run(self, addresses, _workspace, stream):
                gpu.launched.append((addresses, stream))

        def on_gpu(graph, *arguments):
            return describe(graph, *arguments)._replace(backend="triton", device=0)

        def plan(graph, call, on_compile=None):
            return planners.setdefault(graph, planning.Planner()).launch(call, on_compile)

        cache.LAUNCHES.clear()
        patch(driver, "present_device", lambda: driver.Device(0, "sm_90", processors))
        patch(launcher, "GpuExecutable", Executable)
        patch(cache.CachedGraph, "describe", on_gpu)
        patch(cache.CachedGraph, "plan", plan)
        patch(planning, "_binaries", {})
        patch(planning, "current_raw_stream", lambda _: STREAM)
        patch(recording, "made_current", nullcontext)
        patch(launches, "_reads_lengths", lambda _: False)
        for module in (cache, replay):
            patch(module, "allocator", lambda _: allocator(CPU))
