"""Plans and builds a graph for the shapes that a call gives in place of the declared ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, TypeAlias, cast

from sdpa_graph.backends import Executable, Resizable
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.launching.overrides import Overrides
from sdpa_graph.frontend.launching.signature import Signature
from sdpa_graph.frontend.planning.compilation import Compilation
from sdpa_graph.frontend.planning.plans import ExecutionPlan
from sdpa_graph.frontend.planning.specializations import Specializations
from sdpa_graph.frontend.planning.targeting import Backend
from sdpa_graph.frontend.planning.verdicts import raise_problems
from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import MatmulNode
from sdpa_graph.nodes.targets import MAX_FEATURES
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.passes.infer import infer

_Gapped: TypeAlias = tuple[int | None, ...]
_Pattern: TypeAlias = tuple[tuple[int, _Gapped, _Gapped], ...]

_MAX_SHAPES = 256


class Sized(NamedTuple):
    """A plan at one set of shapes."""

    signature: Signature
    executables: Mapping[int, Executable]  # by device
    workspace_bytes: int


class OverriddenPlans:
    def __init__(self, compilation: Compilation, views: Sequence[GraphTensor]) -> None:
        self._declared, self._inferred = compilation.declared, compilation.inferred
        self._positions = {tensor.uid: at for at, tensor in enumerate(self._inferred.tensors)}
        self._views, self._target_name = views, compilation.targeting.target_name()
        self._specializations: Specializations[Sized] = Specializations()
        self.sized = lru_cache(_MAX_SHAPES)(self._sized)

    def _sized(self, plan: ExecutionPlan, overrides: Overrides, devices: Shape) -> Sized | None:
        """`plan`'s choices at other shapes, built for `devices`. None if they change nothing."""
        graph = self._overridden(overrides)
        if graph.tensors == self._declared.tensors:
            return None
        if plan.backend is Backend.REFERENCE:  # which makes no plan, and needs real numbers
            return self._built(plan, graph, devices)

        def trace(sizes: Sequence[int]) -> Sized:
            raise_problems(graph, self._target_name)  # so that errors come from plain numbers
            return self._built(plan, self._overridden(_filled(pattern, iter(sizes))), devices)

        pattern, numbers = self._split(overrides, infer(graph))
        traced, value_of = self._specializations.find((plan, devices, pattern), numbers, trace)
        executables = {
            device: cast(Resizable, executable).resized(value_of)
            for device, executable in traced.executables.items()
        }
        needs = [x.workspace_bytes for x in executables.values()]
        workspace_bytes = max(needs) if needs else value_of(traced.workspace_bytes)  # not yet built
        return Sized(traced.signature.resized(value_of), executables, workspace_bytes)

    def _overridden(self, overrides: Overrides) -> Graph:
        """What was left to be inferred is inferred again, from the new dims."""
        tensors = list(self._declared.tensors)
        for uid, dim, stride in overrides:
            if uid not in self._positions:
                raise ValueError(f"override_uids has {uid}, which is the uid of no tensor")
            tensor = tensors[self._positions[uid]]
            # A ragged tensor is often given with the strides of its (tokens, heads, features).
            tensors[self._positions[uid]] = replace(
                tensor, dim=dim, stride=stride if len(stride) == len(dim) else tensor.stride
            )
        return replace(self._declared, tensors=tuple(tensors))

    def _split(self, overrides: Overrides, inferred: Graph) -> tuple[_Pattern, list[int]]:
        """The overrides with a gap for each number that is to be traced, and those numbers.

        Those stay plain that are as declared, or that kernels are written for. So do 0 and 1,
        which the passes look up in sets, where no tape sees it.
        """
        pairs = zip(_compiled_sizes(inferred), _compiled_sizes(self._inferred), strict=True)
        plain = {0, 1, *(size for sizes, declared in pairs if sizes != declared for size in sizes)}
        numbers: list[int] = []

        def gapped(given: Shape, declared: Shape) -> _Gapped:
            gaps = [not (n in plain or n in declared[at : at + 1]) for at, n in enumerate(given)]
            numbers.extend(compress(given, gaps))
            return tuple(None if is_gap else n for n, is_gap in zip(given, gaps, strict=True))

        pattern = []
        for uid, dim, stride in overrides:
            tensor = self._inferred.tensors[self._positions[uid]]
            pattern.append((uid, gapped(dim, tensor.dim), gapped(stride, tensor.stride)))
        return tuple(pattern), numbers

    def _built(self, plan: ExecutionPlan, graph: Graph, devices: Shape) -> Sized:
        raise_problems(graph, self._target_name)
        reshaped = plan.reshaped(graph)
        for device in devices:
            reshaped.build(device)
        signature = Signature(infer(graph), self._views)
        return Sized(signature, reshaped.executables, reshaped.workspace_bytes)


def _compiled_sizes(graph: Graph) -> Iterator[Shape]:
    """Head counts, page sizes and possible head sizes. Fusion takes a traced size for a length."""
    for node in graph.nodes:
        if isinstance(node, AttentionNode):
            for port in "qkv":
                dim = graph.tensors[node.inputs[port]].dim
                yield dim[1:] if node.is_paged(port) else dim[1::2]
        elif isinstance(node, MatmulNode):
            columns = (graph.tensors[node.inputs[port]].dim[-1:] for port in "AB")
            yield from (size if size <= (MAX_FEATURES,) else () for size in columns)


def _filled(pattern: _Pattern, sizes: Iterator[int]) -> Overrides:
    def filled(numbers: _Gapped) -> Shape:
        return tuple(next(sizes) if n is None else n for n in numbers)

    return tuple((uid, filled(dim), filled(stride)) for uid, dim, stride in pattern)
