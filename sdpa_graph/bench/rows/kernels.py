"""Groups that hold each kernel to its peers, through the graph API.

A group does not take every combination. It meets each of its head sizes, masks and head layouts at
short, middle and long lengths, and lets the layout in memory alternate.
"""

import random
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from sdpa_graph.bench.entrants import PEERS
from sdpa_graph.bench.rows.drawing import Draw, Group, Heads, shape
from sdpa_graph.bench.rows.problem import Pass, Problem

USUAL_LENGTH, LONG_LENGTH = 16384, 131072

_MHA, _MHA_64, _LLAMA, _LLAMA_64 = (16, 16, 128), (16, 16, 64), (32, 8, 128), (32, 8, 64)
# Low enough to bend normal scores, so that a kernel which left it out would fail the check.
_SOFTCAP = 5.0
# Each lap has a length for each combination of head size, mask and heads.
_BF16_LAPS = (
    (4096, 5000, 8192, 4096, 3001, 4096, 4096, 8192),
    (1024, 2048, 1000, 1024, 2048, 1000, 1024, 2048),
    (16384, 12000, 32768, 16384, 32768, 16384, 20000, 16384),
)
_FP8_LAPS = (4096, 5000, 4096, 8192), (1024, 2048, 1000, 2048), (16384, 16384, 16384, 32768)
_FORWARD, _BACKWARD = [Pass.FORWARD], [Pass.BACKWARD]
_PEERS = tuple(name for name in PEERS if name != "flex-fa4")
_group = partial(Group, passes=_FORWARD + _BACKWARD, peers=_PEERS, ours="graph")


def _fill(d: Draw, heads: Heads, length: int, **options: Any) -> Problem:
    """Its batch fills the GPU. A batch of one has kernels of its own, so few rows take it."""
    batch = max(round(USUAL_LENGTH * 16 / (length * heads[0])), 2 if length < 32768 else 1)
    return shape(heads, batch, d.near(length), **options)


