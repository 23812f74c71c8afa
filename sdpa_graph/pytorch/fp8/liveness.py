"""Reads a call's tensors with zeros in their dead rows, which may hold NaN."""

import torch
from torch.distributed import ProcessGroup

from sdpa_graph.frontend.tensor import GraphTensor
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.call import Tensors
from sdpa_graph.pytorch.declarations import Declarations
from sdpa_graph.pytorch.fp8.ranks import Ranks


def locators(tensors: Tensors, ranks: Ranks, sides: tuple[str, ...]) -> Tensors:
    """The tensors that tell `live` which of a call's queries ("q") or keys ("kv") are live."""
    found: Tensors = {}
    for side in sides:
        own = {n: tensors[n] for n in (f"cu_seqlens_{side}", f"seqlens_{side}") if n in tensors}
        if ranks is not None and f"live_{side}" in tensors:
            found[f"is_live_{side}"] = _live_in_shard(tensors, side, ranks.group)
        elif len(own) == 2:  # packed, with gaps between the sequences
            starts, lengths = own.values()
            found[f"is_live_{side}"] = _live_in_pack(tensors[side[0]].shape[2], starts, lengths)
        else:
            found |= own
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
    if (mask := f"is_live_{side}") in given:
        is_live = declarations.input(mask)
    elif (lengths := f"seqlens_{side}") in given:
        column = (dim[0], 1, 1, 1), (*given[lengths].stride, 1, 1, 1)
        is_live = graph.gen_index(x, 2) < declarations.input(lengths, *column)
    elif (packing := f"cu_seqlens_{side}") in given:
        row, starts = graph.gen_index(x, 2), declarations.input(packing)
        is_live = (row >= starts[0]) & (row < starts[-1])
    else:
        return x
    return graph.binary_select(x, 0.0, is_live)


def _live_in_pack(rows: int, starts: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """As (1, 1, rows, 1). With several rows of `lengths`, their packs follow each other."""
    row = torch.arange(rows, device=starts.device)
    # A row that comes before the first sequence or after the last is in one of length 0.
    sequence = torch.searchsorted(starts.contiguous(), row, right=True)
    ends = torch.nn.functional.pad(starts[:-1] + lengths, (1, 1))
    return (row < ends[..., sequence]).reshape(1, 1, -1, 1)


def _live_in_shard(tensors: Tensors, side: str, group: ProcessGroup) -> torch.Tensor:
    """A shard is two chunks of each sequence, and a table has every chunk's length."""
    from sdpa_graph.pytorch.distributed.layout import chunks_of

    table, half = tensors[f"live_{side}"], tensors[side[0]].shape[2] // 2
    lengths = torch.stack([table[chunk] for chunk in chunks_of(group.rank(), group.size())])
    if f"starts_{side}" in tensors:
        return _live_in_pack(half, tensors[f"starts_{side}"], lengths)
    is_live = torch.arange(half, device=table.device) < lengths.T[..., None]
    return is_live.flatten(1)[:, None, :, None]
