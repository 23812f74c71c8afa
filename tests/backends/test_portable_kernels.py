"""What the portable kernels' speed rests on, and the paths that only some plans take."""

import pytest
import torch

from sdpa_graph.backends.triton.compiler import compile_plan
from tests.support.cases import BF16, E4M3, rig_of
from tests.support.machine_code import assembler_log
from tests.support.plans import parameters_of
from tests.support.runners import INTERPRETER, PORTABLE, on
from tests.support.sweeps import slow
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_backward, add_forward

LONG = Variant(BF16, s_q=4096, s_kv=4096, d=128)
STEP = Variant(BF16, heads=(32, 8, 8), s_q=1, s_kv=4096, d=128)


def main_kernels(add_nodes, case):
    plan = rig_of(add_nodes, case).plan_for(portable=True)
    return [x for stage, x in zip(plan.stages, compile_plan(plan), strict=True) if stage.flop]


@pytest.mark.offline
@pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
@pytest.mark.parametrize(
    "case", [LONG, slow(LONG.but(d=64, causal=True)), slow(LONG.but(score_mod="relative"))], ids=str
)
def test_ptxas_lets_the_warpgroup_matmuls_overlap(case, add_nodes, tmp_path):
    for binary in main_kernels(add_nodes, case):
        assert "wgmma.mma_async" in binary.assembly
        log = assembler_log(binary, tmp_path)
        assert "registers" in log
        assert "serialized" not in log


@pytest.mark.offline
@pytest.mark.parametrize("options", [{}, {"pages": (16, 16)}, {"cache_dtype": E4M3}], ids=str)
def test_decoding_keeps_two_tiles_of_the_cache_in_flight(options):
    case = STEP.but(**options)
    (binary,) = main_kernels(add_forward, case)
    tile_bytes = 128 * 2 * case.d * case.dtype_of("k").itemsize
    assert "cp.async" in binary.assembly
    assert 2 * tile_bytes <= binary.shared_bytes < 3 * tile_bytes


@on(INTERPRETER, PORTABLE)
def test_a_last_section_of_fewer_heads_is_covered(runner):
    case = Variant(BF16, 1, (5, 5, 5), 150, 150, causal=True, sm_count=3)
    stage = rig_of(add_forward, case).plan_for(portable=True).stages[-1]
    assert parameters_of(stage)["section"] == 2
    trial = VariantTrial(case, runner)
    trial.check(trial.run(add_forward))
    trial.check(trial.run(add_backward))


@on(INTERPRETER, PORTABLE)
def test_ids_that_overlap_in_range_but_never_match_leave_a_tile_untouched(runner):
    key_ids = torch.where(torch.arange(400) < 256, torch.arange(400) % 2 * 2, 1)
    case = Variant(BF16, 1, (1, 1, 1), 70, 400, mask="document")
    trial = VariantTrial(case, runner, query_ids=1, key_ids=key_ids)
    spoilt = {name: trial.values[name].clone() for name in "kv"}
    for x in spoilt.values():
        x[:, :, :256] = torch.nan
    trial.check(trial.run(add_forward, **spoilt))


@on(INTERPRETER, PORTABLE)
@pytest.mark.parametrize("d", [64, 128])
def test_one_pass_sums_dq_in_16_bits_too(runner, d, monkeypatch):
    """As on every other target. Here only a region that the Hopper kernel refuses does so."""
    monkeypatch.setattr("sdpa_graph.passes.fuse.regions.in_passes", lambda region, _: [region])
    case = Variant(BF16, 1, (4, 2, 2), 150, 200, d=d, causal=True, bottom_right=True)
    assert "bwd_convert_dq" in [
        x.name for x in rig_of(add_backward, case).plan_for(portable=True).stages
    ]
    trial = VariantTrial(case, runner)
    trial.check(trial.run(add_backward))


@pytest.mark.offline
@pytest.mark.parametrize("add_nodes", [add_forward, add_backward])
@pytest.mark.parametrize("case", [slow(LONG.but(s_kv=1)), LONG.but(s_q=1, s_kv=200)], ids=str)
def test_an_operand_of_one_row_still_makes_whole_tiles(case, add_nodes):
    """The interpreter never enters an interior that such a length leaves empty."""
    assert main_kernels(add_nodes, case)
