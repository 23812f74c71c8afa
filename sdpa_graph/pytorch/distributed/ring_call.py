"""Turns the arguments of `ContextParallel.attention` into the `Call` that a ring runs.

It holds this rank's "q", "k" and "v", and differs from a plain call in these:

- "live_q" and "live_kv" are tables, (chunks, batch), of how many rows of each chunk are live.
- "starts_q" and "starts_kv" say where each packed sequence starts in either half of a shard.
  `integers` bounds the chunks' lengths, and not the sequences'.
- "seen_kv", where the band leaves keys that no query sees, has where the others start and stop in
  this rank's chunks, as (bounds, chunks, batch or 1). The bounds may lie outside their chunk.
- "mask" has the keys of the whole sequence, and its queries or only this rank's.
- If there are mods, they also apply the band and ALiBi. The first two captured tensors are then
  tables of where each chunk lies in its sequence, and a block reads one row of each.
- `left` and `right` are what the host knows of the band, with any shift of the diagonal folded in.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from sdpa_graph.nodes.tensor import VECTOR_BYTES
from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.arguments import prepare
from sdpa_graph.pytorch.calls.call import Call, Tensors, captured_name
from sdpa_graph.pytorch.calls.checks import FLOATS, check_tensor, is_causal_bias, is_dtensor
from sdpa_graph.pytorch.calls.live_rows import rows_between, seen_keys
from sdpa_graph.pytorch.calls.options import PER_HEAD, SCORE_OPTIONS, Options
from sdpa_graph.pytorch.calls.shapes import Form, fitted_per_score
from sdpa_graph.pytorch.distributed.alibi import standard_slopes
from sdpa_graph.pytorch.distributed.lengths import Side, checked_sides
from sdpa_graph.pytorch.distributed.positions import Positions
from sdpa_graph.pytorch.distributed.sharding import chunks_of


def ring_call(
    arguments: Mapping[str, Any], rank: int, ranks: int
) -> tuple[Call, Form, list[Tensor]]:
    """`arguments` has all those of `prepare`. The list has what `require` gave for the lengths."""
    _refuse_unsupported(arguments)
    mask, score_mod, mask_mod = (arguments[x] for x in ("attn_mask", "score_mod", "mask_mod"))
    whole_only = dict.fromkeys(("attn_mask", "score_mod", "mask_mod"))
    (tensors, options, _), form = prepare({**arguments, **whole_only})
    q, starts = tensors["q"], tensors.get("cu_seqlens_q")
    batch, is_packed = len(q) if starts is None else len(starts) - 1, starts is not None
    has_equal_chunks = not is_packed or starts is tensors["cu_seqlens_kv"]

    if mask is not None:
        tensors["mask"] = _checked_mask(mask, tensors, form, ranks)
    mask_mod = tracing.as_function(mask_mod, ranks * q.shape[2], ranks * tensors["k"].shape[2])
    queries, keys = checked_sides(arguments, tensors, ranks)
    for side, lengths in (("q", queries), ("kv", keys)):
        _cut(tensors, side, lengths, batch, ranks)
    _clear_unseen_keys(tensors, options, queries, keys, chunks_of(rank, ranks))
    is_shifted = options.bottom_right and keys.length is not queries.length
    shift = keys.length - queries.length if is_shifted else 0
    integers: tuple[int, ...] = (queries.longest_chunk, keys.longest_chunk) if is_packed else (0, 0)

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
        masks_band_only = mask_mod is None and (options.left, options.right) != (None, None)
        options = options._replace(mods=program, masks_band_only=masks_band_only)
        integers = *integers, *numbers
    call = Call(tensors, _for_host(options, int(shift) if knows_band else None), integers)
    return call, form, queries.validities + keys.validities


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
    if tracing.is_block_mask(arguments["mask_mod"]) and arguments["cu_seqlens"] is not None:
        raise ValueError("mask_mod cannot be a BlockMask with cu_seqlens: pass a function")
    for option in SCORE_OPTIONS:  # a block takes its part of the mask, and the others whole
        is_divisible = option.extent is PER_HEAD or option.name == "mask"
        if arguments[option.argument] is not None and not is_divisible:
            raise NotImplementedError(f"{option.argument} cannot go with context parallel")
    for name, argument in arguments.items():
        if is_dtensor(argument):
            raise TypeError(f"{name} is a DTensor, but context parallel takes its to_local()")


def _checked_mask(mask: Tensor, tensors: Tensors, form: Form, ranks: int) -> Tensor:
    batch, heads, queries, _ = tensors["q"].shape
    check_tensor("attn_mask", mask, (torch.bool, *FLOATS), tensors["q"].device)
    is_sharded = mask.ndim > 1 and mask.shape[-2] == queries
    rows, columns = queries if is_sharded else ranks * queries, ranks * tensors["k"].shape[2]
    return fitted_per_score("attn_mask", mask, (batch, heads, rows, columns), form)


def _cut(tensors: Tensors, side: str, lengths: Side, batch: int, ranks: int) -> None:
    """Replaces what `tensors` says of a side's sequences by the same of their chunks."""
    tensors.pop(f"cu_seqlens_{side}", None)
    tensors.pop(f"seqlens_{side}", None)
    if lengths.starts is not None:
        tensors[f"starts_{side}"] = lengths.starts
    if isinstance(lengths.length, Tensor):
        left_over = lengths.length - _origins(lengths, ranks, lengths.length.device)
        tensors[f"live_{side}"] = _table(left_over.clamp(min=0).clamp(max=lengths.chunk), batch)


def _clear_unseen_keys(
    tensors: Tensors, options: Options, queries: Side, keys: Side, chunks: tuple[int, int]
) -> None:
    """They may hold NaN, and a block knows the band only as a mask, which would not stop it."""
    seen = seen_keys(options, queries.length, keys.length, tensors["k"].device)
    if seen is not None:
        first, stop = (torch.stack([x - chunk * keys.chunk for chunk in chunks]) for x in seen)
        is_seen = rows_between(first, stop, tensors["k"].shape[2] // 2, keys.starts)
        tensors |= {name: tensors[name].where(is_seen, 0) for name in "kv"}
        tensors["seen_kv"] = torch.stack([first, stop])


def _origins(side: Side, ranks: int, device: torch.device) -> Tensor:
    return torch.arange(2 * ranks, dtype=torch.int32, device=device)[:, None] * side.chunk


def _table(entries: Tensor, batch: int) -> Tensor:
    """Every row is aligned alike, so that one kernel reads them all."""
    width = batch + -batch % (VECTOR_BYTES // entries.element_size())
    return entries.new_empty((len(entries), width))[:, :batch].copy_(entries)


def _slopes(tensors: Tensors, batch: int) -> Tensor:
    q, given = tensors["q"], tensors.pop("slopes", None)
    slopes = standard_slopes(q.shape[1], q.device) if given is None else given.float()
    return slopes.expand(batch, q.shape[1])
