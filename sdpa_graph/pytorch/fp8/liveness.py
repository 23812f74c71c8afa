"""Reads a call's tensors with zeros in their dead rows, which may hold NaN."""

from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.nodes.enums import ReductionMode
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.call import Tensors
from sdpa_graph.pytorch.declarations import Declarations
from sdpa_graph.pytorch.fp8.ranks import Ranks, live_rows


def locators(tensors: Tensors, ranks: Ranks, sides: tuple[str, ...]) -> Tensors:
    """The tensors that tell `live` which of a call's queries ("q") or keys ("kv") are live."""
    names = (f"{kind}_{side}" for kind in ("seqlens", "cu_seqlens") for side in sides)
    found = {name: tensors[name] for name in names if name in tensors}
    for side in sides:
        if ranks is not None and f"live_{side}" in tensors:
            found[f"is_live_{side}"] = live_rows(ranks, tensors, side)
    return {name: x for name, x in found.items() if x.numel()}


def four_axes(declarations: Declarations, name: str) -> tuple[Shape, Shape]:
    """(dim, stride) of a tensor that has a row, or one number, for each query or each key."""
    layout = declarations.layouts[name]
    batch, heads, rows, features = (*layout.shape, 1)[:4]
    return (batch, int(heads), rows, int(features)), (*layout.stride, 1)[:4]


def live(declarations: Declarations, name: str) -> GraphTensor:
    graph, given = declarations.graph, declarations.layouts
    dim, stride = four_axes(declarations, name)
    x, side = declarations.input(name, dim, stride), "kv" if name in ("k", "v") else "q"
    if f"is_live_{side}" in given:
        return graph.binary_select(x, 0.0, declarations.input(f"is_live_{side}"))
    lengths, starts = f"seqlens_{side}", f"cu_seqlens_{side}"
    if lengths not in given and starts not in given:
        return x

    row = graph.gen_index(x, 2)
    if starts not in given:
        is_live = row < _per_sequence(declarations, lengths, dim[0])
    elif lengths not in given:
        is_live = (row >= declarations.input(starts)[0]) & (row < declarations.input(starts)[-1])
    else:  # packed, with gaps between the sequences
        (count,) = given[lengths].shape
        row = graph.gen_index(graph.slice(x, [slice(1), slice(1), slice(None), slice(1)]), 2)
        offset = row - _per_sequence(declarations, starts, count)
        is_inside = (offset >= 0) & (offset < _per_sequence(declarations, lengths, count))
        is_live = graph.reduction(is_inside, ReductionMode.MAX).set_dim((1, 1, dim[2], 1)) > 0
    return graph.binary_select(x, 0.0, is_live)


def _per_sequence(declarations: Declarations, name: str, count: int) -> GraphTensor:
    (step,) = declarations.layouts[name].stride
    return declarations.input(name, (count, 1, 1, 1), (step, 1, 1, 1))
