"""FlexAttention's BlockMask as a plain `mask_mod`, which looks its blocks up in a table."""

from collections.abc import Callable
from typing import Any

import torch

from sdpa_graph.pytorch.symbolic import presently

_PARTIAL, _FULL = 1, 2


def is_block_mask(mask_mod: object) -> bool:
    """By its attributes, because its module takes seconds to import."""
    return mask_mod is not None and not callable(mask_mod) and hasattr(mask_mod, "kv_num_blocks")


def as_function(mask_mod: Any, queries: int, keys: int) -> Any:
    """Anything but a BlockMask is returned as it is."""
    if not is_block_mask(mask_mod):
        return mask_mod
    height, width = mask_mod.BLOCK_SIZE
    own_queries, own_keys = mask_mod.seq_lengths
    covered = mask_mod.kv_num_blocks.shape[-1] * height
    if presently(own_queries != queries) or presently(own_keys != keys) or covered < own_queries:
        raise ValueError(
            f"mask_mod is a BlockMask for {min(own_queries, covered)} queries and {own_keys} keys, "
            f"but there are {queries} and {keys}: make one for these, or set its seq_lengths"
        )
    kinds, function = _kinds(mask_mod, (own_keys + width - 1) // width), mask_mod.mask_mod
    return _looking_up(kinds, height, width, function)


def _kinds(blocks: Any, columns: int) -> torch.Tensor:
    """(batch, heads, rows, columns + 1). The last column takes what the lists do not count."""
    kinds: torch.Tensor = blocks.kv_indices.new_zeros(
        (*blocks.kv_num_blocks.shape, columns + 1), dtype=torch.uint8
    )
    for kind, counts, indices in (
        (_PARTIAL, blocks.kv_num_blocks, blocks.kv_indices),
        (_FULL, blocks.full_kv_num_blocks, blocks.full_kv_indices),
    ):
        if counts is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            places = torch.where(is_listed & (indices >= 0), indices.clamp(max=columns), columns)
            kinds = kinds.scatter(-1, places.long(), kind)
    if kinds.dim() > 4:
        raise ValueError(f"mask_mod is a BlockMask with {kinds.dim()} axes, and may have 4")
    return kinds[(None,) * (4 - kinds.dim())]


def _looking_up(
    kinds: torch.Tensor, height: int, width: int, function: Callable[..., Any]
) -> Callable[..., Any]:
    def block_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        # As in FlexAttention, fewer batches or heads repeat. A traced divisor is not compiled in.
        at = [
            0 if n == 1 else x % x.new_full((), n)
            for x, n in ((b, len(kinds)), (h, kinds.shape[1]))
        ]
        kind = kinds[at[0], at[1], q_idx // height, kv_idx // width]
        return (kind != 0) & ((kind > _PARTIAL) | function(b, h, q_idx, kv_idx))

    return block_mask
