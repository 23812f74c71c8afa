"""Modules with the peers' signatures that run on a CPU, and a clock in place of the GPU's."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch.nn.attention.flex_attention import flex_attention

import sdpa_graph
from sdpa_graph.bench.entrants import OURS, PEERS
from sdpa_graph.bench.measure import timing
from sdpa_graph.bench.measure.pool import Supervisor
from sdpa_graph.bench.measure.race import Race
from sdpa_graph.harness.launch import Engine

ENGINE = Engine("reference", "cpu")
MILLISECONDS = {OURS: 1.0, "cudnn": 2.0, "fa3": 0.9, "flex": 1.5, "dense": 0.8, "copy": 4.0}


def raced(row, rounds=0):
    return Race(row, ENGINE, rounds)(Supervisor())


def use_clock(monkeypatch):
    """Each entrant takes its MILLISECONDS, or 3, and a little less with each further setting."""

    def medians(labels, _):
        return {x: MILLISECONDS.get(x.split()[0], 3.0) - 0.1 * ("plan=1" in x) for x in labels}

    monkeypatch.setattr(timing, "stopwatch", lambda _: float)
    monkeypatch.setattr(timing, "large_copy", lambda _: float)
    monkeypatch.setattr(timing, "interleaved_medians", medians)


def install(monkeypatch, **changes):
    """None stands for a library that is missing."""
    libraries = {
        "cudnn": cudnn(),
        "fa3_fwd_interface": flash(lambda o: o),
        "flash_attn": SimpleNamespace(cute=flash(lambda o: (o, None)), __path__=[]),
        "flashinfer": FLASHINFER,
    } | changes
    libraries["flash_attn.cute"] = getattr(libraries["flash_attn"], "cute", None)
    for name, library in libraries.items():
        monkeypatch.setitem(sys.modules, name, library)
    package = sys.modules["sdpa_graph.bench.entrants"]
    for module in {peer.module for peer in PEERS.values()} - {"flex"}:
        # Set first, so that the adapter which this test imports is forgotten after it.
        for table, name in (sys.modules, f"{package.__name__}.{module}"), (vars(package), module):
            monkeypatch.setitem(table, name, None)
            del table[name]
    monkeypatch.setattr("sdpa_graph.bench.entrants.flex._compiled", lambda: flex_attention)


class HasTwoPlans(sdpa_graph.pygraph):
    def get_execution_plan_count(self):
        return 2

    def build_plan_at_index(self, index):
        super().build_plan_at_index(0)

    def get_workspace_size_plan_at_index(self, index):
        return super().get_workspace_size_plan_at_index(0)

    def execute_plan_at_index(self, pack, workspace, index, handle):
        super().execute_plan_at_index(pack, workspace, 0, handle)


def cudnn(pygraph=HasTwoPlans):
    shared = "data_type", "heur_mode", "create_handle", "set_stream", "cudnnGraphNotSupportedError"
    return SimpleNamespace(
        **{name: getattr(sdpa_graph, name) for name in shared},
        pygraph=lambda **options: pygraph(**options, backend="reference"),
    )


class WritesNothing(sdpa_graph.pygraph):
    def execute_plan_at_index(self, *args, **kwargs):
        pass


def attend(q, k, v, scale, causal, left=None, softcap=0.0, sinks=None):
    """One sequence, as (tokens, heads, features)."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    s = scale * torch.einsum("ihd,jhd->hij", q.float(), k)
    s = softcap * torch.tanh(s / softcap) if softcap else s
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    s = s.masked_fill(((behind < 0) & causal) | (behind > (left or len(k))), -torch.inf)
    total = s.exp().sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hij,jhd->ihd", s.exp() / total, v)


def flash(returned):
    def function(
        q, k, v, *, softmax_scale, causal, softcap, window_size=(None, None), learnable_sink=None,
        cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, page_table=None,
        max_seqlen_q=None, max_seqlen_k=None, q_descale=None, k_descale=None, v_descale=None,
        num_splits=1, pack_gqa=None, deterministic=False,
    ):  # fmt: skip
        def sequences(x, starts, used, table=None, descale=None):
            x = x.float() * (1 if descale is None else descale[0, 0])
            x = x if table is None else x[table].flatten(1, 2)
            parts = x if starts is None else [x[a:b] for a, b in pairwise(starts)]
            return [part[: None if used is None else used[b]] for b, part in enumerate(parts)]

        operands = (
            sequences(q, cu_seqlens_q, seqused_q, descale=q_descale),
            sequences(k, cu_seqlens_k, seqused_k, page_table, k_descale),
            sequences(v, cu_seqlens_k, seqused_k, page_table, v_descale),
        )
        options = softmax_scale, causal, window_size[0], softcap, learnable_sink
        parts = [attend(*each, *options).bfloat16() for each in zip(*operands, strict=True)]
        if cu_seqlens_q is not None:
            return returned(torch.cat(parts))
        return returned(torch.nn.utils.rnn.pad_sequence(parts, batch_first=True))

    return SimpleNamespace(flash_attn_func=function, flash_attn_varlen_func=function)


class Persistent:
    def __init__(self, kv_layout="NHD", device=None):
        self.layout = kv_layout

    def plan(self, starts, page_starts, pages, lengths, *sizes, causal, sm_scale, **types):
        lists = [pages[a:b] for a, b in pairwise(page_starts)]
        self.sequences = [*zip(pairwise(starts), lists, lengths, strict=True)]
        self.scale, self.causal = sm_scale, causal

    def run(self, q, cache, *descales, k_scale=1.0, v_scale=1.0, out):
        q_scale, k_scale, v_scale = descales or (1.0, k_scale, v_scale)
        pools = [x.float() if self.layout == "NHD" else x.float().transpose(1, 2) for x in cache]
        for (a, b), pages, length in self.sequences:
            k, v = (pool[pages].flatten(0, 1)[:length] for pool in pools)
            out[a:b] = v_scale * attend(q[a:b], k, v, self.scale * q_scale * k_scale, self.causal)


class Prefill(Persistent):
    def __init__(self, workspace, kv_layout="NHD", *, backend):
        self.layout = kv_layout

    def plan(self, starts, page_starts, pages, last_page, *sizes, page_size, **options):
        lengths = (page_starts.diff() - 1) * page_size + last_page
        super().plan(starts, page_starts, pages, lengths, **options)


class Latent(Prefill):
    plan = Persistent.plan

    def run(self, q_nope, q_pe, ckv, kpe, out):
        cache = torch.cat([ckv, kpe], -1)[:, :, None], ckv[:, :, None]
        super().run(torch.cat([q_nope, q_pe], -1), cache, out=out)


FLASHINFER = SimpleNamespace(
    BatchAttention=Persistent,
    BatchPrefillWithPagedKVCacheWrapper=Prefill,
    BatchMLAPagedAttentionWrapper=Latent,
)
