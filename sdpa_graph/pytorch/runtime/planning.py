"""Builds the graph for a call's layouts, once for each specialization."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar, cast
from weakref import WeakValueDictionary

from sdpa_graph.backends import Executable, Resizable
from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.planning.compilation import Compilation
from sdpa_graph.frontend.planning.specializations import Specializations
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.pygraph import PyGraph, builder_of
from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.graphs.declarations import Declarations, Layout

Settings = TypeVar("Settings", bound=Hashable)
Layouts = Mapping[str, Layout]

# Each lives as long as an executable that uses it. The store on disk has the rest.
_binaries: WeakValueDictionary[str, Binary] = WeakValueDictionary()


class Launch(NamedTuple):
    executable: Executable
    positions: tuple[int, ...]  # in the graph, of each tensor of the call, or -1 if it is not read


class Planner(Generic[Settings]):
    def __init__(self, build: Callable[[Declarations, Settings], None]) -> None:
        self._build = build
        self._specializations: Specializations[Launch] = Specializations()

    def launch(
        self, settings: Settings, layouts: Layouts, integers: Shape, backend: str, device: int
    ) -> Launch:
        if backend == "reference":  # which makes no plan, and needs real numbers
            return self._built(settings, layouts, integers, backend, device)

        def trace(sizes: Sequence[int]) -> Launch:
            rest = iter(sizes[len(integers) :])
            traced = {name: _with_sizes(layout, rest) for name, layout in layouts.items()}
            return self._built(settings, traced, tuple(sizes[: len(integers)]), backend, device)

        types = ((name, x.dtype, len(x.shape), x.alignment) for name, x in layouts.items())
        kind = settings, backend, device, len(integers), *types
        numbers = [*integers, *(n for x in layouts.values() for n in (*x.shape, *x.stride))]
        (executable, positions), value_of = self._specializations.find(kind, numbers, trace)
        return Launch(cast(Resizable, executable).resized(value_of), positions)

    def _built(
        self, settings: Settings, layouts: Layouts, integers: Shape, backend: str, device: int
    ) -> Launch:
        graph = PyGraph("attention", FLOAT, FLOAT, backend=backend)
        declarations = Declarations(graph, layouts, integers)
        self._build(declarations, settings)
        targeting = Targeting.from_arguments(backend=backend)
        executable = Compilation(declarations.finished(), targeting, _binaries).plan.build(device)
        declared, position_of = declarations.declared, builder_of(graph).position_of
        positions = (position_of(declared[name]) if name in declared else -1 for name in layouts)
        return Launch(executable, tuple(positions))


def _with_sizes(layout: Layout, sizes: Iterator[int]) -> Layout:
    rank = len(layout.shape)
    return layout._replace(shape=tuple(islice(sizes, rank)), stride=tuple(islice(sizes, rank)))
