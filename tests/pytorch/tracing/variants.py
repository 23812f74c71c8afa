"""Mods as FlexAttention's users write them. Each takes the captured tensors first."""

import math

import torch
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

from tests.pytorch.tracing.support import H


def alibi(t, score, b, h, q_idx, kv_idx):
    slope = torch.exp2(-((h + 1) * 8.0 / H))
    return score + (kv_idx - q_idx) * slope


def learned_softcap(t, score, b, h, q_idx, kv_idx):
    cap = t.slopes[h].exp()
    return cap * torch.tanh(score / cap) * t.scalar


def bucketed_distance(t, score, b, h, q_idx, kv_idx):
    """T5's buckets: one for each near distance, and then logarithmically wider."""
    distance = abs(kv_idx - q_idx)
    far = 4 + (torch.log(distance.clamp(min=1).float() / 4) / math.log(37 / 4) * 4).to(torch.long)
    far = torch.min(far, torch.full_like(far, 7))
    bucket = (kv_idx > q_idx).to(torch.long) * 8
    bucket += torch.where(distance < 4, distance, far)
    return score + t.table[h, bucket]


def masked_by_score(t, score, b, h, q_idx, kv_idx):
    return torch.where(q_idx >= kv_idx, score + t.bias[b, h, q_idx, kv_idx], -float("inf"))


def causal(t, b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def documents(t, b, h, q_idx, kv_idx):
    return (t.documents[b, q_idx] == t.documents[b, kv_idx]) & (q_idx >= kv_idx)


def prefix_lm(t, b, h, q_idx, kv_idx):
    in_prefix = and_masks(noop_mask, lambda b, h, i, j: j < t.lengths[b])
    return or_masks(in_prefix, lambda b, h, i, j: i >= j)(b, h, q_idx, kv_idx)


def neighbourhood(t, b, h, q_idx, kv_idx):
    """A 3 by 3 window that stays inside an image 4 pixels wide."""
    rows = (q_idx // 4).clamp(1, 2) - kv_idx // 4
    columns = (q_idx % 4).clamp(1, 2) - kv_idx % 4
    return (rows.abs() <= 1) & (columns.abs() <= 1)


def dilated(t, b, h, q_idx, kv_idx):
    distance = torch.abs(q_idx - kv_idx)
    return (distance <= 6) & (distance % (h + 1) == 0)


def padded_chunks(t, b, h, q_idx, kv_idx):
    keep = q_idx.new_ones((), dtype=torch.bool)
    for part in (t.padding[b, kv_idx], kv_idx // 5 == (q_idx + 4) // 5):
        keep = keep & part.to(keep.device)
    return keep


SCORE_MODS = alibi, learned_softcap, bucketed_distance, masked_by_score
MASK_MODS = causal, documents, prefix_lm, neighbourhood, dilated, padded_chunks
