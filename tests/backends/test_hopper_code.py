"""What makes the Hopper kernels fast and can be seen without a GPU."""

import re

import pytest
import torch
import triton

import sdpa_graph
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.frontend.pygraph import compilation_of
from tests.backends import test_stats_residual
from tests.support import int8_nodes, variants
from tests.support.cases import BF16, E4M3, E5M2, FP16, rig_of
from tests.support.machine_code import assembler_log, instructions
from tests.support.sweeps import slow, sweep
from tests.support.variants import Variant

pytestmark = pytest.mark.offline

TRAINING = Variant(BF16, b=4, heads=(16, 16, 16), s_q=4096, s_kv=4096, d=128, layout="bshd")
LLAMA = TRAINING.but(heads=(32, 8, 8), causal=True)
FP8_LLAMA = LLAMA.but(dtype=E4M3, result_dtype=BF16)
MAIN = [
    TRAINING,
    LLAMA,
    LLAMA.but(dtype=FP16, d=64),
    TRAINING.but(dtype=E4M3, causal=True),
    TRAINING.but(dtype=E4M3, s_q=1024, s_kv=1024),
    TRAINING.but(dtype=E5M2, d=64, lengths=((1,) * 4,) * 2),
    LLAMA.but(d=256),
    TRAINING.but(d=192, d_v=128),
    FP8_LLAMA.but(d=256),
]
INT8_LLAMA = int8_nodes.Int8Case(b=4, heads=(32, 8), s_q=4096, s_kv=4096, d=128, causal=True)
BLOCK_SCALED = [
    INT8_LLAMA,
    INT8_LLAMA.but(s_q=1024, s_kv=1024),
    INT8_LLAMA.but(d=64),
    INT8_LLAMA.but(scales_each_query=True),
    INT8_LLAMA.but(d=256),
    INT8_LLAMA.but(d=192, d_v=128),
]
# Each thread has at least 32 numbers of a tile. Scalars may spill, and tiles may not.
TILE_NUMBERS = 32


def innermost_matmul_loops(code):
    jumps = ((re.fullmatch(r"@\S+ BRA 0x(\w+)\s*", text), end) for end, text in code.items())
    spans = [range(int(jump[1], 16), end, 16) for jump, end in jumps if jump]
    loops = [span for span in spans if any("GMMA" in code[at] for at in span)]
    inner = (a for a in loops if not any(b != a and b[0] in a and b[-1] in a for b in loops))
    return [[code[at] for at in loop] for loop in inner]


@pytest.mark.parametrize("add_nodes", [variants.add_forward, variants.add_backward])
@pytest.mark.parametrize("case", sweep(MAIN, quick=[LLAMA]), ids=str)
def test_main_kernels_overlap_their_matmuls_and_keep_tiles_in_registers(
    case, add_nodes, tmp_path, request
):
    is_wide_fp8_forward = case.is_fp8 and case.d == 256 and add_nodes is variants.add_forward
    if is_wide_fp8_forward and not triton.__version__.startswith("3.6."):
        request.applymarker(pytest.mark.xfail(reason="Triton 3.9 spills 304 bytes a thread"))
    plan = rig_of(add_nodes, case).plan
    mains = [pair for pair in zip(plan.stages, compile_plan(plan), strict=True) if pair[0].flop]
    assert mains
    for stage, binary in mains:
        log, code = assembler_log(binary, tmp_path), instructions(binary, tmp_path)
        assert stage.skeleton.family == "hopper"
        assert any("UTMALDG" in text for text in code.values())
        assert "Performance Loss" not in log
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) < 4 * TILE_NUMBERS

        loops = innermost_matmul_loops(code)
        # Each warpgroup has a loop for edges and one for the interior, but for FP8's forward.
        assert len(loops) >= (2 if case.is_fp8 and stage.name in ("fwd", "bwd_dq") else 4)
        for loop in loops:
            assert any(("QGMMA" if case.is_fp8 else "HGMMA") in text for text in loop)
            assert sum("LDL" in text or "STL" in text for text in loop) < TILE_NUMBERS


