"""The ranks of a context-parallel group, which must agree on every amax."""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeAlias

import torch
import torch.distributed as dist

from sdpa_graph.backends.mailbox import postponed
from sdpa_graph.frontend.arguments import wrong_type

if TYPE_CHECKING:  # importing it takes seconds
    from sdpa_graph.pytorch.distributed.ring_attention import RingAttention

Ranks: TypeAlias = "RingAttention | None"


def check_context_parallel(given: object) -> None:
    if given is not None:
        from sdpa_graph.pytorch.distributed import ContextParallel

        if not isinstance(given, ContextParallel):
            raise wrong_type("context_parallel", "a ContextParallel or None", given)


def in_step(ranks: Ranks) -> AbstractContextManager[None]:
    """Once ranks have agreed on a call, none may leave it for a report that its GPU has made."""
    return nullcontext() if ranks is None else postponed()


def largest_of(ranks: Ranks, amaxes: torch.Tensor) -> torch.Tensor:
    """As integers, magnitudes keep their order and NaN comes last. As floats, NaN may be lost."""
    if ranks is None or amaxes.is_meta:
        return amaxes
    amaxes = ranks.marked(amaxes).abs()
    dist.all_reduce(amaxes.view(-1).view(torch.int32), dist.ReduceOp.MAX, ranks.group)
    return amaxes
