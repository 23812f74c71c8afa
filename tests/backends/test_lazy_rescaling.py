"""Scores that defeat the Hopper forward loop's shortcuts, which must then find the true peaks."""

import pytest
import torch

from tests.support.cases import BF16, E4M3, FP16
from tests.support.runners import HOPPER, MODELLED, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

ROW = Variant(BF16, b=1, heads=(1, 1, 1), s_q=70, s_kv=640, d=128)
KEYS = torch.arange(ROW.s_kv, dtype=torch.float64)
LOWEST = torch.finfo(torch.float32).min

# The loop takes the last keys first.
BIASES = {
    "a slow rise": -KEYS / 100,
    "a rise past fp32's range": -KEYS * 2,
    "one high key": (KEYS == 200) * 30.0,
    "nothing seen at first": torch.where(KEYS < 300, 0.0, -torch.inf),
    "the lowest float at first": torch.where(KEYS < 300, 0.0, LOWEST),
}


@on(MODELLED, HOPPER)
@pytest.mark.parametrize("name", BIASES)
def test_a_later_key_may_outweigh_all_before_it(runner, name):
    case = ROW.but(dtype=FP16, bias="j", bias_dtype=torch.float32)
    VariantTrial(case, runner, bias=BIASES[name]).forward()


@on(MODELLED, HOPPER)
@pytest.mark.parametrize("attn_scale", [2.0, -2.0, 500.0])
def test_plain_scores_may_be_far_apart(runner, attn_scale):
    VariantTrial(ROW.but(attn_scale=attn_scale), runner).forward()


@on(MODELLED, HOPPER)
@pytest.mark.parametrize("case", [ROW.but(dtype=E4M3), ROW.but(row_outputs=True)], ids=str)
def test_every_score_of_a_row_may_be_negative(runner, case):
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(case.dim(name), generator=generator).abs() for name in "qk")
    # FP8 wgmma truncates its sums, which shows in Stats when many terms all have one sign.
    q[..., 4:] = 0
    VariantTrial(case, runner, q=q * 2, k=-k).forward()


@on(MODELLED, HOPPER)
@pytest.mark.parametrize("case", [ROW, ROW.but(alibi="built_in")], ids=str)
def test_no_bit_of_a_row_depends_on_its_neighbours(runner, case):
    trial = VariantTrial(case, runner)
    calm = trial.forward()
    q = trial.values["q"].clone()
    q[:, :, 5] *= 40
    stormy = VariantTrial(case, runner, q=q).forward()
    for name in ("O", "Stats"):
        assert torch.equal(calm[name][:, :, 6:], stormy[name][:, :, 6:])
