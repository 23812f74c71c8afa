"""Groups that hold each kernel to its peers, through the graph API.

A group does not take every combination. It meets each of its head sizes, masks and head layouts at
short, middle and long lengths, and lets the layout in memory alternate.
"""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from sdpa_graph.bench.entrants import PEERS
from sdpa_graph.bench.rows.drawing import Draw, Heads, shape
from sdpa_graph.bench.rows.problem import Pass, Problem, Row

USUAL_LENGTH, LONG_LENGTH = 16384, 131072

_MHA, _MHA_64, _LLAMA, _LLAMA_64 = (16, 16, 128), (16, 16, 64), (32, 8, 128), (32, 8, 64)
_BOTH = Pass.FORWARD, Pass.BACKWARD
# Low enough to bend normal scores, so that a kernel which left it out would fail the check.
_SOFTCAP = 5.0
_PEERS = tuple(name for name in PEERS if name != "flex-fa4")


def _rows(problems: Iterable[Problem], passes: Sequence[Pass] = _BOTH) -> list[Row]:
    return [Row(problem, timed, "graph", _PEERS) for problem in problems for timed in passes]


def _filling(draw: Draw, heads: Heads, length: int, **options: Any) -> Problem:
    """Its batch fills the GPU. A batch of one has kernels of its own, so few rows take it."""
    batch = max(round(USUAL_LENGTH * 16 / (length * heads[0])), 2 if length < 32768 else 1)
    return shape(heads, batch, draw.near(length), **options)