def _covering(d: Draw, fp8: bool = False) -> list[Problem]:
    combinations = [*product((128, 64), (False, True), (_MHA[:2], _LLAMA[:2]))]
    return [
        _fill(d, (*heads, size), length, causal=causal, layout=layout, fp8=fp8)
        for lap, lengths in enumerate(_FP8_LAPS if fp8 else _BF16_LAPS)
        for at, (length, (size, causal, heads)) in enumerate(
            zip(lengths, combinations, strict=False)
        )
        for layout in [("bshd", "bhsd")[(lap + at + at // 2) % 2]]
    ]


def _fp8_forward(d: Draw) -> list[Problem]:
    return [
        *_covering(d, fp8=True),
        _fill(d, _MHA_64, 4096, fp8=True),
        _fill(d, _LLAMA_64, 3000, causal=True, layout="bhsd", fp8=True),
        _fill(d, (16, 16, 256), 8192, causal=True, fp8=True),
    ]


def _uneven(problem: Problem, batch: int | None = None) -> Problem:
    """Lengths from a quarter of the problem's up to all of it."""
    longest, count, draw = max(problem.key_lengths), batch or problem.batch, random.Random(0)
    lengths = longest, *(draw.randint(longest // 4, longest) for _ in range(count - 1))
    return replace(problem, batch=count, queries=lengths, keys=lengths)


def _step(d: Draw, batch: int, keys: int, queries: int = 1, **options: Any) -> Problem:
    return shape(_LLAMA, batch, d.near(keys), queries, **options)


# fmt: off
GROUPS = {
    "bf16-fwd": _group(_covering, passes=_FORWARD),
    "bf16-bwd": _group(_covering, passes=_BACKWARD),
    "fp8-fwd": _group(_fp8_forward, passes=_FORWARD),
    "fp8-inference": _group(lambda d: [replace(x, inference=True) for x in _fp8_forward(d)], passes=_FORWARD),
    # cuDNN's FP8 backward takes no other head size on Hopper.
    "fp8-bwd": _group(partial(_covering, fp8=True), passes=_BACKWARD),
    "wide": _group(lambda d: [
        _fill(d, (16, 16, 256), 4096, layout="bhsd"), _fill(d, (16, 16, 192, 128), 4096, causal=True),
        _fill(d, (16, 8, 256), 8192, causal=True), _fill(d, (16, 16, 192, 128), 2048, layout="bhsd"),
        _fill(d, (16, 8, 256), 1000, causal=True), _fill(d, (16, 16, 192, 128), 12000, causal=True),
    ]),
    "options": _group(lambda d: [
        _fill(d, _LLAMA, 8192, causal=True, window=1024),
        _fill(d, _MHA, 4096, causal=True, layout="bhsd", alibi=True),
        _fill(d, _MHA, 2048, layout="bhsd", bias=True),
        _fill(d, _MHA, 2048, causal=True, dropout=0.1),
        _uneven(_fill(d, _MHA, 2048)),
        _uneven(_fill(d, _LLAMA, 4096, causal=True, packed=True), batch=6),
        _fill(d, _MHA_64, 3000, causal=True, layout="bhsd", window=750),
        _fill(d, _MHA_64, 2000, causal=True, alibi=True),
        _fill(d, _MHA_64, 1000, causal=True, bias=True),
        _fill(d, _MHA_64, 1024, layout="bhsd", dropout=0.1),
        _uneven(_fill(d, _MHA_64, 5000, causal=True, layout="bhsd")),
        _uneven(_fill(d, _MHA_64, 1024, packed=True)),
        _fill(d, _LLAMA, 4096, causal=True, deterministic=True),
        _fill(d, _MHA_64, 3000, layout="bhsd", deterministic=True),
    ], where=lambda x: x.timed == Pass.BACKWARD or not x.problem.deterministic),
    "mods": _group(lambda d: [
        _fill(d, _LLAMA, 4096, causal=True, softcap=_SOFTCAP),
        _fill(d, _LLAMA, 8192, causal=True, documents=6),
        _fill(d, _MHA, 4096, layout="bhsd", prefix_lm=True),
        _fill(d, _MHA, 2048, causal=True, layout="bhsd", relative_bias=True),
        _fill(d, _MHA_64, 3000, layout="bhsd", softcap=_SOFTCAP),
        _fill(d, _MHA_64, 5000, layout="bhsd", documents=6),
        _fill(d, _LLAMA_64, 2000, prefix_lm=True),
        _fill(d, _MHA_64, 1024, relative_bias=True),
    ]),
    "decode": _group(lambda d: [
        _step(d, 16, 8192), _step(d, 1, 32768, layout="bhsd"), _step(d, 64, 4096),
        _step(d, 4, 3000, layout="bhsd"), _step(d, 1, 2048),
        *(_step(d, *size, page_size=16) for size in ((16, 8192), (1, 32768), (64, 4096))),
        *(_step(d, *size, page_size=128, layout="bhsd") for size in ((8, 8192), (64, 2048), (4, 3000))),
        _step(d, 1, 2048, 64), _step(d, 4, 2048, 64, layout="bhsd"),
        _step(d, 32, 8192, fp8_cache=True), _step(d, 64, 4096, fp8_cache=True, page_size=16),
        _step(d, 16, 16384, fp8=True), _step(d, 1, 32768, fp8=True, layout="bhsd"),
        _step(d, 64, 4096, fp8=True, page_size=128),
    ], passes=_FORWARD),
    "portable": _group(lambda d: [
        _fill(d, _MHA, 4096, layout="bhsd"), _fill(d, _LLAMA, 8192, causal=True),
        _fill(d, _MHA_64, 1024, causal=True, layout="bhsd"), _fill(d, _LLAMA_64, 3000),
    ], peers=("flex",), ours="portable"),
    # Each pair has the same tokens, in one long sequence or in several of the usual length.
    "long": _group(lambda d: [
        shape((4, 4, 128), LONG_LENGTH // length, length, causal=True, window=window)
        for window, length in product((0, d.near(1024)), (USUAL_LENGTH, LONG_LENGTH))
    ]),
}
