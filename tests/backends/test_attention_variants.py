"""Each option by itself and in company, forward and backward, against the float64 oracle."""

import torch

from tests.support.cases import BF16, E4M3, E5M2, FP16
from tests.support.runners import CPU, GPU, MODELLED, NOT_HOPPER, cases_on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

SMALL = Variant(BF16, b=1, s_q=70, s_kv=150)
LONG = Variant(BF16, b=1, heads=(1, 1, 1), s_q=270, s_kv=400)
PADDED = Variant(FP16, b=3, heads=(2, 1, 1), s_q=90, s_kv=140, lengths=((90, 0, 33), (7, 50, 140)))
PACKED = PADDED.but(ragged="packed", layout="bshd")
DECODE = Variant(BF16, heads=(8, 2, 2), s_q=1, s_kv=600, lengths=((1, 1), (600, 130)))

MASKED = [
    LONG.but(causal=True, bottom_right=True, left=140),
    SMALL.but(s_q=150, s_kv=70, causal=True, bottom_right=True),
    PADDED.but(left=9, right=5),
    PADDED.but(s_kv=300, lengths=((90, 0, 33), (7, 50, 300)), left=129, right=5, bottom_right=True),
    LONG.but(mask="blocks", causal=True),
    LONG.but(mask="ij"),
    PADDED.but(mask="bj", sm_count=1),
    LONG.but(mask="document", causal=True),
    LONG.but(mask="prefix"),
    LONG.but(mask="ends", dtype=E4M3),
]
CHANGED_SCORES = [
    PADDED.but(bias="bhij", causal=True),
    SMALL.but(b=2, bias="ij", dtype=E4M3),
    SMALL.but(heads=(3, 3, 3), alibi="built_in", causal=True, scale_on="host"),
    PADDED.but(alibi="bh", bottom_right=True, scale_on="device"),
    PADDED.but(sink=True, row_outputs=True, causal=True, bottom_right=True),
    SMALL.but(score_mod="softcap", causal=True, d=128),
    SMALL.but(score_mod="relative", dtype=E4M3, sink=True),
    PADDED.but(score_mod="gated", bias="bhij"),
]
DROPPED = [
    SMALL.but(dropout="random", causal=True, d=128),
    SMALL.but(dropout="random", dtype=E4M3, sink=True),
    PADDED.but(dropout="given", dtype=E5M2),
]
RAGGED = [
    PACKED.but(causal=True, prefix_sums=True, has_totals=True),
    PACKED.but(ragged="gaps", dtype=E4M3, has_totals=True, left=40, sm_count=1),
    PADDED.but(ragged="gaps", d=128, sink=True, row_outputs=True, dropout="random"),
    PACKED.but(dtype=E4M3, per_head=True, sink=True, has_totals=True),
]
SPLIT = [
    DECODE.but(splits=3, alibi="built_in", sink=True),
    DECODE.but(s_q=3, lengths=((3, 2), (600, 1)), causal=True, bottom_right=True, split_size=200),
    DECODE.but(dtype=E4M3, splits=2, dropout="random", mask="bj"),
]
OTHER_TYPES = [
    SMALL.but(dtype=E4M3, gradient_dtype=E5M2, heads=(4, 2, 2), per_head=True, causal=True),
    SMALL.but(dtype=E4M3, result_dtype=BF16, deterministic=True, heads=(2, 1, 1), sm_count=1),
    PADDED.but(deterministic=True, bias="hij", sink=True, score_mod="relative"),
]
OTHER_HEADS = [
    SMALL.but(d=40, d_v=104, causal=True),
    SMALL.but(d=192, d_v=128, heads=(2, 1, 1), causal=True, sm_count=1),
    PADDED.but(d=256, dropout="random", bias="hij", s_kv=144),
    SMALL.but(d=80, d_v=224, left=50),
]
# With few processors, a program takes many tiles, from a queue where the work is uneven.
PERSISTENT = [
    LONG.but(heads=(4, 2, 2), s_q=400, causal=True, sm_count=3, d=128),
    LONG.but(b=2, bias="hij", s_q=200, sm_count=1, d=128),
    LONG.but(s_q=210, s_kv=2900, causal=True, bottom_right=True, sm_count=1),
    LONG.but(deterministic=True, causal=True, left=200, sm_count=2, d=128),
]
ON_HOPPER = [
    *(*MASKED, *CHANGED_SCORES, *DROPPED, *RAGGED, *SPLIT),
    *(*OTHER_TYPES, *OTHER_HEADS, *PERSISTENT),
]

PORTABLE_ONLY = [
    PADDED.but(left=9, right=5, bottom_right=True),
    DECODE.but(pages=(16, 48), cache_dtype=E4M3, per_head=True),
    SMALL.but(cache_dtype=E5M2, fp8_node=True, causal=True),
    PACKED.but(pages=(1, 0), causal=True, bottom_right=True, dtype=E4M3),
    SMALL.but(dtype=torch.float32, heads=(6, 2, 3), d=24, d_v=40, causal=True, bias="hj"),
    SMALL.but(heads=(2, 1, 1), s_q=20, s_kv=40, d=512, d_v=300, mask="ij"),
    SMALL.but(heads=(4, 1, 1), s_q=2, d=576, d_v=512, splits=2),
]

# Several tiles a side, and more of them than a GPU has processors.
WIDE = Variant(BF16, b=3, heads=(8, 2, 2), s_q=900, s_kv=1300, d=128)
UNEVEN = WIDE.but(lengths=((900, 513, 0), (1025, 384, 1300)))
LARGE = [
    WIDE.but(causal=True, bottom_right=True, left=300, alibi="built_in", sink=True),
    WIDE.but(mask="document", score_mod="softcap", d=64),
    WIDE.but(mask="blocks", dropout="random", dtype=E4M3),
    UNEVEN.but(ragged="gaps", layout="bshd", causal=True, has_totals=True, bias="hij"),
    UNEVEN.but(ragged="packed", layout="bshd", dtype=E4M3, gradient_dtype=E5M2, has_totals=True),
    DECODE.but(s_kv=9000, lengths=((1, 1), (9000, 4097)), d=128),
]

every_case = cases_on(
    ((*CPU, MODELLED, *GPU), ON_HOPPER),
    (NOT_HOPPER, PORTABLE_ONLY),
    (GPU, LARGE),
    slow=[*SPLIT[1:], *PERSISTENT[1:3], *OTHER_HEADS[2:], RAGGED[2]],
)


@every_case
def test_forward(runner, case):
    VariantTrial(case, runner, is_strict=True).forward()


@every_case
def test_backward(runner, case):
    VariantTrial(case, runner, is_strict=True).backward()
