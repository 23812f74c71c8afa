"""One plan serves many shapes: the Hopper plans are checked against a stand-in for the driver."""

import random

import pytest
import torch

import sdpa_graph
from sdpa_graph.pytorch.graphs import attention as graphs
from sdpa_graph.pytorch.ops import launches
from sdpa_graph.pytorch.runtime import cache, planning
from tests.pytorch.support import GPU, INTERPRETER, assert_matches_float64, call_of, on, randn
from tests.support.recording_driver import RecordingDriver


@pytest.fixture
def gpu(monkeypatch):
    return RecordingDriver(monkeypatch)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def training(draw):
    batch, length = draw.randint(1, 16), draw.randint(65, 4096)
    return meta(batch, length, 3, 16, 128).permute(2, 0, 3, 1, 4), {"is_causal": True}


def padded(draw):
    batch, length = draw.randint(1, 16), draw.randint(65, 4096)
    mask = meta(batch, 1, 1, length, dtype=torch.bool)
    return meta(3, batch, 16, length, 64), {"attn_mask": mask, "window": (255, 0)}


def packed(draw):
    count, tokens = draw.randint(1, 30), draw.randint(2000, 9000)
    starts, longest = meta(count + 1, dtype=torch.int32), draw.randint(200, 2000)
    options = {"cu_seqlens": starts, "max_seqlen": longest, "is_causal": True}
    return meta(3, tokens, 16, 128), options


def decoding(draw):
    batch, keys = draw.randint(1, 64), draw.randint(2, 30000)
    return (meta(batch, 32, 1, 128), *meta(2, batch, 8, keys, 128)), {"enable_gqa": True}


def paged(draw):
    batch, entries = draw.randint(1, 64), draw.randint(2, 500)
    table, lengths = meta(batch, entries, dtype=torch.int32), meta(batch, dtype=torch.int32)
    options = {"page_table": table, "seqlens_kv": lengths, "enable_gqa": True}
    return (meta(batch, 32, 1, 128), *meta(2, 9000, 8, 16, 128)), options


def modded(draw):
    batch, length, reach = draw.randint(2, 16), draw.randint(65, 4096), draw.randint(2, 4096)
    document, table = meta(batch, length, dtype=torch.int32), meta(16, 32, dtype=torch.float32)
    return meta(3, batch, 16, length, 64), {
        "score_mod": lambda score, b, h, i, j: score + table[h, (i - j).clamp(0, 31)],
        "mask_mod": lambda b, h, i, j: (i - j < reach) & (document[b, i] == document[b, j]),
    }


def request(workload, draw, direction):
    operands, options = workload(draw)
    call = call_of(*operands, **options)
    o, lse = launches.empty_results(call).values()
    tensors = call.tensors | {"o": o, "lse": lse}
    if direction is graphs.backward:
        wanted = [name for name, x in call.tensors.items() if x.is_floating_point()]
        tensors |= {"d_o": o} | launches.empty_gradients(call, wanted)
    graph = cache.CachedGraph("graph", direction)
    return graph.describe(call.options, tensors, call.integers, "triton")._replace(device=0)


# How many kernels there are, counting every stage.
SWEEPS = [
    (training, graphs.forward, 2),
    (training, graphs.backward, 5),
    (padded, graphs.forward, 6),
    (padded, graphs.backward, 9),
    (packed, graphs.forward, 4),
    (packed, graphs.backward, 10),
    (modded, graphs.forward, 7),
    (modded, graphs.backward, 13),
    (decoding, graphs.forward, 4),
    (paged, graphs.forward, 6),  # a large batch has programs of two warps, split or not
]


@pytest.mark.parametrize(("workload", "direction", "kernels"), SWEEPS)
def test_200_shapes_share_a_few_kernels_and_plans(gpu, workload, direction, kernels):
    draw, known = random.Random(0), planning.Planner()
    for _ in range(200):
        known.launch(request(workload, draw, direction))
    assert len(gpu.kernels) == kernels
    assert gpu.plans <= (5 if workload is paged else 4)


@pytest.mark.parametrize(("workload", "direction"), [sweep[:2] for sweep in SWEEPS])
def test_a_replayed_plan_launches_what_a_fresh_one_does(gpu, workload, direction):
    draw, known, replays = random.Random(1), planning.Planner(), 0
    while replays < 4:
        arguments, plans = request(workload, draw, direction), gpu.plans
        replayed = known.launch(arguments)
        if gpu.plans == plans:
            replays += 1
            fresh = planning.Planner().launch(arguments)
            assert gpu.record(*replayed[:2]) == gpu.record(*fresh[:2])


@on(INTERPRETER, GPU)
def test_replayed_plans_give_right_results(backend, device):
    torch.manual_seed(0)
    for batch, queries, keys in [
        (1, 70, 70),
        (2, 70, 70),
        (3, 90, 131),
        (1, 130, 67),
        (2, 66, 200),
    ]:
        q = randn(batch, queries, 2, 64, device=device).transpose(1, 2)
        k, v = randn(2, batch, 1, keys, 64, device=device)
        options = {"is_causal": True, "alignment": "bottom_right", "window": (80, None)}
        assert_matches_float64(q, k, v, backend, **options)


@pytest.mark.gpu
def test_a_sweep_on_the_gpu_compiles_a_handful_of_kernels(compilations, monkeypatch, tmp_path):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(planning, "_binaries", {})
    monkeypatch.setattr(launches, "_FORWARD", cache.CachedGraph("attention", graphs.forward))
    draw = random.Random(0)
    for _ in range(200):
        batch, length = draw.randint(1, 8), draw.randint(2, 2048)
        q, k, v = torch.randn(3, batch, 8, length, 64, dtype=torch.bfloat16, device="cuda")
        o = sdpa_graph.attention(q, k, v, is_causal=True).float()
        want = torch.nn.functional.scaled_dot_product_attention(
            q.float(), k.float(), v.float(), is_causal=True
        )
        assert (o - want).norm() < 0.004 * want.norm()
    assert 1 <= len(compilations) <= 5
