"""sdpa_graph, through `attention` and `Fp8Attention`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import sdpa_graph
from sdpa_graph.bench.data import mods
from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants.adapter import Launch, Setting, Tensors, with_autograd
from sdpa_graph.bench.rows.problem import Pass, Row


def settings(row: Row) -> list[Setting]:
    return [{}]


def bind(inputs: Inputs, timed: Pass) -> Launch:
    launch = _launch(inputs, timed)
    with sdpa_graph.record() as graphs:
        launch.run()
    return Launch(launch.run, graphs)


def _launch(inputs: Inputs, timed: Pass) -> Launch:
    p = inputs.problem
    attend: Callable[..., Any] = partial(sdpa_graph.attention, backend=inputs.backend)
    if p.fp8_module:
        attend = sdpa_graph.Fp8Attention(backend=inputs.backend, device=inputs.device)
    attend = partial(attend, scale=p.scale, enable_gqa=p.heads != p.kv_heads)
    if p.top_k and timed == Pass.FORWARD:
        return _listed_keys_as_pages(inputs, attend)
    options = _lengths(inputs) | {
        "is_causal": p.causal,
        "alignment": "bottom_right" if p.causal and not p.is_self_attention else None,
        "window": (p.window - 1, 0) if p.window else None,
        "softcap": p.softcap,
        "alibi": p.alibi,
        "dropout_p": p.dropout,
        "deterministic": p.deterministic,
        "mask_mod": mods.pattern(p, inputs.tensors),
    }
    options = {name: value for name, value in options.items() if torch.is_tensor(value) or value}

    def forward(t: Tensors) -> Tensor:
        score_mod = mods.score_mod(p, t) if p.relative_bias else None
        learned = {"attn_mask": t.get("bias"), "sinks": t.get("sinks"), "score_mod": score_mod}
        o: Tensor = attend(t["q"], t["k"], t["v"], **options, **learned)
        return o

    return with_autograd(inputs, timed, forward)


def _lengths(inputs: Inputs) -> dict[str, Any]:
    p, t = inputs.problem, inputs.tensors
    options: dict[str, Any] = {"page_table": t.get("page_table")}
    if p.packed:
        options |= {"cu_seqlens": t["starts_q"], "max_seqlen": max(p.query_lengths)}
    elif not isinstance(p.queries, int):
        options["seqlens_q"] = t["seq_len_q"]
    if p.page_size or (p.is_uneven and not p.packed):
        options["seqlens_kv"] = t["seq_len_kv"]
    elif p.packed and not p.is_self_attention:
        options |= {"cu_seqlens_kv": t["starts_kv"], "max_seqlen_kv": max(p.key_lengths)}
    return options


def _listed_keys_as_pages(inputs: Inputs, attend: Callable[..., Any]) -> Launch:
    """Each query is a sequence, and its list is a table of pages of one key."""
    q, k, v = (inputs.tensors[port].transpose(0, 2) for port in "qkv")
    table = inputs.tensors["key_indices"]
    counts = (table >= 0).sum(1, dtype=torch.int32)
    return Launch(
        lambda: {"o": attend(q, k, v, page_table=table, seqlens_kv=counts).transpose(0, 2)}
    )
