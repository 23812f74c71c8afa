"""The FP8 nodes, against an oracle that emulates their casts.

Unless a test says otherwise, all scales differ and no descale is its scale's reciprocal.
"""

import math

import pytest
import torch

from tests.support import checks
from tests.support.cases import BF16, E4M3, E5M2, FP16, Case, add_backward, add_forward, rig_of
from tests.support.kinds import FP8_CAUSAL_GQA, FP8_CAUSAL_PADDED_MQA, FP8_PADDED, FP8_PLAIN
from tests.support.runners import ALL, CPU, GPU, PORTABLE, REFERENCE, cases_on, on
from tests.support.trial import INPUT_DESCALES, Trial

EVERYWHERE = [
    FP8_PLAIN,
    FP8_PLAIN.but(s_q=129, s_kv=3, layout="bshd"),
    FP8_PLAIN.but(s_q=5, s_kv=129, layout="gapped"),
    FP8_CAUSAL_GQA,
    FP8_CAUSAL_GQA.but(s_q=37, s_kv=131, layout="packed"),
    FP8_PADDED,
    FP8_PADDED.but(b=4, s_q=40, s_kv=70, lengths=((0, 40, 1, 17), (70, 0, 1, 64)), layout="bshd"),
    FP8_CAUSAL_PADDED_MQA,
]

CPU_ONLY = [
    Case(E5M2, b=1, d=128, result_dtype=FP16),
    Case(E4M3, b=1, heads=(6, 2, 3), s_q=45, s_kv=70, d=48, d_v=80, causal=True, layout="odd"),
    Case(E4M3, b=1, heads=(1, 1, 1), s_q=1, s_kv=1),
    Case(E4M3, b=1, s_q=40, s_kv=40, result_dtype=torch.float32),
    Case(E4M3, b=1, heads=(32, 2, 2), s_q=9, s_kv=20, d=256),
]

LARGE = [
    FP8_PLAIN.but(s_q=1024, s_kv=2048),
    FP8_PLAIN.but(b=5, heads=(16,) * 3, s_q=650, s_kv=650, layout="packed"),
    FP8_PLAIN.but(s_q=700, s_kv=300, attn_scale=-0.1, sm_count=2),
    FP8_CAUSAL_GQA.but(s_q=1100, s_kv=1100, layout="bshd"),
    FP8_CAUSAL_GQA.but(s_q=1500, s_kv=700),
    FP8_CAUSAL_PADDED_MQA.but(b=3, s_q=900, s_kv=1300, lengths=((900, 513, 0), (1025, 384, 1300))),
    FP8_PADDED.but(b=3, heads=(12,) * 3, s_q=800, s_kv=900, lengths=((800, 0, 257), (129, 9, 900))),
]

WIDE_GROUPS = Case(E4M3, b=1, heads=(32, 2, 2), s_q=512, s_kv=512, d=256)

every_case = cases_on((ALL, EVERYWHERE), (CPU, CPU_ONLY), (GPU, LARGE), ([PORTABLE], [WIDE_GROUPS]))

SMALL = FP8_PLAIN.but(s_q=40, s_kv=60)
UNIT_SCALES = dict.fromkeys([*INPUT_DESCALES, "scale_o", "descale_o"], 1.0)

stale = pytest.mark.parametrize("staleness", [2.0**20, 2.0**-20], ids=["large", "small"])


@every_case
def test_forward(runner, case):
    Trial(case, runner).forward()


@every_case
def test_backward(runner, case):
    Trial(case, runner).backward()


@on(REFERENCE)
def test_the_scales_of_a_trial_all_differ(runner):
    scales = Trial(SMALL, runner).scales
    assert len(set(scales.values())) == len(scales) == 13
    for name in ("s", "o", "dP"):
        assert abs(scales[f"scale_{name}"] * scales[f"descale_{name}"] - 1) > 0.15


def with_stale_scales(runner, names, staleness):
    fresh = Trial(SMALL, runner).scales
    return Trial(SMALL, runner, scales={name: fresh[name] * staleness for name in names})


