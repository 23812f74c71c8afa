"""Packed batches, as sequence numbers and as prefix sums."""

from dataclasses import replace

import torch
from torch import Tensor

from sdpa_graph.pytorch.calls.checks import INTEGERS, check_tensor, wrong_shape
from sdpa_graph.pytorch.huggingface.pattern import Packing, Pattern
from sdpa_graph.pytorch.ops.requirements import require


def packing_of(sequence_ids: Tensor) -> Packing:
    """From (batch, length) sequence numbers. This waits for the device, so no layer calls it."""
    starts = torch.ones_like(sequence_ids, dtype=torch.bool)
    starts[:, 1:] = sequence_ids[:, 1:] != sequence_ids[:, :-1]
    offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
    longest = int(offsets.diff().max())
    return Packing(offsets, offsets, longest, longest)


def require_cover(packing: Packing, query: Tensor, key: Tensor) -> Tensor:
    """1, or NaN on a GPU if the caller's lengths are not those of the layer's tokens."""
    factor: Tensor = require(
        _covers("cu_seq_lens_q", packing.cu_seqlens, query)
        & _covers("cu_seq_lens_k", packing.cu_seqlens_kv, key),
        'attn_implementation="sdpa_graph" needs cu_seq_lens_q and cu_seq_lens_k to rise from 0 to '
        "the number of queries and of keys in the batch, in every layer that attends to text",
    )
    return factor


def _covers(name: str, starts: Tensor, tokens: Tensor) -> Tensor:
    check_tensor(name, starts, INTEGERS, tokens.device)
    if starts.ndim != 1 or starts.shape[0] == 0:
        raise wrong_shape(name, starts, "must be (sequences + 1,)")
    total = tokens.shape[0] * tokens.shape[2]
    return (starts[0] == 0) & (starts[-1] == total) & (starts[:-1] <= starts[1:]).all()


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
