"""The board's rows, by group.

A group does not take every combination. It meets each of its head sizes, masks and head layouts at
short, middle and long lengths, and lets the layout in memory alternate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import StrEnum
from itertools import chain, cycle, groupby, product, zip_longest
from typing import Any

from sdpa_graph.bench.cases import Case, Layout, Mask, Pass, Shape, Variant
from sdpa_graph.bench.results import FLEX, PEERS, Entry


class Group(StrEnum):
    BF16_FORWARD = "bf16-fwd"
    BF16_BACKWARD = "bf16-bwd"
    FP8_FORWARD = "fp8-fwd"
    FP8_BACKWARD = "fp8-bwd"
    WIDE = "wide"
    OPTIONS = "options"
    MODS = "mods"
    DECODE = "decode"
    PORTABLE = "portable"
    LONG = "long"
    HOST = "host"
    BUILD = "build"


Board = dict[Group, list[Entry]]

MHA, LLAMA = (16, 16), (32, 8)
NONE, CAUSAL = Mask.NONE, Mask.CAUSAL
BHSD, BSHD = Layout.BHSD, Layout.BSHD
BF16 = Pass.BF16_FORWARD, Pass.BF16_BACKWARD
USUAL_LENGTH, LONG_LENGTH = 16384, 131072

_TOKEN_HEADS = 16384 * 16  # in a batch
_LONGEST = 32768
# The rows that take longest to build have all started by this share of a run, so none ends it late.
_PACES = {Group.MODS: 0.8}


def _shape(
    heads: tuple[int, int], length: int, size: int, mask: Mask, layout: Layout, **more: Any
) -> Shape:
    # A batch of one has kernels of its own to compile, so only the longest rows take it.
    batch = max(round(_TOKEN_HEADS / (length * heads[0])), 2 if length < _LONGEST else 1)
    return Shape(batch, *heads, length, size, mask, size**-0.5, layout=layout, **more)


def _entries(
    shapes: Sequence[Shape], kinds: Sequence[Pass], peers: tuple[str, ...] = PEERS
) -> list[Entry]:
    return [Entry(Case(kind, shape), peers) for shape in shapes for kind in kinds]


def _covering(sizes: Sequence[int], lengths: Sequence[Sequence[int]]) -> list[Shape]:
    """Each list of lengths has one for each combination of head size, mask and heads."""
    combinations = [*product(sizes, (NONE, CAUSAL), (MHA, LLAMA))]
    return [
        _shape(heads, length, size, mask, (BSHD, BHSD)[(lap + place + place // 2) % 2])
        for lap, each in enumerate(lengths)
        for place, ((size, mask, heads), length) in enumerate(zip(combinations, each, strict=True))
    ]


_PLAIN = _covering(
    (128, 64),
    [
        (4096, 5000, 8192, 4096, 3001, 4096, 4096, 8192),
        (1024, 2048, 1000, 1024, 2048, 1000, 1024, 2048),
        (16384, 12000, 32768, 16384, 32768, 16384, 20000, 16384),
    ],
)
# cuDNN's FP8 backward pass takes no other head size on Hopper.
_FP8 = _covering(
    (128,), [(4096, 5000, 4096, 8192), (1024, 2048, 1000, 2048), (16384, 16384, 16384, 32768)]
)
_FP8_OTHER_SIZES = [
    _shape(MHA, 4096, 64, NONE, BSHD),
    _shape(LLAMA, 3000, 64, CAUSAL, BHSD),
    _shape(MHA, 8192, 256, CAUSAL, BSHD),
]
_WIDE = [
    _shape(MHA, 4096, 256, NONE, BHSD),
    _shape(MHA, 4096, 192, CAUSAL, BSHD, value_size=128),
    _shape((16, 8), 8192, 256, CAUSAL, BSHD),
    _shape(MHA, 2048, 192, NONE, BHSD, value_size=128),
    _shape((16, 8), 1000, 256, CAUSAL, BSHD),
    _shape(MHA, 12000, 192, CAUSAL, BSHD, value_size=128),
]
_OPTIONS = [
    _shape(LLAMA, 8192, 128, CAUSAL, BSHD, variant=Variant.WINDOW),
    _shape(MHA, 4096, 128, CAUSAL, BHSD, variant=Variant.ALIBI),
    _shape(MHA, 2048, 128, NONE, BHSD, variant=Variant.BIAS),
    _shape(MHA, 2048, 128, CAUSAL, BSHD, variant=Variant.DROPOUT),
    _shape(MHA, 2048, 128, NONE, BSHD, variant=Variant.PADDED),
    replace(_shape(LLAMA, 4096, 128, CAUSAL, BSHD, variant=Variant.PACKED), batch=6),
    _shape(LLAMA, 4096, 128, CAUSAL, BSHD, variant=Variant.DETERMINISTIC),
    _shape(MHA, 3000, 64, CAUSAL, BHSD, variant=Variant.WINDOW),
    _shape(MHA, 2000, 64, CAUSAL, BSHD, variant=Variant.ALIBI),
    _shape(MHA, 1000, 64, CAUSAL, BSHD, variant=Variant.BIAS),
    _shape(MHA, 1024, 64, NONE, BHSD, variant=Variant.DROPOUT),
    _shape(MHA, 5000, 64, CAUSAL, BHSD, variant=Variant.PADDED),
    _shape(MHA, 1024, 64, NONE, BSHD, variant=Variant.PACKED),
    _shape(MHA, 3000, 64, NONE, BHSD, variant=Variant.DETERMINISTIC),
]
_MODS = [
    _shape(LLAMA, 4096, 128, CAUSAL, BSHD, variant=Variant.SOFTCAP),
    _shape(LLAMA, 8192, 128, CAUSAL, BSHD, variant=Variant.DOCUMENTS),
    _shape(MHA, 4096, 128, NONE, BHSD, variant=Variant.PREFIX_LM),
    _shape(MHA, 2048, 128, CAUSAL, BHSD, variant=Variant.RELATIVE_BIAS),
    _shape(MHA, 3000, 64, NONE, BHSD, variant=Variant.SOFTCAP),
    _shape(MHA, 5000, 64, NONE, BHSD, variant=Variant.DOCUMENTS),
    _shape(LLAMA, 2000, 64, NONE, BSHD, variant=Variant.PREFIX_LM),
    _shape(MHA, 1024, 64, NONE, BSHD, variant=Variant.RELATIVE_BIAS),
]
_PORTABLE = [
    _shape(MHA, 4096, 128, NONE, BHSD),
    _shape(LLAMA, 8192, 128, CAUSAL, BSHD),
    _shape(MHA, 1024, 64, CAUSAL, BHSD),
    _shape(LLAMA, 3000, 64, NONE, BSHD),
]
# Each pair has the same tokens, in one long sequence or in several of the usual length.
_LONG = [
    replace(_shape((4, 4), length, 128, CAUSAL, BSHD, variant=variant), batch=LONG_LENGTH // length)
    for variant in (Variant.PLAIN, Variant.WINDOW)
    for length in (USUAL_LENGTH, LONG_LENGTH)
]


def _options() -> Iterator[Entry]:
    for shape in _OPTIONS:
        is_backward_only = shape.variant is Variant.DETERMINISTIC
        yield from _entries([shape], BF16[is_backward_only:])


def _decoding() -> Iterator[Entry]:
    def step(batch: int, keys: int, queries: int = 1, **more: Any) -> Shape:
        return replace(
            _shape(LLAMA, keys, 128, NONE, BSHD, new_queries=queries), batch=batch, **more
        )

    sizes = (16, 8192), (1, 32768), (64, 4096), (4, 3000)
    dense = [step(*size, layout=x) for size, x in zip((*sizes, (1, 2048)), cycle((BSHD, BHSD)))]
    paged = [step(*size, page_size=16) for size in sizes[:3]]
    paged += [step(*size, page_size=128, layout=BHSD) for size in ((8, 8192), (64, 2048), sizes[3])]
    split = [step(1, 2048, 64), step(4, 2048, 64, layout=BHSD)]
    narrow = [step(32, 8192, has_fp8_cache=True), step(64, 4096, has_fp8_cache=True, page_size=16)]
    fp8 = [step(16, 16384), step(1, 32768, layout=BHSD), step(64, 4096, page_size=128)]
    yield from _alternating(
        [_entries(shapes, BF16[:1]) for shapes in (dense, paged, narrow, split)]
        + [_entries(fp8, [Pass.FP8_FORWARD])]
    )


def _alternating(lists: Sequence[Sequence[Entry]]) -> Iterator[Entry]:
    return filter(None, chain(*zip_longest(*lists)))


def board(groups: Sequence[Group], is_small: bool) -> Board:
    """Small rows are for the CPU. They keep every option, and come once each."""
    portable = [Case(kind, shape, is_portable=True) for shape in _PORTABLE for kind in BF16]
    rows = {
        Group.BF16_FORWARD: _entries(_PLAIN, BF16[:1]),
        Group.BF16_BACKWARD: _entries(_PLAIN, BF16[1:]),
        Group.FP8_FORWARD: _entries(_FP8[:4] + _FP8_OTHER_SIZES + _FP8[4:], [Pass.FP8_FORWARD]),
        Group.FP8_BACKWARD: _entries(_FP8, [Pass.FP8_BACKWARD]),
        Group.WIDE: _entries(_WIDE, BF16),
        Group.OPTIONS: [*_options()],
        Group.MODS: _entries(_MODS, BF16),
        Group.DECODE: [*_decoding()],
        Group.PORTABLE: [Entry(case, (FLEX,)) for case in portable],
        # FlexAttention's block mask would be made from all the scores, which do not fit.
        Group.LONG: _entries(_LONG, BF16, tuple(x for x in PEERS if x != FLEX)),
    }
    chosen = {group: rows.get(group, []) for group in Group if group in groups}
    if is_small:
        return {group: [*dict.fromkeys(map(_shrunk, each))] for group, each in chosen.items()}
    return chosen


def _shrunk(entry: Entry) -> Entry:
    shape = entry.case.shape
    small = replace(
        shape,
        batch=min(shape.batch, 2),
        heads=2 * shape.heads // shape.kv_heads,
        kv_heads=2,
        length=40 if shape.length % 128 else 48,
        new_queries=shape.new_queries and min(shape.new_queries, 4),
    )
    return replace(entry, case=replace(entry.case, shape=small))


def running_order(rows: Board) -> list[Entry]:
    """The groups advance side by side. The passes of a shape stay together."""
    progress: dict[tuple[Shape, bool, bool], float] = {}

    def key(entry: Entry) -> tuple[Shape, bool, bool]:
        return entry.case.shape, entry.case.kind.is_fp8, entry.case.is_portable

    for group, entries in rows.items():
        runs = [next(run) for _, run in groupby(entries, key)]
        for place, entry in enumerate(runs):
            progress.setdefault(key(entry), place / len(runs) * _PACES.get(group, 1))
    order = {each: place for place, each in enumerate(sorted(progress, key=progress.__getitem__))}
    return sorted(dict.fromkeys(chain(*rows.values())), key=lambda entry: order[key(entry)])
