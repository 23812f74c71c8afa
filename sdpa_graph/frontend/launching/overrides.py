"""The dims and strides that one call gives in place of the declared ones."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from sdpa_graph.frontend.arguments import as_ints, wrong_type
from sdpa_graph.nodes.tensor import Shape

Uids: TypeAlias = Iterable[int] | None
Shapes: TypeAlias = Iterable[Iterable[int]] | None
# A uid, a dim and a stride for each tensor.
Overrides: TypeAlias = tuple[tuple[int, Shape, Shape], ...]


def read_overrides(uids: Uids, shapes: Shapes, strides: Shapes) -> Overrides:
    if uids is None and shapes is None and strides is None:
        return ()
    numbers = as_ints(() if uids is None else uids, "override_uids")
    dims, steps = _shapes(shapes, "override_shapes"), _shapes(strides, "override_strides")
    if not len(numbers) == len(dims) == len(steps):
        raise ValueError(
            f"override_uids, override_shapes and override_strides have {len(numbers)}, {len(dims)} "
            f"and {len(steps)} entries, but each needs one for every tensor that is overridden"
        )
    if len(set(numbers)) < len(numbers):
        raise ValueError(f"override_uids names a tensor twice: {list(numbers)}")
    return tuple(zip(numbers, dims, steps, strict=True))


def _shapes(shapes: Any, argument: str) -> list[Shape]:
    if shapes is None:
        return []
    if not isinstance(shapes, Iterable) or isinstance(shapes, str):
        raise wrong_type(argument, "a list with a sequence of integers for each uid", shapes)
    entry = f"each entry of {argument}"
    return [as_ints(shape, entry) for shape in shapes]
