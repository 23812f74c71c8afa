"""The ranks of a context-parallel group, which must agree on every amax."""

from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist

from sdpa_graph.frontend.arguments import wrong_type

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
