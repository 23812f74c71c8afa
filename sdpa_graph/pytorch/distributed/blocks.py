"""The blocks of the scores that a rank computes at each step, and the plain call for each."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_graph.nodes.int8_attention import KEY_BLOCK
from sdpa_graph.pytorch.calls.call import OF_KEYS, OF_QUERIES, Call, Tensors, has_int8_scores
from sdpa_graph.pytorch.calls.options import EXTRA_KEYS
from sdpa_graph.pytorch.distributed.positions import ORIGINS
from sdpa_graph.pytorch.distributed.sharding import chunks_of

_BOTH = range(2)


class Block(NamedTuple):
    """Some halves of this rank's queries, against some halves of the keys of rank `source`."""

    rows: range
    columns: range
    source: int
    # If so, it has each of its queries' own keys. Every query is in one such block, with its sink.
    is_diagonal: bool


def halves_of(tensor: Tensor, halves: range) -> Tensor:
    size = tensor.shape[2] // 2
    return tensor.narrow(2, halves.start * size, len(halves) * size)


def keys_of(call: Call) -> Tensors:
    """What goes round the ring."""
    return {name: call.tensors[name] for name in OF_KEYS if name in call.tensors}


class Blocks:
    def __init__(self, call: Call, rank: int, ranks: int) -> None:
        self._call, self._rank, self._ranks = call, rank, ranks
        self._is_packed = "starts_q" in call.tensors
        # Halves go together where nothing needs to know that they are not neighbours.
        knows_places = {"live_q", "live_kv", "mask"} & call.tensors.keys()
        # The second half starts a block of descales, however short the first half's last one is.
        has_seam = has_int8_scores(call.tensors) and call.tensors["k"].shape[2] // 2 % KEY_BLOCK
        self._may_join = not knows_places and not call.options.mods and not has_seam

    def at(self, step: int) -> list[Block]:
        """Those that are not wholly hidden, while the keys from `step` ranks back are here."""
        source = (self._rank - step) % self._ranks
        own, other = (chunks_of(rank, self._ranks) for rank in (self._rank, source))
        pairs = [
            (row, column)
            for row, column in product(_BOTH, _BOTH)
            if own[row] == other[column] or not self._is_hidden(own[row], other[column])
        ]
        if self._may_join and pairs:
            # They fill a rectangle, or at step 0 a triangle, which is causal as it lies in a shard.
            rows, columns = (range(min(x), max(x) + 1) for x in zip(*pairs, strict=True))
            return [Block(rows, columns, source, step == 0)]
        return [
            Block(
                _BOTH[row : row + 1], _BOTH[column : column + 1], source, own[row] == other[column]
            )
            for row, column in pairs
        ]

    def halves(self) -> list[Call]:
        """This rank's own chunks, each with no band, which would hide keys that others see."""
        keys, dtype = keys_of(self._call), self._call.options.dtype
        own = (Block(half, half, self._rank, False) for half in (_BOTH[:1], _BOTH[1:]))
        return [self.call(block, keys, dtype) for block in own]

    def call(self, block: Block, keys: Tensors, dtype: torch.dtype) -> Call:
        """`keys` are the source's shards. The results will have `dtype`."""
        whole, options, integers = self._call
        tensors = whole | {name: halves_of(x, block.columns) for name, x in keys.items()}
        tensors |= {
            name: halves_of(whole[name], block.rows) for name in OF_QUERIES if name in whole
        }
        tensors.pop("seen_kv", None)
        chunks = self._first_chunks(block)
        for side, chunk in chunks.items():
            if f"starts_{side}" in whole:
                tensors[f"cu_seqlens_{side}"] = tensors.pop(f"starts_{side}")
            if f"live_{side}" in whole:
                tensors[f"seqlens_{side}"] = tensors.pop(f"live_{side}")[chunk]
            if options.mods:
                tensors[ORIGINS[side]] = whole[ORIGINS[side]][chunk]
        if "mask" in whole:
            tensors["mask"] = self.of_mask(whole["mask"], block)
        if "seed" in whole:  # the indices repeat from block to block, and a mask must not
            tensors["seed"] = whole["seed"] + (chunks["q"] * 2 * self._ranks + chunks["kv"])
        if not block.is_diagonal:
            tensors = {name: x for name, x in tensors.items() if name not in EXTRA_KEYS}
        right = options.right if block.is_diagonal and not options.mods else None
        options = options._replace(dtype=dtype, left=None, right=right, return_lse=False)
        if has_int8_scores(whole):  # which give no log-sum-exp unless they are asked
            options = options._replace(
                return_lse=True, is_partial=True, omits_row_terms=not block.is_diagonal
            )
        return Call(tensors, options, integers)

    def of_mask(self, mask: Tensor, block: Block) -> Tensor:
        """A block's part of the mask or of its gradient."""
        for dim, (side, chunk) in enumerate(self._first_chunks(block).items(), 2):
            size = self._call.tensors[side[0]].shape[2] // 2
            if mask.shape[dim] == 2 * self._ranks * size:
                mask = mask.narrow(dim, chunk * size, size)
            elif mask.shape[dim] > 1:
                mask = halves_of(mask, block.rows)
        return mask

    def _first_chunks(self, block: Block) -> dict[str, int]:
        return {
            "q": chunks_of(self._rank, self._ranks)[block.rows.start],
            "kv": chunks_of(block.source, self._ranks)[block.columns.start],
        }

    def _is_hidden(self, query_chunk: int, key_chunk: int) -> bool:
        left, right = self._call.options.left, self._call.options.right
        distances = [
            distance
            for queries, keys in self._extreme_sizes()
            for distance in (
                key_chunk * keys - ((query_chunk + 1) * queries - 1),
                (key_chunk + 1) * keys - 1 - query_chunk * queries,
            )
        ]
        is_ahead = right is not None and min(distances) > right
        return is_ahead or (left is not None and max(distances) < -left)

    def _extreme_sizes(self) -> Iterator[tuple[int, int]]:
        """Of a chunk of queries and one of keys. Distances are linear in them."""
        tensors: Tensors = self._call.tensors
        if self._is_packed:  # a band is then known only where the two are equal
            yield from ((size, size) for size in (1, max(1, *self._call.integers[:2])))
        else:
            yield max(1, tensors["q"].shape[2] // 2), max(1, tensors["k"].shape[2] // 2)
