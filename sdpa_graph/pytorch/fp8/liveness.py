"""Reads a call's tensors with zeros in their dead rows, which may hold NaN."""

import math

import torch
from torch.distributed import ProcessGroup

from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.pytorch.calls.call import Call, Tensors
from sdpa_graph.pytorch.calls.live_rows import Lengths, rows_between, seen_keys
from sdpa_graph.pytorch.fp8.ranks import Ranks
from sdpa_graph.pytorch.graphs.declarations import Declarations


def locators(call: Call, ranks: Ranks, sides: tuple[str, ...]) -> Tensors:
    """The tensors that tell `live` which of a call's queries ("q") or keys ("kv") are live."""
    found: Tensors = {}
    for side in sides:
        found |= _locators(call, side) if ranks is None else _in_shard(call, side, ranks.group)
    return {name: x for name, x in found.items() if x.numel()}


def four_axes(declarations: Declarations, name: str) -> tuple[Shape, Shape]:
    """(dim, stride) of a tensor that has a row, or one number, for each query or each key."""
    layout = declarations.given[name]
    batch, heads, rows, features = (*layout.shape, 1)[:4]
    return (batch, int(heads), rows, int(features)), (*layout.stride, 1)[:4]


def live(declarations: Declarations, name: str) -> GraphTensor:
    graph, given = declarations.graph, declarations.given
    dim, stride = four_axes(declarations, name)
    x, side = declarations.input(name, dim, stride), "kv" if name in ("k", "v") else "q"
    if (mask := f"is_live_{side}") in given:
        x = graph.binary_select(x, 0.0, declarations.input(mask))
    elif (packing := f"cu_seqlens_{side}") in given:
        row, starts = graph.gen_index(x, 2), declarations.input(packing)
        x = graph.binary_select(x, 0.0, (row >= starts[0]) & (row < starts[-1]))
    if (name_of_lengths := f"seqlens_{side}") in given:
        column = (dim[0], 1, 1, 1), (*given[name_of_lengths].stride, 1, 1, 1)
        lengths = declarations.input(name_of_lengths, *column)
        x = graph.binary_select(x, 0.0, graph.gen_index(x, 2) < lengths)
        # A bad length would let dead rows into a scale that all the sequences share.
        fits = (lengths >= 0) & (lengths <= declarations.scalar(f"rows_of_{name}", dim[2]))
        x = graph.binary_select(x, math.nan, fits)
    return x


def _locators(call: Call, side: str) -> Tensors:
    """A mask is made only for what the kernel cannot tell from one tensor."""
    tensors, rows = call.tensors, call.tensors[side[0]].shape[2]
    own = {n: tensors[n] for n in (f"cu_seqlens_{side}", f"seqlens_{side}") if n in tensors}
    starts = tensors.get(f"cu_seqlens_{side}")
    if side == "kv" and (seen := _seen_keys(call)) is not None:
        return {"is_live_kv": rows_between(*seen, rows, starts)} | (own if starts is None else {})
    if len(own) == 2:  # packed, with gaps between the sequences
        return {f"is_live_{side}": rows_between(0, own[f"seqlens_{side}"], rows, starts)}
    return own


def _seen_keys(call: Call) -> tuple[torch.Tensor, torch.Tensor] | None:
    tensors, options, _ = call
    given = [tensors.get(f"seqlens_{x}", tensors.get(f"cu_seqlens_{x}")) for x in ("q", "kv")]
    if given[0] is not None and given[0] is given[1]:
        return None
    return seen_keys(options, _lengths(tensors, "q"), _lengths(tensors, "kv"), tensors["k"].device)


def _lengths(tensors: Tensors, side: str) -> Lengths:
    if (lengths := tensors.get(f"seqlens_{side}")) is not None:
        return lengths
    starts = tensors.get(f"cu_seqlens_{side}")
    return tensors[side[0]].shape[2] if starts is None else starts.diff()


def _in_shard(call: Call, side: str, group: ProcessGroup) -> Tensors:
    """A shard is two chunks of each sequence, and a table has every chunk's length.

    The keys that no query sees are zeros already.
    """
    from sdpa_graph.pytorch.distributed.sharding import chunks_of

    if (table := call.tensors.get(f"live_{side}")) is None:
        return {}
    half, starts = call.tensors[side[0]].shape[2] // 2, call.tensors.get(f"starts_{side}")
    lengths = torch.stack([table[chunk] for chunk in chunks_of(group.rank(), group.size())])
    return {f"is_live_{side}": rows_between(0, lengths, half, starts)}
