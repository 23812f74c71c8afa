"""Under block scaling, padding that is only masked reaches no scale, whatever hides it."""

import math
from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_graph
from sdpa_graph.frontend.pygraph import builder_of
from sdpa_graph.nodes.sizes import as_traced
from tests.pytorch.fp8.support import (
    E4M3,
    ROUNDING,
    assert_accurate,
    assert_same,
    batch_of,
    error,
    limit,
    module_of,
    step,
    with_shared_offset,
)
from tests.pytorch.support import DEVICES, GPU, INTERPRETER, REFERENCE, on

everywhere = on(REFERENCE, pytest.param(*INTERPRETER.values, marks=pytest.mark.slow), GPU)
on_each_device = pytest.mark.parametrize("device", DEVICES)
LOWEST = torch.finfo(torch.float32).min
HEADS, QUERIES, KEYS = 4, 70, 300


def grouped_batch(device, queries=QUERIES, value_heads=1):
    """The keys share an offset, which a wrong mean would leave in them."""
    batch = with_shared_offset(batch_of(device, shape=(2, HEADS, KEYS, 64)), 20)
    batch |= {name: batch[name][:, :, :queries] for name in ("q", "d_o")}
    return batch | {"k": batch["k"][:, :2], "v": batch["v"][:, :value_heads]}


def repeatable_module(device, backend="auto"):
    return partial(module_of("block", device, backend), enable_gqa=True, deterministic=True)


def filled(batch, filling, keys=None, queries=None):
    """`keys` and `queries` are true for the rows that are padding."""
    padding = {"k": keys, "v": keys, "q": queries, "d_o": queries}
    return {
        name: x if padding[name] is None else x.masked_fill(padding[name][..., None], filling)
        for name, x in batch.items()
    }


def assert_padding_is_ignored(attend, batch, options, **padding):
    found = step(attend, batch, **options)
    assert_accurate("block", found, batch, **options)
    for filling in (1e4, math.nan):
        assert_same(step(attend, filled(batch, filling, **padding), **options), found)


def additive(shown, filling, dtype=torch.float32):
    return torch.zeros_like(shown, dtype=dtype).masked_fill(~shown, filling)


def padded_keys(device):
    """(batch, keys): on the left of one sequence, and on the right of the other."""
    j = torch.arange(KEYS, device=device)
    return torch.stack([j < 100, j >= 200])


def hiding(kind, is_key):
    """Options that show no other keys than these, which are (batch, keys)."""
    device = is_key.device
    sizes = (torch.arange(n, device=device) for n in (HEADS, QUERIES, KEYS))
    h, i, j = torch.meshgrid(*sizes, indexing="ij")
    row = is_key[:, None, None]
    by_head, by_query = row & ((h + i + j) % 5 == 0), row & ((i + j) % 3 > 0)[0]
    bias = (i - j).cos()

    def mask_mod(b, h, i, j):
        return is_key[b, j]

    masks = {
        "one row": row,
        "expanded": row.expand(-1, HEADS, QUERIES, -1),
        "by query": by_query,
        "by head": by_head,
        "-inf in one row": additive(row, -math.inf),
        "-inf by head": additive(by_head, -math.inf) + bias,
        "lowest in one row": additive(row, LOWEST),
        "lowest of bf16": additive(by_query, torch.finfo(torch.bfloat16).min, torch.bfloat16),
        "lowest of fp16": additive(by_query, torch.finfo(torch.float16).min, torch.float16),
        "-1e9": additive(by_query, -1e9) + bias,
        "-1e4": additive(by_query, -1e4),
        "0 under 1e4": additive(row, -1e4) + 1e4,
    }
    others = {
        "mask_mod": {"mask_mod": mask_mod},
        "mask_mod by head": {"mask_mod": lambda b, h, i, j: is_key[b, j] & ((h + i + j) % 5 == 0)},
        "mask_mod beside a bias": {"mask_mod": mask_mod, "attn_mask": bias},
        "both mods": {"mask_mod": mask_mod, "score_mod": lambda s, b, h, i, j: s + bias[h, i, j]},
        "lowest beside ALiBi": {"attn_mask": additive(row, LOWEST), "alibi": True},
        "mask_mod and lengths": {
            "mask_mod": lambda b, h, i, j: j >= 100 - 100 * b,
            "seqlens_kv": torch.tensor([KEYS, 200], device=device),
        },
    }
    return {"attn_mask": masks[kind]} if kind in masks else others[kind]


