"""Plans a graph once for a whole family of shapes, by tracing its sizes through the passes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from sdpa_graph.backends import Executable, Resizable
from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.plans import execution_plans
from sdpa_graph.frontend.pygraph import PyGraph
from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.sizes import Tape
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.declarations import Declarations, Layout

Settings = TypeVar("Settings", bound=Hashable)
Layouts = Mapping[str, Layout]

_MAX_KINDS, _MAX_FAMILIES_OF_A_KIND = 512, 64
_binaries: dict[str, Binary] = {}


class Launch(NamedTuple):
    executable: Executable
    positions: tuple[int, ...]  # in the graph, of each tensor of the call, or -1 if it is not read


@dataclass(frozen=True)
class _Family:
    tape: Tape
    executable: Resizable
    positions: tuple[int, ...]


class Families(Generic[Settings]):
    """Not thread-safe."""

    def __init__(self, build: Callable[[Declarations, Settings], None]) -> None:
        self._build = build
        self._by_kind: dict[Hashable, list[_Family]] = defaultdict(list)

    def launch(
        self, settings: Settings, layouts: Layouts, integers: Shape, backend: str, device: int
    ) -> Launch:
        if backend == "reference":  # which makes no plan, and needs real numbers
            return self._built(settings, layouts, integers, backend, device)
        types = ((name, x.dtype, len(x.shape), x.alignment) for name, x in layouts.items())
        families = self._by_kind[settings, backend, device, len(integers), *types]
        numbers = [*integers, *(n for x in layouts.values() for n in (*x.shape, *x.stride))]
        for rank, family in enumerate(families):
            if value_of := family.tape.replay(numbers):
                families.insert(0, families.pop(rank))  # the next shape is likely to be near
                return Launch(family.executable.resized(value_of), family.positions)

        tape = Tape(numbers)
        symbols = iter(tape.inputs)
        integers = tuple(islice(symbols, len(integers)))
        layouts = {name: _with_sizes(layout, symbols) for name, layout in layouts.items()}
        executable, positions = launch = self._built(settings, layouts, integers, backend, device)
        assert isinstance(executable, Resizable)
        families.insert(0, _Family(tape, executable, positions))
        del families[_MAX_FAMILIES_OF_A_KIND:]
        if len(self._by_kind) > _MAX_KINDS:
            del self._by_kind[next(iter(self._by_kind))]
        return launch

    def _built(
        self, settings: Settings, layouts: Layouts, integers: Shape, backend: str, device: int
    ) -> Launch:
        graph = PyGraph("attention", FLOAT, FLOAT, backend=backend)
        declarations = Declarations(graph, layouts, integers)
        self._build(declarations, settings)
        graph.validate()
        target, runner = graph._targeting.target(), graph._targeting.backend()
        plan, *_ = execution_plans(graph._declared(), target, runner, [HeurMode.A], _binaries)
        plan.build(device)
        declared = declarations.declared
        positions = (declared[name]._position if name in declared else -1 for name in layouts)
        return Launch(plan.executables[device], tuple(positions))


def _with_sizes(layout: Layout, sizes: Iterator[int]) -> Layout:
    rank = len(layout.shape)
    return layout._replace(shape=tuple(islice(sizes, rank)), stride=tuple(islice(sizes, rank)))
