import math
from dataclasses import replace

import pytest
import torch

from sdpa_graph import data_type
from sdpa_graph.bench import variants
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape, Variant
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


@pytest.mark.parametrize(
    ("variant", "mask"),
    [
        (Variant.WINDOW, Mask.CAUSAL),
        (Variant.PADDED, Mask.NONE),
        (Variant.PACKED, Mask.CAUSAL),
        (Variant.DOCUMENTS, Mask.NONE),
        (Variant.DOCUMENTS, Mask.CAUSAL),
        (Variant.PREFIX_LM, Mask.NONE),
    ],
)
def test_the_count_of_scores_is_what_the_mask_leaves(variant, mask):
    shape = replace(SHAPE, batch=3, length=2000, mask=mask, variant=variant)
    keep = variants.mask_mod(shape, variants.option_tensors(shape, data_type.BFLOAT16, "cpu"))
    b, i = torch.arange(3).view(3, 1, 1), torch.arange(2000)
    visible = keep(b, 0, i[:, None], i).expand(3, -1, -1).sum().item()
    assert shape.visible_scores == pytest.approx(visible, rel=0.003)
