"""Queries that see no key, such as those of left padding.

Eager attention masks with the most negative float, beside which every score is lost. So such a
query weighs all keys alike, the later ones too, where `attention` gives it zeros. That reaches
real results: the last padding token predicts the first word, and a convolution may read it.
"""

from typing import Any

import torch
from torch import Tensor

from sdpa_graph.pytorch.function import attention
from sdpa_graph.pytorch.huggingface.pattern import Pattern


def find_blind_rows(
    pattern: Pattern, sizes: tuple[int, int, int, int], device: torch.device | str, backend: str
) -> Tensor:
    """(batch, queries). One narrow head tells, and needs no (queries, keys) matrix."""
    batch_size, _, q_length, kv_length = sizes
    shapes = ((batch_size, 1, rows, 16) for rows in (q_length, kv_length))
    query, key = (torch.ones(shape, dtype=torch.float32, device=device) for shape in shapes)
    output: Tensor = attention(query, key, key, backend=backend, **pattern.arguments())
    return output[:, 0, :, 0] == 0


def fill_blind_rows(
    output: Tensor,
    blind: Tensor,
    operands: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    options: dict[str, Any],
) -> Tensor:
    """`output` is (batch, heads, queries, dim). `options` are keywords of `attention`."""
    query, key, value = operands
    if output.requires_grad or options["dropout_p"]:
        # The lost scores still get gradients.
        lowest = query.new_full((1, 1), torch.finfo(torch.float32).min, dtype=torch.float32)
        mask = lowest if bias is None else bias + lowest
        filling = attention(
            query, key, value, mask, mask_mod=lambda b, h, i, j: blind[b, i], **options
        )
    else:
        groups = query.shape[1] // value.shape[1]
        filling = value.mean(2, keepdim=True).repeat_interleave(groups, 1).to(output.dtype)
    return torch.where(blind[:, None, :, None], filling, output)
