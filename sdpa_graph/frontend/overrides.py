"""The dims and strides that one call gives in place of the declared ones."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from sdpa_graph.frontend.arguments import as_ints, wrong_type
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.tensor import Shape

Uids: TypeAlias = Iterable[int] | None
Layouts: TypeAlias = Iterable[Iterable[int]] | None


class Override(NamedTuple):
    uid: int
    dim: Shape
    stride: Shape


def read_overrides(uids: Uids, shapes: Layouts, strides: Layouts) -> tuple[Override, ...]:
    numbers = as_ints(() if uids is None else uids, "override_uids")
    dims, steps = _layouts(shapes, "override_shapes"), _layouts(strides, "override_strides")
    if not len(numbers) == len(dims) == len(steps):
        raise ValueError(
            f"override_uids, override_shapes and override_strides have {len(numbers)}, {len(dims)} "
            f"and {len(steps)} entries, but each needs one for every tensor that is overridden"
        )
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"override_uids names a tensor twice: {list(numbers)}")
    return tuple(map(Override, numbers, dims, steps))


def _layouts(layouts: Any, argument: str) -> list[Shape]:
    if layouts is None:
        return []
    if not isinstance(layouts, Iterable) or isinstance(layouts, str):
        raise wrong_type(argument, "a list with a sequence of integers for each uid", layouts)
    return [as_ints(layout, f"each entry of {argument}") for layout in layouts]


def overridden(declared: Graph, inferred: Graph, overrides: Iterable[Override]) -> Graph:
    """What was left to be inferred is inferred again, from the new dims."""
    positions = {tensor.uid: position for position, tensor in enumerate(inferred.tensors)}
    tensors = list(declared.tensors)
    for uid, dim, stride in overrides:
        if uid not in positions:
            raise ValueError(f"override_uids has {uid}, which is the uid of no tensor")
        tensor = tensors[positions[uid]]
        # A ragged tensor is often given with the three strides of its (tokens, heads, features).
        tensors[positions[uid]] = replace(
            tensor, dim=dim, stride=stride if len(stride) == len(dim) else tensor.stride
        )
    return replace(declared, tensors=tuple(tensors))
