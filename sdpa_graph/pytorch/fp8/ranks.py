"""What quantising needs to know when a sequence is spread over several ranks."""

from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist

from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.pytorch.call import Tensors

if TYPE_CHECKING:  # importing it takes seconds
    from sdpa_graph.pytorch.distributed import ContextParallel

Ranks: TypeAlias = "ContextParallel | None"


def check_ranks(ranks: object) -> None:
    if ranks is not None:
        from sdpa_graph.pytorch.distributed import ContextParallel

        if not isinstance(ranks, ContextParallel):
            raise wrong_type("context_parallel", "a ContextParallel or None", ranks)


def largest_of(ranks: Ranks, amaxes: torch.Tensor) -> torch.Tensor:
    """As integers, magnitudes keep their order and NaN comes last. As floats, NaN may be lost."""
    if ranks is None:
        return amaxes
    amaxes = amaxes.abs()
    dist.all_reduce(amaxes.view(-1).view(torch.int32), dist.ReduceOp.MAX, ranks.group)
    return amaxes


def live_rows(ranks: "ContextParallel", tensors: Tensors, side: str) -> torch.Tensor:
    """Whether each row of this rank's shard holds a token, as (batch or 1, 1, rows, 1)."""
    from sdpa_graph.pytorch.distributed.layout import chunks_of

    table, starts = tensors[f"live_{side}"], tensors.get(f"starts_{side}")
    chunks = chunks_of(ranks.group.rank(), ranks.group.size())
    lengths = torch.stack([table[chunk] for chunk in chunks])
    row = torch.arange(tensors[side[0]].shape[2] // 2, device=table.device)
    if starts is None:
        return (row < lengths.T[..., None]).flatten(1)[:, None, :, None]
    sequence = torch.searchsorted(starts[1:-1], row, right=True)
    return (row - starts[sequence] < lengths[:, sequence]).reshape(1, 1, -1, 1)
