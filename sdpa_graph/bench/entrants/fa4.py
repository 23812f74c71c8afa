"""FlashAttention-4. Each setting is a kernel to compile, so only those that can pay are tried."""

from typing import Any

from flash_attn.cute import flash_attn_func, flash_attn_varlen_func
from torch import Tensor

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants import adapter
from sdpa_graph.bench.rows.problem import Pass, Row


def settings(row: Row) -> list[adapter.Setting]:
    """0 splits lets it choose how many. By default it packs a group's heads into one tile."""
    p = row.problem
    if p.is_decoding:  # its own choice does not see one long sequence among short ones
        return [{"num_splits": n} for n in (1, 0, *[32] * p.is_uneven)]
    is_grouped = p.heads != p.kv_heads and row.timed == Pass.FORWARD
    return [{}, {"pack_gqa": False}] if is_grouped else [{}]


def bind(inputs: Inputs, timed: Pass, **options: Any) -> adapter.Launch:
    p = inputs.problem
    options |= {"softmax_scale": p.scale, "causal": p.causal, "softcap": p.softcap}
    options["deterministic"] = p.deterministic
    if p.window:
        options["window_size"] = p.window - 1, 0
    attend = flash_attn_func
    if p.needs_lengths:
        attend, options = flash_attn_varlen_func, options | adapter.varlen_arguments(inputs)
        options["page_table"] = inputs.tensors.get("page_table")

    def forward(t: adapter.Tensors) -> Tensor:
        q = adapter.tokens_first(t["q"], p.packed)
        k, v = (adapter.tokens_first(t[port], p.packed and not p.page_size) for port in "kv")
        o, _ = attend(q, k, v, learnable_sink=t.get("sinks"), **options)
        return adapter.heads_first(o)

    return adapter.with_autograd(inputs, timed, forward)
