"""Packed batches, as sequence numbers and as prefix sums."""

from dataclasses import replace

import torch
from torch import Tensor

from sdpa_graph.pytorch.huggingface.pattern import Packing, Pattern


def packing_of(sequence_ids: Tensor) -> Packing:
    """From (batch, length) sequence numbers. This waits for the device, so no layer calls it."""
    starts = torch.ones_like(sequence_ids, dtype=torch.bool)
    starts[:, 1:] = sequence_ids[:, 1:] != sequence_ids[:, :-1]
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
    longest = int(offsets.diff().max())
    return Packing(offsets, offsets, longest, longest)


def with_packing(pattern: Pattern, packing: Packing | None, query: Tensor, key: Tensor) -> Pattern:
    """Adds the caller's packing, and leaves the pattern in a form that `attention` can run."""
    packings = [each for each in (pattern.packing, packing) if each is not None]
    if not packings:
        return pattern
    if pattern.mask is None and pattern.rule is None and pattern.seqlens_kv is None:
        return replace(pattern, packing=packings[-1])

    # The other parts count from the start of a row, so the rows must stay as they are.
    batch_size, length = query.shape[0], query.shape[2]
    if key.shape[2] != length:
        raise ValueError(
            f"cu_seq_lens_q cannot be combined with a mask, a position bias or a static cache "
            f"where {length} queries meet {key.shape[2]} keys"
        )
    tokens = torch.arange(batch_size * length, device=query.device).view(batch_size, length)
    of_query = torch.bucketize(tokens, packings[-1].cu_seqlens, right=True, out_int32=True)
    of_key = torch.bucketize(tokens, packings[-1].cu_seqlens_kv, right=True, out_int32=True)
    unpacked = replace(pattern, packing=None)
    return unpacked.restricted_by(lambda b, h, i, j: of_query[b, i] == of_key[b, j])
