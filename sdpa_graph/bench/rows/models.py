"""Groups of real work, on models' own heads, through the calls that a PyTorch user makes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from sdpa_graph.bench.entrants import PEERS
from sdpa_graph.bench.rows.drawing import Draw, shape
from sdpa_graph.bench.rows.problem import Pass, Problem, Row

GROUPS: dict[str, Callable[[Draw], list[Row]]] = {}

# Llama 3 8B, 70B and 3.2 3B, Qwen2.5 7B and Qwen3 14B.
_LLMS = (32, 8, 128), (64, 8, 128), (24, 8, 128), (28, 4, 128), (40, 8, 128)
# Wan 2.1 1.3B and HunyuanVideo.
_VIDEO_MODELS = (12, 12, 128), (24, 24, 128)
_LATENT = 1, 576, 512
_TRAINING, _SERVING = (Pass.FORWARD, Pass.STEP), (Pass.FORWARD,)
# FlexAttention takes long to compile, so it races only where a mask or a bias calls for it.
_LIBRARIES = tuple(name for name in PEERS if not name.startswith("flex"))
_WITH_FLEX, _ALL = (*_LIBRARIES, "flex"), tuple(PEERS)


def _group(rows: Callable[[Draw], list[Row]]) -> Callable[[Draw], list[Row]]:
    GROUPS[rows.__name__.replace("_", "-")] = rows
    return rows


def _rows(
    problems: Iterable[Problem],
    passes: Sequence[Pass] = _TRAINING,
    peers: tuple[str, ...] = _LIBRARIES,
    **more: Any,
) -> list[Row]:
    # `attention` takes no FP8 operands.
    return [
        Row(p, timed, "graph" if p.fp8 or p.fp8_cache else "attention", peers, **more)
        for p in problems
        for timed in passes
    ]


def _pretraining(draw: Draw, **options: Any) -> list[Problem]:
    heads, sizes = draw.pick(*_LLMS), ((8, 2048), (2, 8192), (1, 32768))
    return [shape(heads, batch, draw.near(n, 128), causal=True, **options) for batch, n in sizes]


@_group
def llama(draw: Draw) -> list[Row]:
    return _rows(_pretraining(draw))


@_group
def large_heads(draw: Draw) -> list[Row]:
    gemma = draw.pick((16, 8, 256), (8, 4, 256), (16, 2, 256))  # 3 12B and 4B; Qwen3-Next
    deepseek = draw.pick((32, 32, 192, 128), (16, 16, 192, 128))  # V3 over 4 and 8 GPUs
    return _rows(shape(heads, 2, draw.near(8192, 128), causal=True) for heads in (gemma, deepseek))


@_group
def video(draw: Draw) -> list[Row]:
    heads, tokens = draw.pick(*_VIDEO_MODELS), draw.near(21) * 30 * 52  # latent frames of 480p
    return _rows([shape(heads, 1, tokens), shape(heads, 2, draw.pick(512, 256, 226), tokens)])


@_group
def sinks(draw: Draw) -> list[Row]:
    """gpt-oss, whose layers alternate between a window and all the keys."""
    batch, length = draw.pick((2, 8192), (4, 4096))
    full = shape((64, 8, 64), batch, draw.near(length, 128), causal=True, sinks=True)
    return _rows([replace(full, window=128), full])


@_group
def packed(draw: Draw) -> list[Row]:
    lengths = draw.lengths(draw.near(48), draw.near(280), 0.9)
    return _rows([shape(draw.pick(*_LLMS), len(lengths), lengths, causal=True, packed=True)])


@_group
def packed_short(draw: Draw) -> list[Row]:
    encoder = draw.pick((12, 12, 64), (16, 16, 64))  # BERT base and large
    lengths = draw.lengths(draw.near(512), draw.near(44), 0.5)
    return _rows([shape(encoder, len(lengths), lengths, packed=True)])


@_group
def vision(draw: Draw) -> list[Row]:
    vit = shape(draw.pick((12, 12, 64), (16, 16, 64)), draw.near(256), draw.pick(197, 201, 257))
    siglip = shape((16, 16, 72), draw.near(32), draw.pick(729, 1024, 576))
    return _rows([vit, siglip])


@_group
def windows(draw: Draw) -> list[Row]:
    """The first stages of Swin V2."""
    heads, count = draw.pick((4, 4096), (3, 4096), (6, 2048), (8, 2048))
    return _rows(
        [shape((heads, heads, 32), draw.near(count, 64), 64, learned_bias=True)], peers=_WITH_FLEX
    )


@_group
def pair_bias(draw: Draw) -> list[Row]:
    """AlphaFold's triangle attention: a sequence for each residue."""
    residues = draw.pick(384, 256, 512, 640)
    return _rows([shape((4, 4, 32), residues, residues, learned_bias=True)], peers=_WITH_FLEX)


@_group
def block_sparse(draw: Draw) -> list[Row]:
    blocks = {"block_size": 128, "blocks_seen": draw.near(16)}
    return _rows([shape(draw.pick(*_VIDEO_MODELS), 1, draw.near(16384, 128), **blocks)], peers=_ALL)


