import math

import pytest
import torch

from sdpa_graph import data_type
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape
from sdpa_graph.bench.workload import Workload, random_operands

SHAPE = Shape(1, 4, 2, 64, 16, Mask.NONE, attn_scale=0.25)


@pytest.mark.parametrize("magnitude", [1e-7, 1.0, 1e3])
def test_calibration_fills_the_top_binade_of_fp8(magnitude):
    operands = random_operands(SHAPE, "cpu")
    operands["dO"] *= magnitude
    inputs = Workload(SHAPE, data_type.FP8_E4M3, operands).inputs(Pass.FP8_BACKWARD)
    for port in ("q", "k", "v", "o", "dO"):
        assert 224 <= inputs[port].float().abs().max() <= 448
    restored = inputs["dO"].float() * inputs["descale_dO"]
    assert (restored - operands["dO"]).norm() < 0.04 * operands["dO"].norm()


def test_forward_scale_leaves_room_for_unnormalised_weights():
    workload = Workload(SHAPE, data_type.FP8_E4M3, random_operands(SHAPE, "cpu"))
    assert workload.inputs(Pass.FP8_FORWARD)["scale_s"].item() == 256


def test_errors_are_relative_and_keep_nan():
    workload = Workload(SHAPE, data_type.BFLOAT16, random_operands(SHAPE, "cpu"))
    o = workload.inputs(Pass.BF16_BACKWARD)["o"]
    assert workload.errors({"o": 1.5 * o.float()})["o"] == pytest.approx(0.5, abs=0.001)
    o[0, 0, 0, 0] = torch.nan
    assert math.isnan(workload.errors({"o": o})["o"])


@pytest.mark.parametrize(
    ("kind", "mask", "gigaflop"),
    [
        (Pass.BF16_FORWARD, Mask.NONE, 549.76),
        (Pass.FP8_FORWARD, Mask.CAUSAL, 274.88),
        (Pass.FP8_BACKWARD, Mask.NONE, 1374.39),
    ],
)
def test_flop_count(kind, mask, gigaflop):
    case = Case(kind, Shape(4, 16, 16, 4096, 128, mask, attn_scale=1.0))
    assert case.flop / 1e9 == pytest.approx(gigaflop, abs=0.01)
