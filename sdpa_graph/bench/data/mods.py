"""A problem's scores and masks as FlexAttention's two functions."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce

import torch
from torch import Tensor

from sdpa_graph.bench.rows.problem import Problem

ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def indices(*axes: range, device: str) -> Sequence[Tensor]:
    """b, h, i and j, each along its own axis of the scores."""
    lines = (torch.arange(x.start, x.stop, x.step, device=device) for x in axes)
    return [x.view([-1 if axis == at else 1 for axis in range(4)]) for at, x in enumerate(lines)]


def score_mod(p: Problem, tensors: Mapping[str, Tensor]) -> ScoreMod | None:
    """A problem has at most one of these."""
    if p.alibi:
        step = -8 / p.heads  # where that is a power of two
        return lambda s, b, h, i, j: s + torch.exp2(step * (h + 1)) * (j - i)
    if p.bias or p.learned_bias:
        bias = tensors["bias"].squeeze(0)
        return lambda s, b, h, i, j: s + bias[h, i, j]
    if cap := p.softcap:
        return lambda s, b, h, i, j: cap * torch.tanh(s / cap)
    if p.relative_bias:
        table, centre = tensors["table"], max(p.key_lengths) - 1
        return lambda s, b, h, i, j: s + table[h, i - j + centre]
    return None


def pattern(p: Problem, tensors: Mapping[str, Tensor]) -> MaskMod | None:
    """The mask that no library has an argument for."""
    if p.documents:
        ids = tensors["documents"]
        return lambda b, h, i, j: ids[b, i] == ids[b, j]
    if p.prefix_lm:
        prefixes = tensors["prefixes"]
        return lambda b, h, i, j: (j <= i) | (j < prefixes[b])
    if size := p.block_size:
        blocks = tensors["blocks"]
        return lambda b, h, i, j: blocks[h, i // size, j // size]
    if p.top_k:
        listed = tensors["listed"]
        return lambda b, h, i, j: listed[i, j]
    if p.neighbourhood:
        side, reach = math.isqrt(max(p.key_lengths)), p.neighbourhood // 2

        def is_near(query: Tensor, key: Tensor) -> Tensor:
            """At an edge of the image, the neighbourhood moves inwards."""
            return (query.clamp(reach, side - 1 - reach) - key).abs() <= reach

        return lambda b, h, i, j: is_near(i // side, j // side) & is_near(i % side, j % side)
    return None


def mask_mod(p: Problem, tensors: Mapping[str, Tensor]) -> MaskMod | None:
    """All of the problem's masks together."""
    queries, keys, window = tensors["seq_len_q"], tensors["seq_len_kv"], p.window
    is_even = p.is_self_attention or not p.is_uneven
    offset = max(p.key_lengths) - max(p.query_lengths)

    def behind(b: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return i - j + (offset if is_even else keys[b] - queries[b])

    rules: list[MaskMod] = [*filter(None, [pattern(p, tensors)])]
    if p.causal:
        rules.append(lambda b, h, i, j: behind(b, i, j) >= 0)
    if window:
        rules.append(lambda b, h, i, j: behind(b, i, j) < window)
    if p.is_uneven:
        rules.append(lambda b, h, i, j: (i < queries[b]) & (j < keys[b]))
    return reduce(_both, rules) if rules else None


def _both(first: MaskMod, second: MaskMod) -> MaskMod:
    return lambda b, h, i, j: first(b, h, i, j) & second(b, h, i, j)
