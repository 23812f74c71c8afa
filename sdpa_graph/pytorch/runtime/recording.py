"""`sdpa_graph.record`."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.torch_interop import made_current
from sdpa_graph.frontend.planning.targeting import Backend, Targeting
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.pytorch.graphs.declarations import GraphCall
from sdpa_graph.pytorch.graphs.recorded import RecordedGraph


class _Recording:
    def __init__(self, target: str | None) -> None:
        self.graphs: list[PyGraph] = []
        self._named = None if target is None else Targeting.from_arguments(target)
        self._calls: set[GraphCall] = set()
        self._keys: set[int] = set()
        self._lock = threading.Lock()

    def add(self, call: GraphCall) -> None:
        with self._lock:
            if call in self._calls:
                return
            graph = RecordedGraph(call, self._named or _own_targeting(call))
            self._calls.add(call)
            if (key := graph.key()) not in self._keys:  # calls may differ in what no node reads
                self._keys.add(key)
                self.graphs.append(graph)


# Those that are open. They belong to the process, since autograd and DataParallel have threads.
RECORDINGS: list[_Recording] = []


@contextmanager
def record(target: str | None = None) -> Iterator[list[PyGraph]]:
    """Gives a list that gains the `pygraph` of each distinct call in the block, on any thread.

    Calls run as they always do. On meta tensors nothing runs, so `compile()` on each graph fills
    the kernel store with no GPU.

    Args:
        target: The architecture that the graphs are for. The default is that of the call's GPU,
            or else a `pygraph`'s default.
    """
    recording = _Recording(target)
    RECORDINGS.append(recording)
    try:
        yield recording.graphs
    finally:
        RECORDINGS.remove(recording)


def note(call: GraphCall) -> None:
    for recording in tuple(RECORDINGS):
        recording.add(call)


def _own_targeting(call: GraphCall) -> Targeting:
    """A graph may be explained later, while another GPU is the current one."""
    targeting = Targeting.from_arguments(backend=call.backend)
    if call.device == CPU or targeting.requested_backend is not Backend.TRITON:
        return targeting
    with made_current(call.device):
        target = targeting.target()
    return Targeting.from_arguments(target.name, call.backend, target.processors)