@everywhere
@pytest.mark.parametrize(
    "kind",
    [
        *("one row", "expanded", "by query", "by head", "-inf in one row", "-inf by head"),
        *("lowest in one row", "lowest of bf16", "lowest of fp16", "-1e9", "-1e4", "0 under 1e4"),
        *("mask_mod", "mask_mod by head", "mask_mod beside a bias", "both mods"),
        *("lowest beside ALiBi", "mask_mod and lengths"),
    ],
)
def test_keys_that_no_query_weighs(backend, device, kind):
    attend, options = repeatable_module(device, backend), hiding(kind, ~padded_keys(device))
    keys = padded_keys(device)[:, None]
    assert_padding_is_ignored(attend, grouped_batch(device), options, keys=keys)


@everywhere
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("kind", ["one row", "-inf in one row", "mask_mod"])
def test_left_padding_under_a_causal_mask(backend, device, kind, has_sinks):
    """Only the two masks together leave a query without keys."""
    is_token = torch.arange(KEYS, device=device) >= torch.tensor([[3], [100]], device=device)
    options = hiding(kind, is_token) | {"is_causal": True}
    if has_sinks:
        options["sinks"] = torch.linspace(-1, 2, HEADS, device=device)
    attend, padding = repeatable_module(device, backend), ~is_token[:, None]
    batch = grouped_batch(device, KEYS)
    assert_padding_is_ignored(attend, batch, options, keys=padding, queries=padding)


@everywhere
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("kind", ["one row", "lowest in one row", "mask_mod"])
def test_padded_queries_that_still_see_keys(backend, device, kind, is_causal):
    """A mask of the keys leaves them results, which no loss reads."""
    is_token = torch.arange(KEYS, device=device) < torch.tensor([[70], [290]], device=device)
    options = hiding(kind, is_token) | {"is_causal": is_causal}
    attend, padding = repeatable_module(device, backend), ~is_token[:, None]
    batch = filled(grouped_batch(device, KEYS), 0.0, queries=padding)
    padded = filled(batch, 1e4, keys=padding, queries=padding) | {"d_o": batch["d_o"]}
    got, want = (step(attend, x, **options) for x in (padded, batch))
    assert_accurate("block", want, batch, **options)
    assert_same(*(found["o"] * is_token[:, None, :, None] for found in (got, want)))
    # Beside huge scores, backward takes its guarded loop, in which the odd rounding tips.
    for name in ("d_q", "d_k", "d_v"):
        assert error(got[name], want[name].double()) < ROUNDING[E4M3] / 4, name


@everywhere
def test_keys_that_only_the_window_of_a_hidden_query_reaches(backend, device):
    is_query = torch.arange(KEYS, device=device) < 150
    options = {"attn_mask": is_query[:, None], "window": (20, 5)}
    keys = torch.arange(KEYS, device=device) >= 155
    attend, batch = repeatable_module(device, backend), grouped_batch(device, KEYS)
    assert_padding_is_ignored(attend, batch, options, keys=keys, queries=~is_query)


