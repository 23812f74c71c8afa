"""FlashInfer, on paged caches and listed keys. Its plan is made on the host, and is not timed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flashinfer
import torch
import torch.nn.functional as F
from torch import Tensor

from sdpa_graph.bench.data.inputs import Inputs
from sdpa_graph.bench.entrants import adapter
from sdpa_graph.bench.rows.problem import Pass, Row

_WORKSPACE_BYTES = 256 * 2**20


def settings(row: Row) -> list[adapter.Setting]:
    """`fa2` is also what decodes on the tensor cores, and `persistent` is for uneven batches."""
    p = row.problem
    if not (p.page_size or p.top_k):
        raise NotImplementedError("it is raced only on pages and on listed keys")
    if p.latent or p.fp8:
        backends = ["fa3"]
    elif p.fp8_cache:
        backends = ["fa2"]
    else:
        backends = ["fa2", "persistent" if p.is_decoding or 1 in p.query_lengths else "fa3"]
    return [{"backend": backend} for backend in backends]


def bind(inputs: Inputs, timed: Pass, backend: str) -> adapter.Launch:
    p, t = inputs.problem, inputs.tensors
    q, k, v = (t[port].transpose(1, 2) for port in "qkv")
    o = q.new_zeros((*q.shape[:3], p.value_size), dtype=torch.bfloat16)
    q, out = q.flatten(0, 1), o.flatten(0, 1)
    starts, lengths, page_size = t["starts_q"], t["seq_len_kv"], p.page_size or 1
    if p.top_k:  # each query is a sequence, and its list is a table of pages of one key
        table, k = t["key_indices"], k.transpose(0, 1)
        starts = torch.arange(len(q) + 1, dtype=torch.int32, device=q.device)
        lengths = (table >= 0).sum(1, dtype=torch.int32)
    else:
        table = t["page_table"]
    counts = (lengths + page_size - 1) // page_size
    pages = table[torch.arange(table.shape[1], device=q.device) < counts[:, None]]
    lists = starts, F.pad(counts.cumsum(0, dtype=torch.int32), (1, 0)), pages
    options: dict[str, Any] = {"page_size": page_size, "causal": p.causal, "sm_scale": p.scale}
    options |= {"q_data_type": q.dtype, "kv_data_type": k.dtype}
    workspace = partial(torch.zeros, _WORKSPACE_BYTES, dtype=torch.uint8, device=q.device)
    layout, cache = ("NHD", (k, v)) if p.layout == "bshd" else ("HND", (t["k"], t["v"]))

    run: Callable[[], object]
    if p.latent:
        sizes = [p.value_size, p.head_size - p.value_size]
        wrapper = flashinfer.BatchMLAPagedAttentionWrapper(workspace(), backend=backend)
        wrapper.plan(*lists, lengths, p.heads, *sizes, **options)
        run = partial(wrapper.run, *q.split(sizes, -1), *k.squeeze(2).split(sizes, -1), out=out)
    elif backend == "persistent":
        wrapper = flashinfer.BatchAttention(layout, q.device)
        wrapper.plan(*lists, lengths, p.heads, p.kv_heads, p.head_size, p.value_size, **options)
        run = partial(wrapper.run, q, cache, out=out)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(
            workspace(), layout, backend=backend
        )
        last_page = (lengths - 1) % page_size + 1
        wrapper.plan(
            *lists, last_page, p.heads, p.kv_heads, p.head_size, o_data_type=o.dtype, **options
        )
        descales = [1 / inputs.scales[port] for port in "qkv" * p.fp8]
        of_cache = {f"{port}_scale": 1 / inputs.scales[port] for port in "kv" * p.fp8_cache}
        run = partial(wrapper.run, q, cache, *descales, **of_cache, out=out)

    def launch() -> dict[str, Tensor]:
        run()
        return {"o": adapter.heads_first(o)}

    return adapter.Launch(launch)
