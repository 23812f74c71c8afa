"""Groups of real work, on models' own heads, through the calls that a PyTorch user makes."""

from dataclasses import replace
from typing import Any

from sdpa_graph.bench.entrants import PEERS
from sdpa_graph.bench.rows.drawing import Draw, Group, shape
from sdpa_graph.bench.rows.problem import Pass, Problem

# Llama 3 8B, 70B and 3.2 3B, Qwen2.5 7B and Qwen3 14B.
_LLMS = (32, 8, 128), (64, 8, 128), (24, 8, 128), (28, 4, 128), (40, 8, 128)
_GEMMA_3, _GEMMA_4 = ((16, 8, 256), (8, 4, 256)), ((16, 2, 512), (32, 4, 512), (8, 2, 512))
_DEEPSEEK = (32, 32, 192, 128), (16, 16, 192, 128)  # V3 over 4 and 8 GPUs
_LATENT = (128, 1, 576, 512), (64, 1, 576, 512), (16, 1, 576, 512)  # V3, GLM-5, V3 over 8 GPUs
_VIDEO = (12, 12, 128), (24, 24, 128)  # Wan 2.1 1.3B and HunyuanVideo
_IMAGE = (24, 24, 128), (24, 24, 64)  # FLUX.1 and Stable Diffusion 3
_ENCODERS = (12, 12, 64), (16, 16, 64)  # BERT and ViT, base and large
_SWIN = (4, 4, 32), (3, 3, 32), (6, 6, 32)  # the first stage of V2
_GPT_OSS, _SIGLIP, _ALPHAFOLD = (64, 8, 64), (16, 16, 72), (4, 4, 32)
_FRAME = 30 * 52  # the tokens of a latent frame of 480p video

_SERVING, _APART = [Pass.FORWARD], [Pass.FORWARD, Pass.BACKWARD]
# FlexAttention takes long to compile, so it races only where a mask or a bias calls for it.
_FLEX, _ALL = tuple(name for name in PEERS if name != "flex-fa4"), tuple(PEERS)


def _pretraining(d: Draw, **options: Any) -> list[Problem]:
    heads, sizes = d.pick(*_LLMS), ((8, 2048), (2, 8192), (1, 32768))
    return [shape(heads, batch, d.near(n, 128), causal=True, **options) for batch, n in sizes]


def _fp8_module(d: Draw) -> list[Problem]:
    causal = _pretraining(d, fp8_module=True)
    video = shape(d.pick(*_VIDEO), 1, d.near(32768, 128), fp8_module=True)
    return [*causal, replace(causal[-1], causal=False), video]


def _chunked_prefill(d: Draw) -> list[Problem]:
    heads, chunk = d.pick(*_LLMS), d.pick(2048, 1024, 4096)
    even = shape(heads, 2, chunk + d.near(10000), chunk, causal=True)
    sizes, chunks = (1, 16, d.pick(48, 24, 80, 112), 64, 256), d.lengths(4, 1000, 0.5)
    keys = tuple(map(sum, zip(chunks, d.lengths(4, 6000, 0.7), strict=True)))
    turn = d.near(384)  # of a chat, on a short history
    short = shape(heads, d.near(20), turn + d.near(600), turn, causal=True)
    return [
        *(replace(even, page_size=n, fp8=fp8) for fp8 in (False, True) for n in sizes),
        *(replace(short, page_size=n) for n in (1, 16, 64)),
        shape(heads, 4, keys, chunks, causal=True, packed=True, page_size=16),
        replace(even, page_size=16, fp8_cache=True),
    ]


def _mixed(d: Draw, chunk: int, decodes: int, context: int) -> Problem:
    queries = *[1] * d.near(decodes), d.near(chunk)
    keys = *d.lengths(len(queries) - 1, context, 0.7), queries[-1] + d.near(context)
    return shape(d.pick(*_LLMS), None, keys, queries, causal=True, packed=True, page_size=16)


def _skewed(d: Draw, longest: int, others: int, median: int) -> Problem:
    keys = d.near(longest), *d.lengths(d.near(others), median, 0.6)
    return shape(d.pick(*_LLMS), None, keys, 1, page_size=16)


