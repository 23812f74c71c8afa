"""Turns the arguments of `ContextParallel.attention` into the `Call` that a ring runs.

It holds this rank's "q", "k" and "v", and differs from a plain call in these:

- "live_q" and "live_kv" are tables, (chunks, batch), of how many rows of each chunk are live.
- "starts_q" and "starts_kv" say where each packed sequence starts in either half of a shard.
  `integers` bounds the chunks' lengths, and not the sequences'.
- "mask" has the keys of the whole sequence, and its queries or only this rank's.
- If there are mods, they also apply the band and ALiBi. The first two captured tensors are then
  tables of where each chunk lies in its sequence, and a block reads one row of each.
- `left` and `right` are what the host knows of the band, with any shift of the diagonal folded in.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.arguments import prepare
from sdpa_graph.pytorch.call import Call, Options, Tensors, captured_name
from sdpa_graph.pytorch.checks import FLOATS, check_tensor, is_causal_bias, is_dtensor
from sdpa_graph.pytorch.distributed.alibi import standard_slopes
from sdpa_graph.pytorch.distributed.layout import chunk_sizes
from sdpa_graph.pytorch.distributed.positions import Positions
from sdpa_graph.pytorch.shapes import Form, four_axis_mask


class _Side(NamedTuple):
    """The queries or the keys. A number holds for every sequence."""

    chunk: Tensor | int
    length: Tensor | int


def ring_call(arguments: Mapping[str, Any], ranks: int) -> tuple[Call, Form]:
    """`arguments` has all those of `prepare`."""
    _refuse_unsupported(arguments)
    mask, score_mod, mask_mod = (arguments[x] for x in ("attn_mask", "score_mod", "mask_mod"))
    whole_only = dict.fromkeys(("attn_mask", "score_mod", "mask_mod"))
    (tensors, options, _), form = prepare(**{**arguments, **whole_only})
    q, starts = tensors["q"], tensors.get("cu_seqlens_q")
    batch, is_packed = len(q) if starts is None else len(starts) - 1, starts is not None
    has_equal_chunks = not is_packed or starts is tensors["cu_seqlens_kv"]
    has_equal_lengths = is_packed and has_equal_chunks
    has_equal_lengths &= tensors.get("seqlens_q") is tensors.get("seqlens_kv")

    if mask is not None:
        tensors["mask"] = _checked_mask(mask, tensors, form, ranks)
    queries, keys = (_cut(tensors, side, batch, ranks) for side in ("q", "kv"))
    shift = keys.length - queries.length if options.bottom_right and not has_equal_lengths else 0
    integers = _longest_chunks(arguments, tensors, ranks) if is_packed else (0, 0)

    # Without positions, a block can only be whole, hidden, or causal along its own diagonal.
    knows_band = has_equal_chunks and isinstance(shift, int)
    is_aligned = knows_band and shift == 0 and q.shape[2] == tensors["k"].shape[2]
    is_causal = options.right == 0 and is_aligned
    is_simple = options.left is None and (options.right is None or is_causal) and not options.alibi
    if not (is_simple and score_mod is None and mask_mod is None) and batch * q.numel() > 0:
        slopes = _slopes(tensors, batch) if options.alibi else None
        origins = [_table(_origins(x, ranks, q.device), batch) for x in (queries, keys)]
        positions = Positions(origins[0][0], origins[1][0], shift)
        program, captured, numbers = tracing.trace(
            positions.score_mod(score_mod, slopes), positions.mask_mod(mask_mod, options), q.device
        )
        tensors |= {captured_name(n): x for n, x in enumerate([*origins, *captured[2:]])}
        options, integers = options._replace(mods=program), (*integers, *numbers)
    return Call(tensors, _for_host(options, int(shift) if knows_band else None), integers), form


def _for_host(options: Options, shift: int | None) -> Options:
    """With the band only as far as it lets the host skip blocks. None is a shift it cannot know."""
    left = None if options.left is None or shift is None else options.left - shift
    right = None if options.right is None or shift is None else options.right + shift
    return options._replace(left=left, right=right, bottom_right=False, alibi=False)


def _refuse_unsupported(arguments: Mapping[str, Any]) -> None:
    if arguments["page_table"] is not None:
        raise NotImplementedError(
            "page_table cannot go with context parallel: attend to each rank's pages with "
            "return_lse=True, and merge the results with merge_attention"
        )
    if is_causal_bias(arguments["attn_mask"]):
        raise NotImplementedError(
            "attn_mask cannot be a CausalBias with context parallel: pass is_causal and alignment"
        )
    if arguments["attn_mask"] is not None and arguments["cu_seqlens"] is not None:
        raise ValueError("attn_mask cannot go with cu_seqlens: use mask_mod or score_mod")
    for name, argument in arguments.items():
        if is_dtensor(argument):
            raise TypeError(f"{name} is a DTensor, but context parallel takes its to_local()")


def _checked_mask(mask: Tensor, tensors: Tensors, form: Form, ranks: int) -> Tensor:
    batch, heads, queries, _ = tensors["q"].shape
    check_tensor("attn_mask", mask, (torch.bool, *FLOATS), tensors["q"].device)
    is_sharded = mask.ndim > 1 and mask.shape[-2] == queries
    rows, columns = queries if is_sharded else ranks * queries, ranks * tensors["k"].shape[2]
    return four_axis_mask(mask, form, (batch, heads, rows, columns))


def _cut(tensors: Tensors, side: str, batch: int, ranks: int) -> _Side:
    """Replaces what `tensors` says of a side's sequences by the same of their chunks."""
    name, rows = "query" if side == "q" else "key", tensors[side[0]].shape[2]
    if rows % 2:
        raise ValueError(f"{name} has {rows} tokens, but a shard is two equal chunks")
    result = _Side(rows // 2, rows * ranks)
    if (starts := tensors.pop(f"cu_seqlens_{side}", None)) is not None:
        lengths = starts.diff().int()
        result = _Side(sizes := chunk_sizes(lengths, ranks), lengths)
        tensors[f"starts_{side}"] = F.pad(sizes.cumsum(0, dtype=torch.int32), (1, 0))
        _check_packed_rows(name, rows, 2 * tensors[f"starts_{side}"][-1])
    if (live := tensors.pop(f"seqlens_{side}", None)) is not None:
        result = result._replace(length=live.int())
    if isinstance(result.length, Tensor):
        left_over = result.length - _origins(result, ranks, result.length.device)
        tensors[f"live_{side}"] = _table(left_over.clamp(min=0).clamp(max=result.chunk), batch)
    return result


def _check_packed_rows(name: str, rows: int, expected: Tensor) -> None:
    message = (
        f"{name} has {rows} tokens, which is not a shard of these packed sequences: "
        "give both shard and attention the cu_seqlens of the whole sequences"
    )
    if not expected.is_cpu:
        torch._assert_async(expected == rows, message)  # reading it would wait for the GPU
    elif expected != rows:
        raise ValueError(message)


def _longest_chunks(arguments: Mapping[str, Any], tensors: Tensors, ranks: int) -> tuple[int, ...]:
    most_queries, most_keys = arguments["max_seqlen"], arguments["max_seqlen_kv"]
    if most_keys is None and arguments["cu_seqlens_kv"] is None:
        most_keys = most_queries
    halves = (tensors[name].shape[2] // 2 for name in "qk")
    return tuple(
        half if most is None else min(half, -(-most // (2 * ranks)))
        for half, most in zip(halves, (most_queries, most_keys), strict=True)
    )


def _origins(side: _Side, ranks: int, device: torch.device) -> Tensor:
    return torch.arange(2 * ranks, dtype=torch.int32, device=device)[:, None] * side.chunk


def _table(entries: Tensor, batch: int) -> Tensor:
    """Every row is aligned alike, so that one kernel reads them all."""
    width = batch + -batch % (VECTOR_BYTES // entries.element_size())
    return entries.new_empty((len(entries), width))[:, :batch].copy_(entries)


def _slopes(tensors: Tensors, batch: int) -> Tensor:
    q, given = tensors["q"], tensors.pop("slopes", None)
    slopes = standard_slopes(q.shape[1], q.device) if given is None else given.float()
    return slopes.expand(batch, q.shape[1])
