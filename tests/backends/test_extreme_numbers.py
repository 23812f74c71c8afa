"""Numbers that wrap or overflow, in each family's interior tiles and split keys."""

import pytest
import torch

from sdpa_graph.backends.triton.compiler import compile_plan
from tests.support import variants
from tests.support.cases import BF16, rig_of
from tests.support.runners import HOPPER, INTERPRETER, MODELLED, PORTABLE, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

LOWEST = torch.finfo(torch.float32).min
CASE = Variant(BF16, b=1, heads=(1, 1, 1), s_q=128, s_kv=384, d=64)
# The oracle's indices are int64, so these wrap there.
WRAPPING = {
    "no window": lambda b, h, i, j, t: (j <= i + 200) & (i - j < 2**63 - 1),
    "far offset": lambda b, h, i, j, t: j <= i + (2**63 - 41),
    "loaded offset": lambda b, h, i, j, t: j - i + (t("prefixes")[b] + (2**63 - 300)) > 0,
}


@on(INTERPRETER, MODELLED, PORTABLE, HOPPER)
@pytest.mark.parametrize("is_loaded", [False, True], ids=["constant", "loaded"])
def test_a_zero_of_the_mask_leaves_its_score_alone(runner, is_loaded, monkeypatch):
    def score_mod(ops, s, h, i, j, t):
        is_hidden = (j % 3 % 2) * 1.0
        return s + is_hidden * (t("lowest") if is_loaded else LOWEST)

    dims = {"lowest": (1, 1, 1, 1)} if is_loaded else {}
    monkeypatch.setitem(variants.SCORE_MODS, "hiding", (score_mod, lambda heads: dims))
    trial = VariantTrial(CASE.but(score_mod="hiding"), runner, lowest=LOWEST)
    trial.forward()
    trial.backward()


@on(MODELLED, PORTABLE, HOPPER)
@pytest.mark.parametrize("name", WRAPPING)
def test_a_mask_that_wraps(runner, name, monkeypatch):
    monkeypatch.setitem(variants.MASKS, name, WRAPPING[name])
    trial = VariantTrial(CASE.but(mask=name, splits=2), runner, prefixes=100)
    trial.forward()
    trial.backward()


@pytest.mark.offline
def test_a_quotient_or_root_that_is_compared_is_rounded_correctly():
    def mask_mod(graph, b, h, i, j):
        return graph.sqrt(graph.div(i, 3.0)) <= graph.div(5.0, j)

    rig = rig_of(lambda rig, case: variants.add_forward(rig, case, mask_mod=mask_mod), CASE)
    stages = zip(rig.plan.stages, compile_plan(rig.plan), strict=True)
    masking = [x for stage, x in stages if stage.name in ("fwd", "fwd_classify_tiles")]
    assert len(masking) == 2
    for binary in masking:
        assert "div.rn.f32" in binary.assembly
        assert "sqrt.rn.f32" in binary.assembly