def _even_decode(d: Draw) -> list[Problem]:
    keys = d.lengths(d.near(48), 4000, 0.05)
    plain = shape(d.pick(*_LLMS), None, keys, 1, page_size=d.pick(16, 32, 64))
    drafting = replace(plain, queries=d.pick(4, 2, 3, 5), causal=True)
    return [plain, drafting, replace(plain, fp8_cache=True)]


def _latent_decode(d: Draw) -> list[Problem]:
    keys = d.lengths(d.near(64), 6000, 0.2)
    return [shape(heads, None, keys, 1, latent=True, page_size=64) for heads in _LATENT[::2]]


def _top_k(d: Draw) -> list[Problem]:
    """A chunk of a prompt, and a sequence in training."""
    listed = {"causal": True, "latent": True, "top_k": 2048}
    chunk = shape(d.pick(*_LATENT[:2]), 1, d.near(24576), d.near(1024, 128), **listed)
    return [chunk, shape(_LATENT[1], 1, d.near(8192, 128), **listed)]


# fmt: off
GROUPS = {
    "llama": Group(_pretraining),
    "large-heads": Group(lambda d: [shape(d.pick(*x), 2, d.near(8192, 128), causal=True) for x in (_GEMMA_3, _DEEPSEEK)]),
    "video": Group(lambda d: [
        shape(d.pick(*_VIDEO), 1, d.near(21) * _FRAME),
        shape(d.pick(*_VIDEO), 2, d.pick(512, 256, 226), d.near(21) * _FRAME),
    ]),
    "sinks": Group(lambda d: [shape(_GPT_OSS, 2, d.near(8192, 128), causal=True, sinks=True, window=n) for n in (128, 0)]),
    "packed": Group(lambda d: [shape(d.pick(*_LLMS), None, d.lengths(d.near(48), 280, 0.9), causal=True, packed=True)]),
    "packed-short": Group(lambda d: [shape(d.pick(*_ENCODERS), None, d.lengths(d.near(512), 44, 0.5), packed=True)]),
    "vision": Group(lambda d: [
        shape(d.pick(*_ENCODERS), d.near(256), d.pick(197, 201, 257)),
        shape(_SIGLIP, d.near(32), d.pick(729, 1024, 576)),
    ]),
    "windows": Group(lambda d: [shape(d.pick(*_SWIN), d.near(4096, 64), 64, learned_bias=True)], peers=_FLEX),
    "pair-bias": Group(lambda d: [shape(_ALPHAFOLD, n := d.pick(384, 256, 512, 640), n, learned_bias=True)], peers=_FLEX),
    "block-sparse": Group(lambda d: [shape(d.pick(*_VIDEO), 1, d.near(16384, 128), block_size=128, blocks_seen=d.near(16))], peers=_ALL),
    "documents": Group(lambda d: [shape(d.pick(*_LLMS), 2, d.near(8192, 128), causal=True, documents=d.near(9))], peers=_ALL),
    "neighbourhood": Group(lambda d: [shape(d.pick(*_IMAGE), 1, d.pick(128, 96, 112) ** 2, neighbourhood=d.pick(17, 13, 25, 33))], peers=_ALL),
    "chunked-prefill": Group(_chunked_prefill, _SERVING, baseline="dense"),
    "mixed": Group(lambda d: [_mixed(d, 1920, 96, 1500), _mixed(d, 400, 112, 1000)], _SERVING),
    "skewed-decode": Group(lambda d: [_skewed(d, 100_000, 31, 600), _skewed(d, 30_000, 63, 1200)], _SERVING),
    "even-decode": Group(_even_decode, _SERVING),
    "latent-decode": Group(_latent_decode, _SERVING),
    "top-k": Group(_top_k, _APART, where=lambda x: x.problem.is_self_attention == (x.timed == Pass.BACKWARD)),
    "head-512": Group(lambda d: [shape(d.pick(*_GEMMA_4), 1, d.near(8192, 128), causal=True)], _APART, _FLEX),
    "shared-gpu": Group(lambda d: [shape(d.pick(*_LLMS), 2, d.near(6144, 128))], _APART, baseline="alone", busy=(1, 16)),
    "fp8-module": Group(_fp8_module, peers=(), baseline="bf16"),
}
