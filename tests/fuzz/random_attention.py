"""Random combinations of attention's options, shapes, strides and types."""

import torch

from tests.support.cases import BF16, E4M3, E5M2, FP16
from tests.support.variants import MASKS, Variant

HEADS = [(2, 2, 2), (4, 2, 2), (3, 1, 1), (1, 1, 1), (6, 2, 3), (4, 1, 4)]
HOPPER_SIZES = [(64, 64), (128, 128)]
OTHER_SIZES = [(32, 32), (40, 72), (96, 96), (192, 128), (17, 8), (256, 256), (320, 64), (512, 512)]
ALIGNED_LAYOUTS = ["bhsd", "bshd", "sbhd", "gapped", "packed"]
LENGTHS = [1, 2, 5, 31, 64, 65, 127, 128, 129, 200, 257, 300]


def random_variant(random):
    def sometimes(chance, *choices):
        return random.choice(choices) if random.random() < chance else None

    def flag(chance):
        return random.random() < chance

    dtype = random.choice([BF16, BF16, FP16, E4M3, E4M3, E5M2, torch.float32])
    is_fp8, suits_hopper = dtype.itemsize == 1, flag(0.7)
    d, d_v = random.choice(HOPPER_SIZES if suits_hopper else OTHER_SIZES)
    b, (s_q, s_kv) = random.randint(1, 3), random.choices(LENGTHS[: 7 if d > 256 else None], k=2)
    ends = [
        [random.choice([0, n, *random.choices(range(n + 1), k=4)]) for _ in range(b)]
        for n in (s_q, s_kv)
    ]
    lengths = sometimes(0.5, tuple(map(tuple, ends)))
    split = sometimes(
        0.3, {"splits": random.randint(1, 7)}, {"split_size": random.randint(40, 200)}
    )
    cache_dtype = None if is_fp8 else sometimes(0.1, E4M3, E5M2)
    return Variant(
        dtype,
        b,
        random.choice(HEADS),
        s_q,
        s_kv,
        d,
        d_v,
        causal=flag(0.4),
        lengths=lengths,
        layout=random.choice(ALIGNED_LAYOUTS + ([] if suits_hopper else ["odd", "bhds"])),
        attn_scale=sometimes(0.1, -0.07, 0.2),
        result_dtype=sometimes(0.4 * is_fp8, BF16, FP16),
        sm_count=sometimes(0.5, 1, 3),
        left=sometimes(0.25, 1, 7, 64, 150),
        right=sometimes(0.15, 0, 3, 130),
        bottom_right=flag(0.4),
        mask=sometimes(0.4, "blocks", "ij", "bj", "bhij", "hi", *MASKS),
        bias=sometimes(0.3, "bhij", "hij", "bij", "ij", "bj", "hj", "bhi", "h"),
        alibi=sometimes(0.2, "built_in", "h", "bh"),
        sink=flag(0.25),
        dropout=sometimes(0.25, "random", "random", "given"),
        score_mod=sometimes(0.3, "softcap", "relative", "gated"),
        scale_on=sometimes(0.2, "host", "device"),
        ragged=sometimes(0.5 * bool(lengths), "packed", "gaps"),
        prefix_sums=bool(lengths) and flag(0.3),
        has_totals=bool(lengths) and flag(0.4),
        pages=sometimes(0.15, (16, 16), (1, 128), (0, 7), (48, 0)),
        deterministic=flag(0.25),
        gradient_dtype=sometimes(0.4 * (dtype is E4M3), E5M2),
        cache_dtype=cache_dtype,
        per_head=(is_fp8 or bool(cache_dtype)) and flag(0.3),
        row_outputs=flag(0.2),
        **split or {},
    )


def extreme_bias(random, trial):
    """The trial's bias, with keys hidden as models hide them.

    Each row keeps an ordinary key, for the backward node has only an fp32 Stats to go by.
    """
    bias, keep = trial.values["bias"], trial.problem.keep
    generator = torch.Generator().manual_seed(random.randrange(2**32))
    is_hidden = (torch.rand(bias.shape, generator=generator) < 0.5).to(bias.device)
    is_spared = keep & ~(keep & ~is_hidden).any(-1, keepdim=True)
    is_hidden &= is_spared.sum_to_size(bias.shape) == 0
    lowest = torch.finfo(trial.case.parameter_dtype("bias")).min
    return bias.masked_fill(is_hidden, random.choice([lowest, max(lowest, -1e9), -torch.inf]))