@_group
def documents(draw: Draw) -> list[Row]:
    heads, length = draw.pick(*_LLMS), draw.near(8192, 128)
    return _rows([shape(heads, 2, length, causal=True, documents=draw.near(9))], peers=_ALL)


@_group
def neighbourhood(draw: Draw) -> list[Row]:
    heads = draw.pick((24, 24, 128), (24, 24, 64))  # FLUX.1 and Stable Diffusion 3
    side, seen = draw.pick(128, 96, 112), draw.pick(17, 13, 25, 33)
    return _rows([shape(heads, 1, side**2, neighbourhood=seen)], peers=_ALL)


@_group
def chunked_prefill(draw: Draw) -> list[Row]:
    heads, chunk = draw.pick(*_LLMS), draw.pick(2048, 1024, 4096)
    even = shape(heads, 2, chunk + draw.near(10000), chunk, causal=True)
    sizes = 1, 16, draw.pick(48, 24, 80, 112), 64, 256
    problems = [replace(even, page_size=n, fp8=fp8) for fp8 in (False, True) for n in sizes]
    chunks = draw.lengths(4, 1000, 0.5)
    keys = tuple(map(sum, zip(chunks, draw.lengths(4, 6000, 0.7), strict=True)))
    problems.append(shape(heads, 4, keys, chunks, causal=True, packed=True, page_size=16))
    problems.append(replace(even, page_size=16, fp8_cache=True))
    return _rows(problems, _SERVING, baseline="dense")


@_group
def mixed(draw: Draw) -> list[Row]:
    """One chunk of a prompt among many decodes."""
    heads = draw.pick(*_LLMS)

    def batch(chunk: int, decodes: int, context: int) -> Problem:
        queries = *[1] * decodes, chunk
        keys = *draw.lengths(decodes, context, 0.7), chunk + draw.near(context)
        return shape(heads, decodes + 1, keys, queries, causal=True, packed=True, page_size=16)

    sizes = (1920, 96, 1500), (400, 112, 1000)
    return _rows([batch(*map(draw.near, each)) for each in sizes], _SERVING)


@_group
def skewed_decode(draw: Draw) -> list[Row]:
    heads = draw.pick(*_LLMS)

    def batch(longest: int, others: int, median: int) -> Problem:
        keys = longest, *draw.lengths(others, median, 0.6)
        return shape(heads, len(keys), keys, 1, page_size=16)

    sizes = (100_000, 31, 600), (30_000, 63, 1200)
    return _rows([batch(*map(draw.near, each)) for each in sizes], _SERVING)


@_group
def even_decode(draw: Draw) -> list[Row]:
    keys = draw.lengths(draw.near(48), draw.near(4000), 0.05)
    plain = shape(draw.pick(*_LLMS), len(keys), keys, 1, page_size=draw.pick(16, 32, 64))
    drafting = replace(plain, queries=draw.pick(4, 2, 3, 5), causal=True)
    return _rows([plain, drafting, replace(plain, fp8_cache=True)], _SERVING)


@_group
def latent_decode(draw: Draw) -> list[Row]:
    """DeepSeek V3, whole and over 8 GPUs."""
    keys = draw.lengths(draw.near(64), draw.near(6000), 0.2)
    problems = (
        shape((n, *_LATENT), len(keys), keys, 1, latent=True, page_size=64) for n in (128, 16)
    )
    return _rows(problems, _SERVING)


@_group
def top_k(draw: Draw) -> list[Row]:
    """A chunk of a prompt in DeepSeek V3.2 or GLM-5, and a sequence in training."""
    listed = {"causal": True, "latent": True, "top_k": 2048}
    heads = draw.pick(128, 64), *_LATENT
    chunk = shape(heads, 1, draw.near(24576), draw.near(1024, 128), **listed)
    training = shape((64, *_LATENT), 1, draw.near(8192, 128), **listed)
    return _rows([chunk], _SERVING) + _rows([training], [Pass.BACKWARD])


@_group
def head_512(draw: Draw) -> list[Row]:
    heads = draw.pick((16, 2, 512), (32, 4, 512), (8, 2, 512))  # Gemma 4's global layers
    problem = shape(heads, 1, draw.near(8192, 128), causal=True)
    return _rows([problem], [Pass.FORWARD, Pass.BACKWARD], _WITH_FLEX)


@_group
def shared_gpu(draw: Draw) -> list[Row]:
    """As while a collective overlaps attention."""
    problem = shape(draw.pick(*_LLMS), 2, draw.near(6144, 128))
    rows = _rows([problem], [Pass.FORWARD, Pass.BACKWARD], baseline="alone")
    return [replace(row, busy_processors=n) for n in (1, draw.pick(16, 4, 8)) for row in rows]


@_group
def fp8_module(draw: Draw) -> list[Row]:
    unmasked = shape(draw.pick(*_VIDEO_MODELS), 1, draw.near(32768, 128), fp8_module=True)
    return _rows([*_pretraining(draw, fp8_module=True), unmasked], peers=(), baseline="bf16")
