"""Plans and builds a graph for the shapes that a call gives in place of the declared ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import compress
from typing import NamedTuple, TypeAlias, cast

from sdpa_graph.backends import Executable, Resizable
from sdpa_graph.frontend.families import Families
from sdpa_graph.frontend.overrides import Overrides
from sdpa_graph.frontend.plans import ExecutionPlan
from sdpa_graph.frontend.signature import Signature
from sdpa_graph.frontend.targeting import Backend
from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.frontend.verdicts import raise_problems
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Shape, Tensor
from sdpa_graph.passes.infer import infer

_Gapped: TypeAlias = tuple[int | None, ...]
_Pattern: TypeAlias = tuple[tuple[int, _Gapped, _Gapped], ...]

_MAX_SHAPES = 256


class Sized(NamedTuple):
    """A plan at one set of shapes."""

    signature: Signature
    executables: Mapping[int, Executable]  # by device
    workspace_bytes: int


class Reshaper:
    def __init__(self, declared: Graph, views: Sequence[GraphTensor], target_name: str) -> None:
        self._declared, self._inferred = declared, infer(declared)
        self._positions = {tensor.uid: at for at, tensor in enumerate(self._inferred.tensors)}
        self._views, self._target_name = views, target_name
        self._families: Families[Sized] = Families()
        self.sized = lru_cache(_MAX_SHAPES)(self._sized)

    def _sized(self, plan: ExecutionPlan, overrides: Overrides, devices: Shape) -> Sized | None:
        """`plan`'s choices at other shapes, built for `devices`. None if they change nothing."""
        if not self._changes_anything(overrides):
            return None
        if plan.backend is Backend.REFERENCE:  # which makes no plan, and needs real numbers
            return self._built(plan, overrides, devices)

        def trace(sizes: Sequence[int]) -> Sized:
            self._validated(overrides)  # so that an error is found, and worded, on plain numbers
            return self._built(plan, _filled(pattern, iter(sizes)), devices)

        pattern, numbers = self._split(overrides)
        family, value_of = self._families.find((plan, devices, pattern), numbers, trace)
        executables = cast(Mapping[int, Resizable], family.executables)
        return Sized(
            family.signature.resized(value_of),
            {device: each.resized(value_of) for device, each in executables.items()},
            value_of(family.workspace_bytes),
        )

    def _split(self, overrides: Overrides) -> tuple[_Pattern, list[int]]:
        """The overrides with a gap for each number that is to be traced, and those numbers.

        One that equals the declared one, as a head size does, is not worth tracing. Nor are 0 and
        1, which the passes look up in sets, where no tape sees it.
        """
        numbers: list[int] = []

        def gapped(given: Shape, declared: Shape) -> _Gapped:
            gaps = [n > 1 and (n,) != declared[axis : axis + 1] for axis, n in enumerate(given)]
            numbers.extend(compress(given, gaps))
            return tuple(None if is_gap else n for n, is_gap in zip(given, gaps, strict=True))

        pattern = []
        for uid, dim, stride in overrides:
            tensor = self._inferred.tensors[self._positions[uid]]
            pattern.append((uid, gapped(dim, tensor.dim), gapped(stride, tensor.stride)))
        return tuple(pattern), numbers

    def _validated(self, overrides: Overrides) -> Graph:
        """What was left to be inferred is inferred again, from the new dims."""
        tensors = list(self._declared.tensors)
        for uid, dim, stride in overrides:
            tensor = tensors[self._positions[uid]]
            tensors[self._positions[uid]] = replace(
                tensor, dim=dim, stride=_stride(tensor, dim, stride)
            )
        graph = replace(self._declared, tensors=tuple(tensors))
        raise_problems(graph, self._target_name)
        return graph

    def _built(self, plan: ExecutionPlan, overrides: Overrides, devices: Shape) -> Sized:
        graph = self._validated(overrides)
        reshaped = plan.reshaped(graph)
        for device in devices:
            reshaped.build(device)
        signature = Signature(infer(graph), self._views)
        return Sized(signature, reshaped.executables, reshaped.workspace_bytes)

    def _changes_anything(self, overrides: Overrides) -> bool:
        changes = False
        for uid, dim, stride in overrides:
            if uid not in self._positions:
                raise ValueError(f"override_uids has {uid}, which is the uid of no tensor")
            tensor = self._declared.tensors[self._positions[uid]]
            changes |= (tensor.dim, tensor.stride) != (dim, _stride(tensor, dim, stride))
        return changes


def _stride(declared: Tensor, dim: Shape, stride: Shape) -> Shape:
    """A ragged tensor is often given with the three strides of its (tokens, heads, features)."""
    return stride if len(stride) == len(dim) else declared.stride


def _filled(pattern: _Pattern, sizes: Iterator[int]) -> Overrides:
    def filled(numbers: _Gapped) -> Shape:
        return tuple(next(sizes) if n is None else n for n in numbers)

    return tuple((uid, filled(dim), filled(stride)) for uid, dim, stride in pattern)