@on(*ALL)
@stale
@pytest.mark.parametrize("name", ["scale_o", "scale_s"])
def test_stale_forward_scales_saturate_or_flush_and_leave_the_amaxes_right(runner, name, staleness):
    with_stale_scales(runner, [name], staleness).forward()


@on(*ALL)
@stale
@pytest.mark.parametrize(
    "names", [("scale_dQ", "scale_dK", "scale_dV"), ("scale_dP",), ("scale_s",)], ids="+".join
)
def test_stale_backward_scales_saturate_or_flush_and_leave_the_amaxes_right(
    runner, names, staleness
):
    trial = with_stale_scales(runner, names, staleness)
    results = trial.run(add_backward)
    for name, want in trial.fp8_backward(trial.scales, E4M3, E4M3).items():
        if name.startswith("amax"):
            checks.assert_amax(name, results[name], [want])
        else:
            assert checks.total_error(results[name], want) <= 0.1 * want.norm(), name


@on(*ALL)
@pytest.mark.parametrize("size", [2.0**-40, 2.0**40], ids=["tiny", "huge"])
def test_gradients_far_outside_the_range_of_fp16(runner, size):
    gradient = size * torch.randn(SMALL.dim("dO"), generator=torch.Generator().manual_seed(1))
    Trial(SMALL, runner, scales={"descale_dO": size / 20}, dO=gradient).backward()


@on(*ALL)
def test_gradient_sums_of_large_terms_with_one_sign_do_not_overflow(runner):
    """Half the keys pull dQ one way as hard as FP8 can, before the others pull it too."""
    case = FP8_PLAIN.but(s_q=8, s_kv=512)
    sign = torch.where(torch.arange(case.s_kv) < 256, 1.0, -1.0).view(-1, 1)
    scales = UNIT_SCALES | {"descale_k": 1 / 448}
    results = Trial(case, runner, scales=scales, q=0, k=sign, v=sign, dO=1).backward()
    assert results["amax_dQ"] > 0


@on(*ALL)
@pytest.mark.parametrize(
    ("add_nodes", "operand", "tainted"),
    [
        (add_forward, "q", {"amax_s", "amax_o"}),
        (add_forward, "v", {"amax_o"}),
        (add_backward, "dO", {"amax_dQ", "amax_dK", "amax_dV", "amax_dP"}),
        (add_backward, "v", {"amax_dQ", "amax_dK", "amax_dP"}),
    ],
    ids=["forward-q", "forward-v", "backward-dO", "backward-v"],
)
def test_one_nan_reaches_every_amax_that_depends_on_it(runner, add_nodes, operand, tainted):
    trial = Trial(SMALL, runner)
    spoilt = trial.data[operand].clone()
    spoilt[0, 1, 17, 5] = torch.nan
    results = trial.run(add_nodes, **{operand: spoilt})
    assert {name for name, x in results.items() if "amax" in name and x.isnan()} == tainted


@cases_on((ALL, [FP8_PADDED.but(s_q=9, s_kv=9, lengths=((0, 9), (9, 0)))]))
def test_amaxes_of_nothing_are_zero(runner, case):
    trial = Trial(case, runner)
    results = trial.forward() | trial.backward()
    assert [x.item() for name, x in results.items() if "amax" in name] == [0.0] * 6


@on(*ALL)
def test_padding_stays_out_of_the_amax(runner):
    case = FP8_PADDED.but(s_q=80, s_kv=80, lengths=((3, 70), (3, 70)))
    scales = UNIT_SCALES | {"scale_s": 1.0, "descale_s": 1.0}
    trial = Trial(case, runner, scales=scales, garbage=448.0, q=0, v=0.5)
    results = trial.run(add_forward)
    assert results["amax_o"].item() == pytest.approx(0.5, rel=1e-3)
    assert results["amax_s"].item() == pytest.approx(1 / 3, rel=1e-3)
    Trial(case, runner, garbage=448.0).backward()