@pytest.mark.parametrize("add_nodes", [int8_nodes.add_forward, slow(int8_nodes.add_backward)])
@pytest.mark.parametrize("case", sweep(BLOCK_SCALED, quick=BLOCK_SCALED[:1]), ids=str)
def test_coarse_weights_take_no_exponential_and_spill_no_tile(case, add_nodes, tmp_path):
    plan = rig_of(add_nodes, case).plan
    for stage, binary in zip(plan.stages, compile_plan(plan), strict=True):
        if stage.flop:
            assert "Performance Loss" not in assembler_log(binary, tmp_path)
            assert max(spills(binary, tmp_path)) < TILE_NUMBERS // 2
            for loop in innermost_matmul_loops(instructions(binary, tmp_path)):
                assert any("IGMMA" in text for text in loop) or stage.name == "bwd_dk_dv"
                assert sum("MUFU" in text for text in loop) < TILE_NUMBERS // 2


@pytest.mark.slow
@pytest.mark.parametrize("add_nodes", [int8_nodes.add_forward, int8_nodes.add_backward])
def test_a_softcap_on_integer_scores_spills_no_tile(add_nodes, tmp_path, request):
    if add_nodes is int8_nodes.add_backward and triton.__version__.startswith("3.9."):
        request.applymarker(pytest.mark.xfail(reason="Triton 3.9 spills a tile in the interior"))
    plan = rig_of(add_nodes, INT8_LLAMA.but(score_mod="softcap")).plan
    (kernel,) = (each for each in compile_plan(plan) if each.boxes)
    assert "Performance Loss" not in assembler_log(kernel, tmp_path)
    assert max(spills(kernel, tmp_path)) < TILE_NUMBERS // 2


@pytest.mark.slow
def test_a_row_sum_takes_one_butterfly_and_one_addition_to_memory(tmp_path):
    plan = rig_of(int8_nodes.add_backward, INT8_LLAMA.but(score_mod="softcap")).plan
    (kernel,) = (each for each in compile_plan(plan) if each.boxes)
    loops = innermost_matmul_loops(instructions(kernel, tmp_path))
    counts = {tuple(sum(x in text for text in loop) for x in ("SHFL", "REDG.E")) for loop in loops}
    assert counts == {(14, 1)}


@pytest.mark.parametrize("d", [128, slow(64), slow(256)])
def test_fp8_inference_takes_no_exponential_and_spills_no_tile(d, tmp_path):
    plan = rig_of(variants.add_forward, FP8_LLAMA.but(d=d, has_stats=False)).plan
    (kernel,) = (each for each in compile_plan(plan) if each.boxes)
    assert "Performance Loss" not in assembler_log(kernel, tmp_path)
    assert max(spills(kernel, tmp_path)) < TILE_NUMBERS // 2
    for loop in innermost_matmul_loops(instructions(kernel, tmp_path)):
        assert sum("MUFU" in text for text in loop) < TILE_NUMBERS // 2


def test_integer_scores_take_no_conversion(tmp_path):
    (kernel,) = (
        x for x in compile_plan(rig_of(int8_nodes.add_forward, INT8_LLAMA).plan) if x.boxes
    )
    for loop in innermost_matmul_loops(instructions(kernel, tmp_path)):
        assert not any("I2F" in text for text in loop)


@pytest.mark.parametrize("d", [128, slow(64)])
def test_the_feed_transposes_whole_matrices(d, tmp_path):
    plan = rig_of(variants.add_forward, TRAINING.but(dtype=E4M3, s_q=1024, s_kv=1024, d=d)).plan
    (kernel,) = (each for each in compile_plan(plan) if each.boxes)
    code = instructions(kernel, tmp_path).values()
    # An instruction moves 512 bytes of a tile of 128 keys, and four warps share those.
    for name in ("LDSM.16.MT88.4", "STSM.16.M88.4"):
        assert sum(name in text for text in code) >= 128 * d // 512 // 4


