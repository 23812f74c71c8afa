"""The block recipe's quantisers, beside float64, one sequence at a time."""

import math
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

import sdpa_graph
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.sizes import as_traced
from sdpa_graph.pytorch.fp8 import quantisers
from sdpa_graph.pytorch.runtime import planning
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, call_of, on
from tests.support.machine_code import assembler_log, instructions

everywhere = on(REFERENCE, INTERPRETER, GPU)
EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}

# One sequence is so much longer than the others that its programs loop.
_FEW, _MANY = [0, 1, 2, 695, 696, 697, 700], [0, 2, 3, 1390, 1391, 1395, 1400]
# The arguments, and then each sequence's queries and keys as (start, first live, stop).
LAYOUTS = {
    "dense": ({}, [(0, 0, 37)] * 2, [(0, 0, 300)] * 2),
    "causal": ({"is_causal": True}, [(0, 0, 37)] * 2, [(0, 0, 37)] * 2),
    "padded": (
        {"seqlens_q": [20, 0, 37], "seqlens_kv": [257, 9, 0]},
        [(0, 0, 20), (0, 0, 0), (0, 0, 37)],
        [(0, 0, 257), (0, 0, 0), (0, 0, 0)],
    ),
    "window": (
        {"seqlens_kv": [300, 30], "window": (5, 0), "alignment": "bottom_right"},
        [(0, 0, 37)] * 2,
        [(0, 258, 300), (0, 0, 30)],
    ),
    "packed": (
        {"cu_seqlens": [1, 4, 4, 35], "cu_seqlens_kv": [2, 21, 21, 290]},
        [(1, 0, 3), (4, 0, 0), (4, 0, 31)],
        [(2, 0, 19), (21, 0, 0), (21, 0, 269)],
    ),
    "skewed": (
        {"queries": 700, "keys": 1400, "cu_seqlens": _FEW, "cu_seqlens_kv": _MANY},
        [(start, 0, stop - start) for start, stop in pairwise(_FEW)],
        [(start, 0, stop - start) for start, stop in pairwise(_MANY)],
    ),
    "gaps": (
        {
            "cu_seqlens": [0, 30, 37],
            "cu_seqlens_kv": [0, 290, 300],
            "seqlens_q": [3, 7],
            "seqlens_kv": [260, 4],
            "max_seqlen": 7,
            "max_seqlen_kv": 260,
        },
        [(0, 0, 3), (30, 0, 7)],
        [(0, 0, 260), (290, 0, 4)],
    ),
}


def random_call(backend, device, batch=2, queries=37, keys=300, features=(24, 40), **arguments):
    """Q has 4 heads, K has 2 and V has 1, and rows come before heads in memory."""
    torch.manual_seed(0)
    home = "meta" if device == "meta" else "cpu"
    shapes = (queries, 4, features[0]), (keys, 2, features[0]), (keys, 1, features[1])
    operands = [
        torch.randn(batch, *shape, device=home).to(device, torch.bfloat16) for shape in shapes
    ]
    operands[1] += 3
    operands = [x[0] if "cu_seqlens" in arguments else x.transpose(1, 2) for x in operands]
    for name, x in arguments.items():
        arguments[name] = torch.tensor(x, device=device) if isinstance(x, list) else x
    return call_of(*operands, enable_gqa=True, backend=backend, **arguments)


def with_gradient(call):
    q = call.tensors["q"]
    rows = {name: torch.randn(q.shape[:3]) for name in ("score_max", "d_lse")}
    rows["score_sum_exp"] = (torch.rand(q.shape[:3]) * 20).exp2()
    rows["d_o"] = torch.randn(*q.shape[:3], call.tensors["v"].shape[3], device=q.device).bfloat16()
    return call._replace(tensors=call.tensors | {n: x.to(q.device) for n, x in rows.items()})


def sequence(x, b, span):
    return x[min(b, len(x) - 1), :, span[0] : span[0] + span[2]].cpu().double()


def dead_rows(x, spans):
    is_dead = torch.ones(x.shape[:3], dtype=torch.bool, device=x.device)
    for b, (start, first, stop) in enumerate(spans):
        is_dead[min(b, len(x) - 1), :, start + first : start + stop] = False
    return is_dead


def by_block(rows, blocks, size=256):
    padded = F.pad(rows, (0, blocks * size - rows.shape[1]))
    return padded.unflatten(1, (blocks, size)).amax(2, True)


def assert_near(got, want, size=None):
    """To fp32's rounding, which at the bottom of its range is absolute."""
    size = want.abs() if size is None else size
    assert ((got.cpu().double() - want).abs() <= 2e-6 * size + 2.0**-149).all()


def assert_int8(got, x, descale):
    assert ((got * descale - x).abs() <= 0.501 * descale + 127 * 2.0**-149).all()


def assert_e4m3(got, x, descale):
    assert ((got * descale - x).abs() <= (x.abs() * 1.001 / 16).maximum(descale / 1000)).all()


