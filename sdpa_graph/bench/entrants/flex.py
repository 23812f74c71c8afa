"""FlexAttention, compiled for each shape. Its block mask is made beforehand, and is not timed."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from sdpa_graph.backends import torch_private
from sdpa_graph.bench.data import mods
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants.adapter import Launch, Setting, Tensors, with_autograd
from sdpa_graph.bench.rows.problem import Pass, Row

_BLOCK = 128
_MOST_SHAPES = 256


def settings(row: Row) -> list[Setting]:
    if row.problem.head_size > 256:  # where the default of three stages does not fit
        return [{"fwd_num_stages": 2, "fwd_num_warps": warps} for warps in (4, 8)]
    # With a table's gradient, the default of three stages overflows Hopper's shared memory.
    is_crowded = row.problem.relative_bias and row.problem.head_size > 64
    return [{"bwd_num_stages": 2} if is_crowded else {}]


def bind(inputs: Inputs, timed: Pass, **kernel_options: Any) -> Launch:
    p, block_mask = inputs.problem, _block_mask(inputs)
    options = {"scale": p.scale, "enable_gqa": p.heads != p.kv_heads, "block_mask": block_mask}

    def forward(t: Tensors) -> Tensor:
        operands = t["q"], t["k"], t["v"], mods.score_mod(p, t)
        return _compiled()(*operands, **options, kernel_options=kernel_options or None)

    return with_autograd(inputs, timed, forward)


@cache
def _compiled() -> Callable[..., Tensor]:
    torch_private.dynamo_config.recompile_limit = _MOST_SHAPES
    torch_private.functorch_config.donated_buffer = False  # or backward could run only once
    torch_private.inductor_config.compile_threads = 1  # the other cores have rows of their own
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False, fullgraph=True)
    return compiled


def _block_mask(inputs: Inputs) -> BlockMask | None:
    """A row of blocks at a time: `create_block_mask` holds every score at once."""
    p = inputs.problem
    if not (keep := mods.mask_mod(p, inputs.tensors)):
        return None
    queries, keys = max(p.query_lengths), max(p.key_lengths)
    b, h, i, j = mods.indices(*map(range, (p.batch, p.heads, queries, keys)), device=inputs.device)

    def visible_by_block(rows: Tensor) -> Tensor:
        by_key = F.pad(keep(b, h, rows, j).sum(2, dtype=torch.int32), (0, -keys % _BLOCK))
        return by_key.unflatten(-1, (-1, _BLOCK)).sum(-1)  # type: ignore[no-any-return]

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        return blocks.sum(-1).int(), blocks.int().argsort(descending=True, stable=True).int()

    counts = torch.stack([*map(visible_by_block, i.split(_BLOCK, 2))], 2)
    is_full = counts == _BLOCK**2
    lists = *listed((counts > 0) & ~is_full), *listed(is_full)
    return BlockMask.from_kv_blocks(*lists, _BLOCK, keep, (queries, keys))