def _covering(
    draw: Draw, sizes: Sequence[int], laps: Sequence[Sequence[int]], **options: Any
) -> list[Problem]:
    """Each lap has a length for each combination of head size, mask and heads."""
    combinations = [*enumerate(product(sizes, (False, True), (_MHA[:2], _LLAMA[:2])))]
    return [
        _filling(draw, (*heads, size), length, causal=causal, layout=layout, **options)
        for lap, lengths in enumerate(laps)
        for (at, (size, causal, heads)), length in zip(combinations, lengths, strict=True)
        for layout in [("bshd", "bhsd")[(lap + at + at // 2) % 2]]
    ]


def _bf16(timed: Pass, draw: Draw) -> list[Row]:
    laps = [
        (4096, 5000, 8192, 4096, 3001, 4096, 4096, 8192),
        (1024, 2048, 1000, 1024, 2048, 1000, 1024, 2048),
        (16384, 12000, 32768, 16384, 32768, 16384, 20000, 16384),
    ]
    return _rows(_covering(draw, (128, 64), laps), [timed])


def _fp8(timed: Pass, draw: Draw) -> list[Row]:
    laps = (4096, 5000, 4096, 8192), (1024, 2048, 1000, 2048), (16384, 16384, 16384, 32768)
    problems = _covering(draw, [128], laps, fp8=True)
    if timed == Pass.FORWARD:  # cuDNN's backward takes no other head size on Hopper
        problems += [
            _filling(draw, _MHA_64, 4096, fp8=True),
            _filling(draw, _LLAMA_64, 3000, causal=True, layout="bhsd", fp8=True),
            _filling(draw, (16, 16, 256), 8192, causal=True, fp8=True),
        ]
    return _rows(problems, [timed])


def _wide(draw: Draw) -> list[Row]:
    fill = partial(_filling, draw)
    problems = [
        fill((16, 16, 256), 4096, layout="bhsd"),
        fill((16, 16, 192, 128), 4096, causal=True),
        fill((16, 8, 256), 8192, causal=True),
        fill((16, 16, 192, 128), 2048, layout="bhsd"),
        fill((16, 8, 256), 1000, causal=True),
        fill((16, 16, 192, 128), 12000, causal=True),
    ]
    return _rows(problems)


def _uneven(problem: Problem, batch: int | None = None) -> Problem:
    """Lengths from a quarter of the problem's up to all of it."""
    longest, count, draw = max(problem.key_lengths), batch or problem.batch, random.Random(0)
    lengths = longest, *(draw.randint(longest // 4, longest) for _ in range(count - 1))
    return replace(problem, batch=count, queries=lengths, keys=lengths)


def _options(draw: Draw) -> list[Row]:
    fill = partial(_filling, draw)
    problems = [
        fill(_LLAMA, 8192, causal=True, window=1024),
        fill(_MHA, 4096, causal=True, layout="bhsd", alibi=True),
        fill(_MHA, 2048, layout="bhsd", bias=True),
        fill(_MHA, 2048, causal=True, dropout=0.1),
        _uneven(fill(_MHA, 2048)),
        _uneven(fill(_LLAMA, 4096, causal=True, packed=True), batch=6),
        fill(_MHA_64, 3000, causal=True, layout="bhsd", window=750),
        fill(_MHA_64, 2000, causal=True, alibi=True),
        fill(_MHA_64, 1000, causal=True, bias=True),
        fill(_MHA_64, 1024, layout="bhsd", dropout=0.1),
        _uneven(fill(_MHA_64, 5000, causal=True, layout="bhsd")),
        _uneven(fill(_MHA_64, 1024, packed=True)),
    ]
    deterministic = [
        fill(_LLAMA, 4096, causal=True, deterministic=True),
        fill(_MHA_64, 3000, layout="bhsd", deterministic=True),
    ]
    return _rows(problems) + _rows(deterministic, [Pass.BACKWARD])


def _mods(draw: Draw) -> list[Row]:
    fill = partial(_filling, draw)
    problems = [
        fill(_LLAMA, 4096, causal=True, softcap=_SOFTCAP),
        fill(_LLAMA, 8192, causal=True, documents=6),
        fill(_MHA, 4096, layout="bhsd", prefix_lm=True),
        fill(_MHA, 2048, causal=True, layout="bhsd", relative_bias=True),
        fill(_MHA_64, 3000, layout="bhsd", softcap=_SOFTCAP),
        fill(_MHA_64, 5000, layout="bhsd", documents=6),
        fill(_LLAMA_64, 2000, prefix_lm=True),
        fill(_MHA_64, 1024, relative_bias=True),
    ]
    return _rows(problems)


def _decode(draw: Draw) -> list[Row]:
    def step(batch: int, keys: int, queries: int = 1, **options: Any) -> Problem:
        return shape(_LLAMA, batch, draw.near(keys), queries, **options)

    bhsd = partial(step, layout="bhsd")
    problems = [
        *(step(16, 8192), bhsd(1, 32768), step(64, 4096), bhsd(4, 3000), step(1, 2048)),
        *(step(*size, page_size=16) for size in ((16, 8192), (1, 32768), (64, 4096))),
        *(bhsd(*size, page_size=128) for size in ((8, 8192), (64, 2048), (4, 3000))),
        *(step(1, 2048, 64), bhsd(4, 2048, 64)),
        *(step(32, 8192, fp8_cache=True), step(64, 4096, fp8_cache=True, page_size=16)),
        *(step(16, 16384, fp8=True), bhsd(1, 32768, fp8=True)),
        step(64, 4096, fp8=True, page_size=128),
    ]
    return _rows(problems, [Pass.FORWARD])


def _portable(draw: Draw) -> list[Row]:
    problems = [
        _filling(draw, _MHA, 4096, layout="bhsd"),
        _filling(draw, _LLAMA, 8192, causal=True),
        _filling(draw, _MHA_64, 1024, causal=True, layout="bhsd"),
        _filling(draw, _LLAMA_64, 3000),
    ]
    return [replace(row, ours="portable", peers=("flex",)) for row in _rows(problems)]


def _long(draw: Draw) -> list[Row]:
    """Each pair has the same tokens, in one long sequence or in several of the usual length."""
    return _rows(
        shape((4, 4, 128), LONG_LENGTH // length, length, causal=True, window=window)
        for window in (0, draw.near(1024))
        for length in (USUAL_LENGTH, LONG_LENGTH)
    )


GROUPS: dict[str, Callable[[Draw], list[Row]]] = {
    "bf16-fwd": partial(_bf16, Pass.FORWARD),
    "bf16-bwd": partial(_bf16, Pass.BACKWARD),
    "fp8-fwd": partial(_fp8, Pass.FORWARD),
    "fp8-bwd": partial(_fp8, Pass.BACKWARD),
    "wide": _wide,
    "options": _options,
    "mods": _mods,
    "decode": _decode,
    "portable": _portable,
    "long": _long,
}