def mean_of_ones(runner, case, is_calibrated, **data):
    """O where V is 1, which is the sum of the rounded weights."""
    trial = Trial(case, runner, scales=UNIT_SCALES, v=1, **data)
    scale_s = 448 / trial.fp8_forward(trial.scales)["amax_s"].item() if is_calibrated else 1.0
    return trial.run(add_forward, scale_s=scale_s, descale_s=1 / scale_s)["O"]


either_scale_s = pytest.mark.parametrize("is_calibrated", [False, True], ids=["unit", "calibrated"])


@on(*ALL)
@either_scale_s
def test_many_small_weights_beside_a_large_one_are_not_flushed(runner, is_calibrated):
    case = FP8_PLAIN.but(s_q=2, s_kv=4097, attn_scale=1 / 128)
    if runner in CPU:
        case = case.but(b=1, heads=(1, 1, 1))
    k = torch.full((case.s_kv, 1), -8.0)
    k[0] = 0
    assert (mean_of_ones(runner, case, is_calibrated, q=1, k=k) == 1).all()


@cases_on((ALL, [FP8_PLAIN.but(s_q=1, s_kv=200)]))
@either_scale_s
def test_equal_weights_sum_to_one(runner, case, is_calibrated):
    assert (mean_of_ones(runner, case, is_calibrated, q=0) == 1).all()


@cases_on(
    (CPU, [FP8_PLAIN.but(b=1, heads=(1, 1, 1), s_q=16, s_kv=8192)]),
    (GPU, [FP8_PLAIN.but(s_q=256, s_kv=8192)]),
)
@either_scale_s
def test_widely_spread_weights_sum_to_one(runner, case, is_calibrated):
    o = mean_of_ones(runner, case.but(attn_scale=2 * case.scale), is_calibrated)
    assert (o - 1).abs().max() <= 1 / 16  # the step from 1 down to the next e4m3 number


@on(*GPU)
def test_a_very_long_sum_keeps_its_precision(runner):
    case = FP8_PLAIN.but(s_q=2, s_kv=262144)
    rig_inputs = UNIT_SCALES | {"scale_s": 1.0, "descale_s": 1.0, "q": 0.0, "k": 1.0, "v": 1.125}
    results = rig_of(add_forward, case, runner).run(rig_inputs)
    assert (results["O"] == 1.125).all()
    assert results["amax_o"].item() == pytest.approx(1.125, rel=0.01)


@on(*GPU)
@pytest.mark.parametrize("d", [128, 256])
def test_gradients_of_one_sign_keep_adding_up(runner, d):
    """FP8 wgmma alone would stop at about 8,192 terms, and lose seven eighths of dV."""
    case = FP8_PLAIN.but(b=1, heads=(1, 1, 1), s_q=65536, s_kv=128, d=d, result_dtype=BF16)
    rig_inputs = {"q": 0.0, "k": 1.0, "v": 1.0, "o": 1.0, "dO": 1.125, "stats": math.log(128)}
    scales = dict.fromkeys(("descale_dP", "scale_dP", "scale_dQ", "scale_dK", "scale_dV"), 1.0)
    scales |= UNIT_SCALES | {"scale_s": 128.0, "descale_s": 1 / 128}
    results = rig_of(add_backward, case, runner).run(scales | rig_inputs)
    assert (results["dV"] / (1.125 * 65536 / 128) - 1).abs().max() < 1 / 32


@cases_on((ALL, [FP8_CAUSAL_GQA.but(s_q=40, s_kv=40)]))
@pytest.mark.parametrize("attn_scale", [0.0, -0.1])
def test_zero_and_negative_attention_scales(runner, case, attn_scale):
    trial = Trial(case.but(attn_scale=attn_scale), runner)
    trial.forward()
    trial.backward()


@on(*ALL)
def test_a_negative_descale_flips_the_scores(runner):
    trial = Trial(SMALL, runner, scales={"descale_q": -0.11})
    trial.forward()
    trial.backward()
