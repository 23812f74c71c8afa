"""`finfo.min` times a mask of ones and zeros, in the tiles whose factors ride on FMAs."""

import pytest
import torch

from tests.support import variants
from tests.support.cases import BF16
from tests.support.runners import HOPPER, INTERPRETER, MODELLED, PORTABLE, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

LOWEST = torch.finfo(torch.float32).min


@on(INTERPRETER, MODELLED, PORTABLE, HOPPER)
@pytest.mark.parametrize("is_loaded", [False, True], ids=["constant", "loaded"])
def test_a_zero_of_the_mask_leaves_its_score_alone(runner, is_loaded, monkeypatch):
    def score_mod(ops, s, h, i, j, t):
        is_hidden = (j % 3 % 2) * 1.0
        return s + is_hidden * (t("lowest") if is_loaded else LOWEST)

    dims = {"lowest": (1, 1, 1, 1)} if is_loaded else {}
    monkeypatch.setitem(variants.SCORE_MODS, "hiding", (score_mod, lambda heads: dims))
    case = Variant(BF16, b=1, heads=(1, 1, 1), s_q=128, s_kv=384, d=64, score_mod="hiding")
    trial = VariantTrial(case, runner, lowest=LOWEST)
    trial.forward()
    trial.backward()
