"""Finds the padding that a call only masks, so that the quantisers can pass over it.

A probe tells: attention on ones, with the call's masks and lengths and a narrow head. A query that
sees no key has a log-sum-exp of -inf there, and a key that no query weighs has a dV of 0. So the
probe skips the tiles that attention skips, and crosses ranks as it does.
"""

from typing import NamedTuple

import torch

from sdpa_graph.pytorch import tracing
from sdpa_graph.pytorch.calls.call import Call, Tensors, captured_names, has_mask_mod, has_masks
from sdpa_graph.pytorch.calls.options import Options
from sdpa_graph.pytorch.fp8.block import probe_ends
from sdpa_graph.pytorch.fp8.ranks import Ranks, in_step
from sdpa_graph.pytorch.ops import launches

_FEATURES = 16
_LENGTHS = (
    *("cu_seqlens_q", "cu_seqlens_kv", "seqlens_q", "seqlens_kv"),
    *("starts_q", "starts_kv", "live_q", "live_kv"),  # of a ring
)
# A weight underflows about 90 under its row's largest, so a float mask then hides what it puts 700
# under. Scores that could make up for that would be off by whole units in INT8.
_MASK_GAIN = 2.0**-3
# A `score_mod` or ALiBi adds exact terms, which may be far larger. Beside those it takes 10^7.
_MASK_GAIN_BESIDE_TERMS = 2.0**-17


class _Axes(NamedTuple):
    """Along which the masks may vary."""

    batch: bool
    heads: bool
    queries: bool
    keys: bool


def shown_rows(call: Call, ranks: Ranks) -> Tensors:
    """Boolean columns, each left out if it would hide nothing. Batch and heads may broadcast.

    "shown_q" has the queries that see some key, and "shown_kv" the keys that some query weighs.
    """
    if (axes := _varying_axes(call, ranks)) is None:
        return {}
    if _mask_lists_keys(call, axes):
        keys = {"shown_kv": _own_columns(call.tensors["mask"], ranks)[:, :1, :1].mT}
        return keys | shown_queries(call, ranks) if _has_band(call.options) else keys
    probe = _probed(call, axes, ranks)
    probe = probe.with_tensors({"d_o": probe.tensors["q"]})
    d_v = (launches if ranks is None else ranks).backward(probe, ["v"])["d_v"]
    return _shown({"shown_q": probe.tensors["lse"], "shown_kv": d_v[..., 0]}, call, ranks)


def shown_queries(call: Call, ranks: Ranks) -> Tensors:
    """The "shown_q" of `shown_rows`."""
    if (axes := _varying_axes(call, ranks)) is None:
        return {}
    return _shown({"shown_q": _probed(call, axes, ranks).tensors["lse"]}, call, ranks)


def _varying_axes(call: Call, ranks: Ranks) -> _Axes | None:
    """None if no mask tells one row from another."""
    if not has_masks(call.tensors, call.options):
        return None
    used = tracing.indices_of_mask(call.options.mods)
    if (mask := call.tensors.get("mask")) is not None:
        # Ranks agree on shapes, but not on strides.
        steps = mask.stride() if ranks is None else mask.shape
        sizes = zip(used, mask.shape, steps, strict=True)
        used = tuple(is_used or (size > 1 and step != 0) for is_used, size, step in sizes)
    axes = _Axes(*used)
    has_scores = call.tensors["q"].numel() > 0 and call.tensors["k"].numel() > 0
    return axes if has_scores and (axes.queries or axes.keys) else None


def _has_band(options: Options) -> bool:
    return options.left is not None or options.right is not None or options.masks_band_only


def _mask_lists_keys(call: Call, axes: _Axes) -> bool:
    """As the usual padding mask does, which then needs no probe for the keys."""
    if has_mask_mod(call.options) or axes.heads:
        return False
    mask = call.tensors["mask"]
    is_one_row = mask.shape[2] == 1 or not axes.queries
    return mask.dtype == torch.bool and is_one_row and mask.shape[3] > 1


def _own_columns(mask: torch.Tensor, ranks: Ranks) -> torch.Tensor:
    if ranks is None:
        return mask
    from sdpa_graph.pytorch.distributed.sharding import shard

    return shard(mask, 3, None, ranks.ring.rank, ranks.ring.size)


def _probed(call: Call, axes: _Axes, ranks: Ranks) -> Call:
    """The probe, with the results of its forward. It has only the axes that the masks need."""
    given, options, integers = call
    tensors = {n: given[n] for n in ("mask", *_LENGTHS, *captured_names(given)) if n in given}
    q, k, v = (given[name] for name in "qkv")
    batch = len(q) if axes.batch or not tensors.keys().isdisjoint(_LENGTHS) else 1
    heads = q.shape[1] if axes.heads else 1
    key_heads = k.shape[1] if axes.heads and k.shape[1] == v.shape[1] else 1
    rows_differ = axes.queries or _has_band(options) or "cu_seqlens_q" in given
    queries = q.shape[2] if rows_differ or ranks is not None else 1
    if queries != q.shape[2]:
        tensors.pop("seqlens_q", None)

    shapes = (batch, heads, queries, _FEATURES), (batch, key_heads, k.shape[2], _FEATURES)
    with in_step(ranks):
        tensors["q"], tensors["k"] = probe_ends.ones(q, shapes, options.backend)
    tensors["v"] = tensors["k"]
    probe = Call(tensors, _options_of_probe(options), integers)
    results = launches.forward(probe, True) if ranks is None else ranks.forward(probe)
    return probe.with_tensors(results)


def _options_of_probe(options: Options) -> Options:
    adds_terms = options.alibi or tracing.has_score_mod(options.mods)
    return options._replace(
        dtype=torch.bfloat16,
        scale=None,
        dropout_p=0.0,
        softcap=None,
        alibi=False,
        deterministic=False,
        mods=tracing.without_score_mod(options.mods),
        return_lse=False,
        mask_gain=_MASK_GAIN_BESIDE_TERMS if adds_terms else _MASK_GAIN,
    )


def _shown(probed: Tensors, call: Call, ranks: Ranks) -> Tensors:
    with in_step(ranks):
        shown = probe_ends.shown(probed, call.options.backend)
    return shown | {"shown_q": shown["shown_q"].expand(-1, -1, call.tensors["q"].shape[2], -1)}
