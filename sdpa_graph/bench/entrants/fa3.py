"""FlashAttention-3, as the `fa3-fwd` wheel builds it: forward, with no pages and no windows."""

from typing import Any

import fa3_fwd_interface as fa3
import torch

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants import adapter
from sdpa_graph.bench.rows.problem import Pass, Row


def settings(row: Row) -> list[adapter.Setting]:
    """0 splits lets it choose how many."""
    p = row.problem
    splits = (1, 0) if p.is_decoding else (1,)
    packings = (False, True) if p.heads != p.kv_heads else (None,)
    return [{"num_splits": n, "pack_gqa": pack} for n in splits for pack in packings]


def bind(inputs: Inputs, timed: Pass, **options: Any) -> adapter.Launch:
    p = inputs.problem
    operands = [adapter.tokens_first(inputs.tensors[port], p.packed) for port in "qkv"]
    options |= {"softmax_scale": p.scale, "causal": p.causal, "softcap": p.softcap}
    for port in "qkv" * p.fp8:
        descale = torch.full((p.batch, p.kv_heads), 1 / inputs.scales[port], device=inputs.device)
        options[f"{port}_descale"] = descale
    attend = fa3.flash_attn_func
    if p.needs_lengths:
        attend, options = fa3.flash_attn_varlen_func, options | adapter.varlen_arguments(inputs)
    return adapter.Launch(lambda: {"o": adapter.heads_first(attend(*operands, **options))})