def assert_operands(call, found, queries, keys):
    for b, (of_q, of_k) in enumerate(zip(queries, keys, strict=True)):
        q = sequence(call.tensors["q"], b, of_q)
        k, v = (sequence(call.tensors[name], b, of_k) for name in "kv")
        live, mean = k[:, of_k[1] :], found["key_mean"][b].cpu().double()
        count = live.shape[1]
        live = live[:, torch.arange(min(count, 1024)) * max(count, 1024) // 1024]
        count = max(live.shape[1], 1)
        assert_near(mean, live.sum(1, True) / count, live.abs().sum(1, True) / count)

        descale = sequence(found["q_descale"], b, of_q)
        largest = by_block(q.abs().amax(2), -(-q.shape[1] // 64), 64)
        assert_near(descale, largest.expand(-1, -1, 64).flatten(1)[:, : q.shape[1]] / 127)
        assert_int8(sequence(found["q"], b, of_q), q, descale[..., None])
        terms = q * mean.repeat_interleave(2, 0)
        assert_near(sequence(found["score_offset"], b, of_q), terms.sum(2), terms.abs().sum(2))

        k = k - mean
        k[:, : of_k[1]] = v[:, : of_k[1]] = 0
        k_descale, v_descale = (found[f"{name}_descale"][b].cpu().double() for name in "kv")
        blocks, block = k_descale.shape[1], torch.arange(of_k[2]) // 256
        assert_near(k_descale, by_block(k.abs().amax(2), blocks) / 127)
        assert_int8(sequence(found["k"], b, of_k), k, k_descale[:, block])
        want = (by_block(v.norm(dim=2), blocks) / 448).log2().ceil().exp2()
        assert_near(v_descale, want)
        assert_e4m3(sequence(found["v"], b, of_k), v, v_descale[:, block])


def assert_gradient(call, found, queries):
    for b, span in enumerate(queries):
        got = {name: sequence(x, b, span) for name, x in found.items()}
        given = {
            name: sequence(call.tensors[name], b, span) for name in got.keys() - {"dO_descale"}
        }
        shift, total = given["score_max"], given["score_sum_exp"]
        lift = (0.8 * (total.log2() - 8).clamp(min=0)).floor() * math.log(2)
        assert_near(got["score_max"], shift + lift, shift.abs() + lift)
        total = total * (shift - got["score_max"]).exp()
        assert_near(got["score_sum_exp"], total)
        assert_near(got["d_lse"], given["d_lse"] / total)
        g = given["d_o"] / total[..., None]
        assert_near(got["dO_descale"], (g.norm(dim=2) / 448).log2().ceil().exp2())
        assert_e4m3(got["d_o"], g, got["dO_descale"][..., None])


@everywhere
@pytest.mark.parametrize("layout", LAYOUTS)
def test_live_rows_are_quantised_and_dead_ones_reach_nothing(backend, device, layout):
    arguments, queries, keys = LAYOUTS[layout]
    call = with_gradient(random_call(backend, device, len(queries), **arguments))
    for name in ("q", "k", "v", "d_o", "d_lse", "score_max", "score_sum_exp"):
        x = call.tensors[name]
        x[dead_rows(x, keys if name in ("k", "v") else queries)] = math.nan
    found = quantisers.quantised_operands(call)
    assert_operands(call, found, queries, keys)
    gradient = quantisers.quantised_gradient(call)
    assert_gradient(call, gradient, queries)
    for x in (found["q_descale"], found["score_offset"], gradient["dO_descale"], gradient["d_lse"]):
        assert not x[dead_rows(x, queries)].any()
    for name in "kv":
        assert not found[name].float()[dead_rows(found[name], keys)].any()


@everywhere
@pytest.mark.parametrize("size", [1e-38, 1e-30, 1e30, 5e37])
def test_the_whole_range_of_bf16(backend, device, size):
    call, spans = with_gradient(random_call(backend, device, 1, 37, 37)), [(0, 0, 37)]
    for name in ("k", "v", "d_o"):
        call.tensors[name].mul_(size)
    call.tensors["k"][:, :, 0] *= -1
    call.tensors["q"].mul_(1e-3 if size > 1 else 1e30)
    call.tensors["score_sum_exp"].clamp_(max=8)
    assert_operands(call, quantisers.quantised_operands(call), spans, spans)
    assert_gradient(call, quantisers.quantised_gradient(call), spans)


@everywhere
@pytest.mark.parametrize("number", [0.0, math.inf, math.nan])
def test_a_descale_is_zero_for_zeros_and_nan_for_what_is_not_finite(backend, device, number):
    call = with_gradient(random_call(backend, device))
    for name in ("q", "k", "v", "d_o"):
        x = call.tensors[name]
        (x[0, 0, -1, -1:] if number else x[0, 0]).fill_(number)
    found = quantisers.quantised_operands(call) | quantisers.quantised_gradient(call)
    for name in ("q_descale", "k_descale", "v_descale", "dO_descale"):
        descales = found[name][0, 0].flatten()
        assert descales[-1].isnan() if number else not descales.any()
        last_block = (len(descales) - 1) % 64 + 1 if name == "q_descale" else 1
        assert found[name].isnan().sum() == bool(number) * last_block


@everywhere
def test_rows_whose_statistics_are_empty_huge_or_nan(backend, device):
    call = with_gradient(random_call(backend, device))
    call.tensors["score_max"][0, 0, :3] = torch.tensor([-math.inf, 1e30, 0.0])
    call.tensors["score_sum_exp"][0, 0, :3] = torch.tensor([0.0, 1e5, math.nan])
    found = {name: x[0, 0].float() for name, x in quantisers.quantised_gradient(call).items()}
    assert found["score_max"][:2].tolist() == call.tensors["score_max"][0, 0, :2].tolist()
    assert found["score_sum_exp"][:2].tolist() == [0.0, 1e5]
    assert not any(found[name][0].any() for name in ("d_o", "dO_descale", "d_lse"))
    assert found["dO_descale"][2].isnan()


@everywhere
def test_heads_too_wide_for_one_tile(backend, device):
    call = random_call(backend, device, 1, 5, 260, features=(264, 264))
    assert_operands(call, quantisers.quantised_operands(call), [(0, 0, 5)], [(0, 0, 260)])


@everywhere
def test_a_given_mean_is_used(backend, device):
    call = random_call(backend, device)
    own = quantisers.quantised_operands(call)
    again = quantisers.quantised_operands(call, quantisers.key_mean(call))
    torch.testing.assert_close(
        *({n: x.float() for n, x in f.items()} for f in (own, again)), **EXACTLY
    )
    assert not quantisers.quantised_operands(call, own["key_mean"] * 0)["score_offset"].any()


@on(INTERPRETER, GPU)
@pytest.mark.parametrize("starts", [[-5, 400, 3, 2**40], [290, 2**31, -(2**62), 299]])
def test_bad_starts_stay_in_their_buffers(backend, device, starts):
    call = with_gradient(random_call(backend, device, **LAYOUTS["packed"][0]))
    for side in ("q", "kv"):
        call.tensors[f"cu_seqlens_{side}"].copy_(torch.tensor(starts))
    quantisers.quantised_operands(call)
    quantisers.quantised_gradient(call)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("sizes", [(0, 5, 5), (2, 0, 5), (2, 5, 0), (1, 1, 1)])
def test_empty_operands_and_the_twins_of_fakes(device, sizes):
    call = with_gradient(random_call("auto", device, *sizes))
    for name in ("quantised_operands", "quantised_gradient"):
        found, twins = (getattr(quantisers, prefix + name)(call) for prefix in ("", "empty_"))
        assert found.keys() == twins.keys()
        for key, x in found.items():
            assert (x.shape, x.stride(), x.dtype) == (
                twins[key].shape,
                twins[key].stride(),
                twins[key].dtype,
            )
            assert x.is_meta or x.float().isfinite().all()


def plans_of(**arguments):
    """On sm_90, with heads of 128."""
    call = with_gradient(random_call("auto", "meta", features=(128, 128), **arguments))
    with sdpa_graph.record("sm_90") as graphs:
        quantisers.quantised_operands(call)
        quantisers.quantised_gradient(call)
    return [graph._plan_of_call().kernels for graph in graphs]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_operand_is_read_once_by_one_kernel(layout):
    arguments, queries, _ = LAYOUTS[layout]
    plans = plans_of(batch=len(queries), **arguments)
    assert not any(plan.workspace_bytes for plan in plans)
    reads = [
        [x.buffer.name for x in stage.accesses if isinstance(x, Load) and x.dtype.itemsize == 2]
        for plan in plans
        for stage in plan.stages
        if stage.name != "fill"
    ]
    assert reads == [["key"], ["query"], ["key"], ["value"], ["d_o"]]


def test_a_skewed_batch_has_programs_for_its_tokens():
    sizes = {"queries": 2**15, "keys": 2**15, "max_seqlen": 2**14}
    for plan in plans_of(batch=1, cu_seqlens=[0] * 129, **sizes):
        for stage in (stage for stage in plan.stages if stage.name == "reduce_and_map"):
            assert as_traced(stage.programs) * stage.spec.block_i <= 8 * 4 * 2**15


def test_one_plan_serves_many_sizes(monkeypatch):
    def quantise(*sizes):
        call = with_gradient(random_call("interpreter", "cpu", *sizes, features=(32, 32)))
        return quantisers.quantised_operands(call), quantisers.quantised_gradient(call)

    quantise(2, 37, 300)
    monkeypatch.setattr(planning, "_built", None)
    quantise(3, 50, 520)


@pytest.mark.offline
def test_the_kernels_move_whole_vectors_and_spill_nothing(tmp_path):
    for plan in plans_of():
        for stage, binary in zip(plan.stages, compile_plan(plan), strict=True):
            assert " 0 bytes spill stores" in assembler_log(binary, tmp_path)
            code = " ".join(instructions(binary, tmp_path).values())
            assert "LDG.E.128" in code
            assert "STG.E.128" in code or stage.name == "reduce"
            assert not any(narrow in code for narrow in ("LDG.E.U16", "STG.E.U8"))
