"""Which kernels are loaded on each GPU, and when one may be unloaded.

A kernel is retired once no executable holds it, and is unloaded once every stream that it was
launched on has been seen idle since. One that a CUDA graph captured stays for good.
"""

import threading
import weakref
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import TypeAlias

from sdpa_graph.backends.devices import current_stream
from sdpa_graph.backends.driver import PER_THREAD_STREAM, driver

# A context and a stream, since the default stream is another one in each context.
Queue: TypeAlias = tuple[int | None, int]

_MAX_RECENT_KERNELS = 256


@dataclass(eq=False)
class _Module:
    handle: int
    queues: set[Queue] = field(default_factory=set)  # where its kernel may still be running
    is_pinned: bool = False


@dataclass(frozen=True, eq=False)
class LoadedKernel:
    """It stays loaded for at least as long as this lives."""

    function: int
    module: _Module


class Residence:
    """Each method needs a context of the GPU to be current."""

    def __init__(self, ordinal: int) -> None:
        self._ordinal = ordinal
        self._lock = threading.Lock()
        # The garbage collector adds to this at any moment, and so can take no lock.
        self._newly_retired: deque[_Module] = deque()
        self._retired: list[_Module] = []
        # A GPU loads a kernel once, however many graphs and shapes use it.
        self.load = lru_cache(_MAX_RECENT_KERNELS)(self._load)

    def _load(self, image: bytes, name: str, shared_bytes: int) -> LoadedKernel:
        # Unloading may make the driver wait. So may loading, which no launch does.
        if not driver().is_capturing(current_stream(self._ordinal)):
            self._unload_finished()
        handle, function = driver().load(self._ordinal, image, name, shared_bytes)
        kernel = LoadedKernel(function, _Module(handle))
        weakref.finalize(kernel, self._newly_retired.append, kernel.module)
        return kernel

    def note_launch(self, kernels: Iterable[LoadedKernel], queue: Queue) -> None:
        """Must come before the kernels' first launch on `queue`, and before any that is captured.

        Only now is the stream known to exist and not to be capturing, so now it is asked.
        """
        _, stream = queue
        # Nothing tells when a graph is replayed, or when another thread's own stream is idle.
        is_untraceable = stream == PER_THREAD_STREAM or driver().is_capturing(stream)
        for kernel in kernels:
            kernel.module.queues.add(queue)
            kernel.module.is_pinned |= is_untraceable
        if not is_untraceable:
            with self._lock:
                waiting = [module for module in self._all_retired() if queue in module.queues]
                if waiting and driver().is_idle(stream):
                    for module in waiting:
                        module.queues.remove(queue)

    def _unload_finished(self) -> None:
        with self._lock:
            finished = [module for module in self._all_retired() if not module.queues]
            self._retired = [module for module in self._retired if module.queues]
        for module in finished:
            driver().unload(module.handle)

    def _all_retired(self) -> list[_Module]:
        while self._newly_retired:
            if not (module := self._newly_retired.popleft()).is_pinned:
                self._retired.append(module)
        return self._retired


residence_of = cache(Residence)