def test_a_constant_tile_is_converted_to_fp8_whole(tmp_path):
    """dS is 0. A conversion keeps half of its last operand, which must not be a stale register."""
    q = torch.empty(1, 1, 16, 64, dtype=torch.bfloat16, device="meta", requires_grad=True)
    with sdpa_graph.record("sm_90") as graphs:
        sdpa_graph.Fp8Attention()(q, q, q, is_causal=True, score_mod=lambda *_: 0).sum().backward()
    (kernel,) = (x for x in compile_plan(compilation_of(graphs[-1]).plans[0].kernels) if x.boxes)
    listing = "\n".join(instructions(kernel, tmp_path).values())
    kept = re.findall(r"F2FP.SATFINITE.E4M3\S* R\d+, RZ, RZ, (\w+)", listing)
    assert set(kept) <= {"RZ"}
    assert "MERGE_C" in listing


def backward_with_residual(case):
    plan = rig_of(test_stats_residual.add_backward, case).plan
    (kernel,) = (each for each in compile_plan(plan) if each.boxes)
    return kernel


@pytest.mark.parametrize("case", [LLAMA, slow(FP8_LLAMA)], ids=str)
def test_the_residual_of_stats_costs_backward_no_exponential(case, tmp_path):
    kernel = backward_with_residual(case)
    assert "Performance Loss" not in assembler_log(kernel, tmp_path)
    for loop in innermost_matmul_loops(instructions(kernel, tmp_path)):
        assert sum("MUFU.EX2" in text for text in loop) == TILE_NUMBERS


def spills(kernel, folder):
    loops = innermost_matmul_loops(instructions(kernel, folder))
    return [sum("LDL" in text or "STL" in text for text in loop) for loop in loops]


@pytest.mark.parametrize("case", [LLAMA, slow(FP8_LLAMA), slow(LLAMA.but(bias="hij"))], ids=str)
def test_the_residual_of_stats_costs_backward_no_register(case, tmp_path):
    assert max(spills(backward_with_residual(case), tmp_path)) < TILE_NUMBERS // 2


@pytest.mark.slow
def test_nor_does_it_beside_a_softcap_whose_interior_may_spill_by_itself(tmp_path):
    case = LLAMA.but(score_mod="softcap")
    (plain,) = (x for x in compile_plan(rig_of(variants.add_backward, case).plan) if x.boxes)
    both = spills(backward_with_residual(case), tmp_path), spills(plain, tmp_path)
    assert all(ours - theirs < TILE_NUMBERS // 2 for ours, theirs in zip(*both, strict=True))


def test_backward_begins_its_exponentials_while_dp_is_in_flight(tmp_path):
    for loop in innermost_matmul_loops(instructions(backward_with_residual(LLAMA), tmp_path)):
        for_s, for_dp, *_ = (n for n, text in enumerate(loop) if "WARPGROUP.DEPBAR" in text)
        assert any("MUFU.EX2" in text for text in loop[for_s:for_dp])


@pytest.mark.parametrize("add_nodes", [variants.add_forward, slow(variants.add_backward)])
def test_an_edge_does_not_pack_its_mask_into_words(add_nodes):
    plan = rig_of(add_nodes, TRAINING.but(dtype=E4M3, causal=True)).plan
    (kernel,) = (each for each in compile_plan(plan) if each.boxes)
    assert kernel.assembly.count("selp.b16") < TILE_NUMBERS


@pytest.mark.parametrize("d", [64, 128])
@pytest.mark.slow
def test_rings_leave_room_for_the_reductions_of_fp8_amaxes(d):
    case = TRAINING.but(dtype=E4M3, d=d, score_mod="softcap", bias="hij", result_dtype=BF16)
    plan = rig_of(variants.add_backward, case).plan
    assert plan.family == "hopper"
    assert max(each.shared_bytes for each in compile_plan(plan)) <= plan.target.shared_memory