@everywhere
def test_each_group_of_heads_has_padding_of_its_own(backend, device):
    is_key, batch = ~padded_keys(device), grouped_batch(device, value_heads=2)
    options = {"mask_mod": lambda b, h, i, j: is_key[h // 2, j]}
    assert_padding_is_ignored(repeatable_module(device, backend), batch, options, keys=~is_key)


@everywhere
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("varies_by_head", [False, True])
def test_packed_sequences(backend, device, is_causal, varies_by_head):
    batch = with_shared_offset(batch_of(device, shape=(340, 2, 64)), 20)
    starts = torch.tensor([0, 30, 30, 300, 340], device=device)
    is_token = torch.arange(340, device=device) % 7 > 1

    def mask_mod(b, h, i, j):
        are_tokens = is_token[starts[b] + i] & is_token[starts[b] + j]
        return are_tokens & ((i + j + h) % 3 > 0) if varies_by_head else are_tokens

    options = {"cu_seqlens": starts, "is_causal": is_causal, "mask_mod": mask_mod}
    attend, padding = repeatable_module(device, backend), ~is_token[:, None]
    assert_padding_is_ignored(attend, batch, options, keys=padding, queries=padding)


@on_each_device
def test_a_block_mask(device):
    batch, is_key = grouped_batch(device), ~padded_keys(device)
    mask = create_block_mask(lambda b, h, i, j: is_key[b, j], 2, None, QUERIES, KEYS, device)
    attend = partial(repeatable_module(device), mask_mod=mask)
    assert_same(step(attend, filled(batch, 1e4, keys=~is_key[:, None])), step(attend, batch))


@everywhere
@pytest.mark.parametrize("filling", [LOWEST, -1e9, -1e4])
def test_a_row_that_is_low_everywhere_keeps_every_key(backend, device, filling):
    """The first 128 keys have weight in row 392 alone."""
    batch, mask = batch_of(device, shape=(1, 8, 441, 64)), torch.zeros(441, 441, device=device)
    mask[:, :128] = mask[392] = filling
    found = step(module_of("block", device, backend), batch, attn_mask=mask)
    eager = step(
        lambda q, k, v: (q @ k.mT / 8 + mask).softmax(-1) @ v,
        {name: x.float() for name, x in batch.items()},
    )
    for name, want in eager.items():
        own = 392 if name in ("o", "d_q") else slice(128)
        for rows in (slice(None), own):
            assert error(found[name][0, :, rows], want[0, :, rows]) < limit("block", name), name


@on_each_device
@pytest.mark.parametrize("source", ["product", "score_mod", "alibi"])
def test_a_key_whose_score_makes_up_for_its_bias_stays(device, source):
    q, k, v, _ = batch_of(device, shape=(1, 1, 2, 64), q=0, k=0).values()
    q, options, bias = q[:, :, :1], {}, -256 if source == "product" else -16384
    if source == "product":
        q[..., 0], k[:, :, 0, 0] = 8, -bias
    elif source == "score_mod":
        options["score_mod"] = lambda s, b, h, i, j: s + bias * j
    else:
        options["alibi"] = torch.tensor([float(-bias)], device=device)
    mask = torch.tensor([[bias, 0.0]], device=device)
    o = module_of("block", device)(q, k, v, mask, **options)
    assert error(o, v.double().mean(2, keepdim=True)) < limit("block", "o")


@on_each_device
@pytest.mark.parametrize("kind", ["mask_mod", "lowest of bf16"])
def test_compiled(device, kind):
    batch, attend = grouped_batch(device), repeatable_module(device)
    attend = partial(attend, **hiding(kind, ~padded_keys(device)))
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *operands: attend(*operands), backend="aot_eager", fullgraph=True
    )
    padded = filled(batch, 1e4, keys=padded_keys(device)[:, None])
    assert_same(step(compiled, padded), step(attend, batch))


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_padding():
    batch, is_key = grouped_batch("cuda"), torch.ones(2, KEYS, dtype=torch.bool, device="cuda")
    attend = partial(repeatable_module("cuda"), mask_mod=lambda b, h, i, j: is_key[b, j])
    static = {name: x.clone() for name, x in batch.items()}
    step(attend, static)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(attend, static)
    is_key.copy_(~padded_keys("cuda"))
    for name, x in filled(batch, 1e4, keys=~is_key[:, None]).items():
        static[name].copy_(x)
    graph.replay()
    assert_same(found, step(attend, {name: x.clone() for name, x in batch.items()}))


def probes_of(length=4096, target="sm_90", **options):
    """The graphs of 16-bit attention in a step of 2 sequences and 8 heads."""
    q = torch.empty(2, 8, length, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with sdpa_graph.record(target) as graphs:
        module_of("block")(q, q, q, **options).sum().backward()
    kinds = {"sdpa", "sdpa_backward"}
    return [x for x in graphs if any(node.KIND in kinds for node in builder_of(x).graph.nodes)]


def dim_of_queries(probe):
    return next(x.dim[:3] for x in builder_of(probe).graph.tensors if x.name == "query")


def meta_mask(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("options", "dims"),
    [
        ({}, []),
        ({"is_causal": True, "score_mod": lambda s, b, h, i, j: s + i, "alibi": True}, []),
        ({"attn_mask": meta_mask(2, 1, 1, 4096, dtype=torch.bool)}, []),
        (
            {"attn_mask": meta_mask(2, 1, 1, 4096, dtype=torch.bool), "is_causal": True},
            [(2, 1, 4096)],
        ),
        ({"attn_mask": meta_mask(2, 1, 1, 4096)}, [(2, 1, 1)] * 2),
        ({"attn_mask": meta_mask(4096, 4096).expand(2, 8, -1, -1)}, [(1, 1, 4096)] * 2),
        ({"mask_mod": lambda b, h, i, j: i // 100 == j // 100}, [(1, 1, 4096)] * 2),
        ({"mask_mod": lambda b, h, i, j: i - j < 100 * h}, [(1, 8, 4096)] * 2),
    ],
)
def test_a_mask_is_evaluated_only_along_the_axes_on_which_it_varies(options, dims):
    assert [dim_of_queries(probe) for probe in probes_of(**options)] == dims


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_a_float_mask_is_not_copied(target):
    mask = meta_mask(2**14, 2**14, dtype=torch.bfloat16)
    sizes = [
        as_traced(probe._plan_of_call().kernels.workspace_bytes)
        for probe in probes_of(2**14, target, attn_mask=mask)
    ]
    assert len(sizes) == 2
    assert max(sizes) < mask.numel() / 50
