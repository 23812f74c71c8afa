"""Plans a graph once for each specialization, and gives a launch for any call of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast
from weakref import WeakValueDictionary

from sdpa_graph.backends import Executable, Resizable
from sdpa_graph.backends.devices import CPU
from sdpa_graph.backends.store import Binary
from sdpa_graph.backends.torch_private import current_raw_stream
from sdpa_graph.backends.triton.compiler import is_stored
from sdpa_graph.frontend.planning.compilation import Compilation
from sdpa_graph.frontend.planning.specializations import Specializations
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.pytorch.graphs.declarations import GraphCall
from sdpa_graph.pytorch.runtime.recording import RECORDINGS, note

OnCompile = Callable[[], object] | None
_Built = tuple[Executable, tuple[int, ...], tuple[int, ...]]

# Each lives as long as an executable that uses it. The store on disk has the rest.
_binaries: WeakValueDictionary[str, Binary] = WeakValueDictionary()


class Launch(NamedTuple):
    """A graph's kernels, for tensors whose metadata is known. Every call ends in `run`."""

    executable: Executable
    positions: tuple[int, ...]  # in the graph, of each tensor of the call, or -1 if it is not read
    outputs: tuple[int, ...]  # the positions that it writes
    call: GraphCall

    def run(self, addresses: Mapping[int, int], workspace: int, stream: int) -> None:
        """`addresses` are by position."""
        if RECORDINGS:
            note(self.call)
        self.executable.run(addresses, workspace, stream)


def stream_of(device: int) -> int:
    """The current one."""
    return 0 if device == CPU else current_raw_stream(device)


class Planner:
    """For the calls of one graph. The call's device must be the current one."""

    def __init__(self) -> None:
        self._specializations: Specializations[_Built] = Specializations()

    def launch(self, call: GraphCall, on_compile: OnCompile = None) -> Launch:
        """`on_compile` is called just before, if some kernel is not in the store."""
        if call.backend == "reference":  # which makes no plan, and needs real numbers
            return Launch(*_built(call, call.sizes()), call)
        (executable, positions, outputs), value_of = self._specializations.find(
            call.without_sizes(), call.sizes(), lambda sizes: _built(call, sizes, on_compile)
        )
        return Launch(cast(Resizable, executable).resized(value_of), positions, outputs, call)


def _built(call: GraphCall, sizes: Sequence[int], on_compile: OnCompile = None) -> _Built:
    declarations, targeting = call.declare(sizes), Targeting.from_arguments(backend=call.backend)
    graph = declarations.finished()
    plan = Compilation(graph, targeting, _binaries).plan
    if on_compile and call.backend == "triton" and not is_stored(plan.kernels):
        on_compile()
    positions = tuple(map(declarations.position, declarations.given))
    return plan.build(call.device), positions, graph.outputs
