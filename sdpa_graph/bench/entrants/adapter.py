"""What the race asks of a library's module, and what those modules share."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.rows.problem import Pass, Row

Tensors = Mapping[str, Tensor]
Setting = dict[str, Any]


@dataclass(frozen=True)
class Launch:
    """`run` gives O or the gradients, laid out as the inputs are. A CUDA graph will capture it."""

    run: Callable[[], Tensors]
    graphs: Sequence[Any] = ()  # of sdpa_graph, that it launches


class Adapter(Protocol):
    def settings(self, row: Row) -> list[Setting]:
        """Those worth trying. The fastest that is right is raced."""

    def bind(self, inputs: Inputs, timed: Pass, **setting: Any) -> Launch:
        """Does all that need not be timed. To refuse, this or the launch raises."""


def with_autograd(inputs: Inputs, timed: Pass, forward: Callable[[Tensors], Tensor]) -> Launch:
    """`forward` gives O from the inputs' tensors."""
    if timed == Pass.FORWARD:
        return Launch(lambda: {"o": forward(inputs.tensors)})
    leaves = {name: inputs.tensors[name].detach().requires_grad_() for name in inputs.learned}
    tensors = inputs.tensors | leaves
    saved = forward(tensors) if timed == Pass.BACKWARD else None

    def run() -> Tensors:
        o = forward(tensors) if saved is None else saved
        gradients = torch.autograd.grad(
            o, [*leaves.values()], tensors["dO"], retain_graph=o is saved
        )
        results = {f"d{name}": x for name, x in zip(leaves, gradients, strict=True)}
        return results if o is saved else {"o": o.detach(), **results}

    return Launch(run)


def tokens_first(x: Tensor, is_packed: bool) -> Tensor:
    """From (batch, heads, rows, features) to FlashAttention's axes."""
    # Indexing would do for `squeeze`, but its gradient is a copy.
    return x.transpose(1, 2).squeeze(0) if is_packed else x.transpose(1, 2)


def heads_first(x: Tensor) -> Tensor:
    return (x if x.dim() == 4 else x.unsqueeze(0)).transpose(1, 2)


def varlen_arguments(inputs: Inputs) -> dict[str, Any]:
    """For `flash_attn_varlen_func`, of FlashAttention 3 or 4."""
    p, tensors = inputs.problem, inputs.tensors
    packs_keys = p.packed and not p.page_size
    return {
        "cu_seqlens_q": tensors["starts_q"] if p.packed else None,
        "cu_seqlens_k": tensors["starts_kv"] if packs_keys else None,
        "seqused_q": None if p.packed or isinstance(p.queries, int) else tensors["seq_len_q"],
        "seqused_k": None if packs_keys else tensors["seq_len_kv"],
        "max_seqlen_q": max(p.query_lengths),
        "max_seqlen_k": max(p.key_lengths),
    }
