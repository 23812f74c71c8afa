"""Which tokens a rank holds.

With n ranks a sequence is cut into 2n chunks, and rank r holds chunks r and 2n - 1 - r. Under a
causal mask an early chunk has little work and a late one much, so every rank has the same sum.

Packed sequences are each padded to a multiple of 2n and cut by themselves. A rank holds the early
chunks of all the sequences, and then their late chunks. Either way, a shard is two equal halves.
"""

from typing import Any

import torch
from torch import Tensor

from sdpa_graph.pytorch.distributed.ring import Ring


def chunks_of(rank: int, ranks: int) -> tuple[int, int]:
    return rank, 2 * ranks - 1 - rank


def chunk_sizes(lengths: Tensor, ranks: int) -> Tensor:
    return (lengths + (2 * ranks - 1)) // (2 * ranks)


def shard(tensor: Tensor, dim: int, cu_seqlens: Tensor | None, rank: int, ranks: int) -> Tensor:
    length = tensor.shape[dim]
    if cu_seqlens is None:
        if length % (2 * ranks):
            raise ValueError(
                f"tensor has {length} elements along dim {dim}, which {ranks} ranks cannot hold "
                f"as {2 * ranks} equal chunks; pad it to {length + -length % (2 * ranks)}, and "
                "give attention the true lengths as seqlens_q and seqlens_kv"
            )
        size = length // (2 * ranks)
        return torch.cat([tensor.narrow(dim, n * size, size) for n in chunks_of(rank, ranks)], dim)

    offsets = on_host(cu_seqlens)
    if offsets[-1] > length:
        raise ValueError(
            f"cu_seqlens ends at {int(offsets[-1])}, but tensor has {length} elements "
            f"along dim {dim}"
        )
    tokens, is_live = (x.to(tensor.device) for x in _packed_tokens(offsets, rank, ranks))
    is_live = is_live.view(-1, *[1] * (tensor.ndim - 1 - dim))
    return tensor.index_select(dim, tokens).where(is_live, tensor.new_zeros(()))


def unshard(tensor: Tensor, dim: int, offsets: Tensor | None, ring: Ring) -> Tensor:
    """`offsets` is `on_host(cu_seqlens)`."""
    length = tensor.shape[dim]
    if offsets is None:
        if length % 2:
            raise ValueError(
                f"tensor has {length} elements along dim {dim}, but a shard is two equal chunks"
            )
        chunks = _gathered(tensor, dim, ring).tensor_split(2 * ring.size, dim)
        return torch.cat([*chunks[::2], *chunks[::-2]], dim)

    lengths = offsets.diff().tolist()  # as Python's integers, which do not wrap
    if (expected := 2 * sum(-(-n // (2 * ring.size)) for n in lengths)) != length:
        raise ValueError(
            f"tensor has {length} elements along dim {dim}, but a shard of these cu_seqlens "
            f"has {expected}"
        )
    shards = [_packed_tokens(offsets, rank, ring.size) for rank in range(ring.size)]
    tokens, is_live = map(torch.cat, zip(*shards, strict=True))
    places = is_live.nonzero().flatten()[tokens[is_live].argsort()]
    return _gathered(tensor, dim, ring).index_select(dim, places.to(tensor.device))


def _gathered(tensor: Tensor, dim: int, ring: Ring) -> Tensor:
    return _Gather.apply(tensor, dim, ring)  # type: ignore[no-any-return, no-untyped-call]


class _Gather(torch.autograd.Function):
    """The result is the same on every rank, and so its gradient is taken to be."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, dim: int, ring: Ring) -> Tensor:
        ctx.own = (dim, ring.rank * tensor.shape[dim], tensor.shape[dim])
        return torch.cat(ring.gather(tensor), dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.narrow(*ctx.own), None, None


def _packed_tokens(offsets: Tensor, rank: int, ranks: int) -> tuple[Tensor, Tensor]:
    """The token in each row of a shard, and whether there is one. Padding names token 0."""
    lengths = offsets.diff()
    sizes = chunk_sizes(lengths, ranks)
    sequence = torch.repeat_interleave(sizes)
    row = torch.arange(len(sequence), device="cpu") - (sizes.cumsum(0) - sizes)[sequence]
    positions = torch.stack([chunk * sizes[sequence] + row for chunk in chunks_of(rank, ranks)])
    is_live = positions < lengths[sequence]
    return (offsets[sequence] + positions).where(is_live, 0).flatten(), is_live.flatten()


def on_host(cu_seqlens: Tensor) -> Tensor:
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        found = cu_seqlens.dtype if isinstance(cu_seqlens, Tensor) else type(cu_seqlens).__name__
        raise TypeError(f"cu_seqlens must be an int32 or int64 tensor, not {found}")
    offsets = cu_seqlens.to("cpu", torch.int64)
    if (
        offsets.ndim != 1
        or not len(offsets)
        or offsets[0] != 0
        or (offsets[1:] < offsets[:-1]).any()
    ):
        raise ValueError(
            f"cu_seqlens must be one row that starts at 0 and never falls, not {offsets}"
        )
    return offsets
