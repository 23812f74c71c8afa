"""Checks what the lengths and the starts of whole sequences hold, and cuts them into chunks."""

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_graph.pytorch.calls.call import Tensors
from sdpa_graph.pytorch.calls.live_rows import Lengths
from sdpa_graph.pytorch.calls.sequences import known_bound
from sdpa_graph.pytorch.distributed.sharding import chunk_sizes
from sdpa_graph.pytorch.ops.requirements import require


class Side(NamedTuple):
    """The queries or the keys. Where a check fails on a GPU, all the lengths are 0."""

    chunk: Lengths
    length: Lengths
    starts: Tensor | None  # of the packed sequences, in either half of a shard
    longest_chunk: int  # a bound on the live rows of one
    validities: list[Tensor]


class _Names(NamedTuple):
    """The arguments that describe a side."""

    operand: str
    starts: str
    live: str
    most: str


_OF_QUERIES = _Names("query", "cu_seqlens", "seqlens_q", "max_seqlen")


def checked_sides(arguments: Mapping[str, Any], tensors: Tensors, ranks: int) -> tuple[Side, Side]:
    """Sides that are described alike have the very same `length`."""
    has_own_starts = arguments["cu_seqlens_kv"] is not None
    has_own_bound = has_own_starts or arguments["max_seqlen_kv"] is not None
    of_keys = _Names(
        "key",
        "cu_seqlens_kv" if has_own_starts else "cu_seqlens",
        "seqlens_kv",
        "max_seqlen_kv" if has_own_bound else "max_seqlen",
    )
    rows, key_rows = tensors["q"].shape[2], tensors["k"].shape[2]
    queries = _checked_side(arguments, _OF_QUERIES, rows, ranks)
    pairs = zip(_OF_QUERIES[1:], of_keys[1:], strict=True)
    same_starts, same_live, same_most = (arguments[a] is arguments[b] for a, b in pairs)
    is_alike = rows == key_rows and same_starts and same_live
    if is_alike and same_most:
        return queries, queries._replace(validities=[])
    keys = _checked_side(arguments, of_keys, key_rows, ranks)
    return queries, keys._replace(length=queries.length) if is_alike else keys


def _checked_side(arguments: Mapping[str, Any], names: _Names, rows: int, ranks: int) -> Side:
    starts, live, most = (arguments[name] for name in names[1:])
    if rows % 2:
        raise ValueError(f"{names.operand} has {rows} tokens, but a shard is two equal chunks")
    half = longest = rows // 2
    if starts is None and live is None:
        return Side(half, rows * ranks, None, longest, [])

    rules: dict[str, Tensor] = {}
    room: Any = rows * ranks
    if starts is not None:
        starts = starts.long()
        room, sizes = starts.diff(), chunk_sizes(starts.diff(), ranks)
        rises = (starts[1:] >= starts[:-1]) & (starts[:1] >= 0)
        rules[f"{names.starts} must not be negative, and must never fall"] = rises.all()
        # A GPU has a kernel for each message, so there it names no size.
        size = f"has {rows} tokens, which " if starts.is_cpu else ""
        rules[
            f"{names.operand} {size}is not a shard of these packed sequences: "
            f"give both shard and attention the {names.starts} of the whole sequences"
        ] = (room <= rows * ranks).all() & (2 * sizes.sum() == rows)
    length = room if live is None else live.long()
    if live is not None:
        limit = "the tokens of all the ranks" if starts is None else "its sequence's length"
        rules[f"{names.live} must be from 0 to {limit}"] = ((length >= 0) & (length <= room)).all()
    if (bound := known_bound(names.most, most)) is not None:
        bound = min(bound, rows * ranks)
        rules[f"{names.most} is less than the length of a sequence"] = (length <= bound).all()
        # Where a sequence ends early, one of its chunks may have all its live rows.
        longest = min(half, -(-bound // (2 * ranks)) if live is None else bound)

    validities = [require(holds, message) for message, holds in rules.items()]
    is_valid = reduce(operator.and_, rules.values())
    length = (length * is_valid).int()
    if starts is None:
        return Side(half, length, None, longest, validities)
    sizes = (sizes * is_valid).int()
    halves = F.pad(sizes.cumsum(0, dtype=torch.int32), (1, 0))
    return Side(sizes, length, halves, longest, validities)
