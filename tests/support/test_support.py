"""The judges are judged: the oracle against torch, and the checks against wrong answers."""

import pytest
import torch
from torch.nn import functional as F

from tests.support import oracle
from tests.support.kinds import CAUSAL_GQA, CAUSAL_PADDED_MQA, FP8_CAUSAL_PADDED_MQA, FP8_PLAIN
from tests.support.memory import LAYOUTS, Guarded
from tests.support.runners import REFERENCE
from tests.support.trial import Trial
from tests.support.variant_trial import ORACLE_NAMES, VariantTrial
from tests.support.variants import Variant


def test_the_oracle_agrees_with_torchs_attention():
    trial = Trial(CAUSAL_GQA, REFERENCE)
    q, k, v, _ = trial.data.values()
    want = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(trial.exact["O"], want)


@pytest.mark.parametrize("tile", [None, 32, -64])
def test_the_fp8_formulas_agree_with_autograd_when_nothing_is_rounded(tile):
    trial = Trial(CAUSAL_PADDED_MQA, REFERENCE)
    q, k, v, do = trial.data.values()
    rest = trial.keep, trial.case.scale, oracle.unit_scales()
    forward = oracle.fp8_forward(q, k, v, *rest, tile=tile)
    backward = oracle.fp8_backward(q, k, v, forward["O"], do, forward["Stats"], *rest)
    for name, want in trial.exact.items():
        torch.testing.assert_close((forward | backward)[name], want)


@pytest.mark.parametrize("name", ["O", "Stats", "dQ", "dK", "dV"])
def test_a_sixteen_bit_result_that_is_one_percent_off_fails(name):
    trial = Trial(CAUSAL_PADDED_MQA, REFERENCE)
    trial.check(trial.exact)
    with pytest.raises(AssertionError):
        trial.check(trial.exact | {name: 1.01 * trial.exact[name]})


@pytest.mark.parametrize("case", [FP8_PLAIN, FP8_CAUSAL_PADDED_MQA], ids=str)
def test_an_fp8_result_that_is_five_percent_off_fails(case):
    trial = Trial(case.but(result_dtype=torch.float16), REFERENCE)
    rounding = case.dtype, torch.float16
    right = trial.fp8_forward(trial.scales, *rounding) | trial.fp8_backward(trial.scales, *rounding)
    trial.check(right)
    for name, x in right.items():
        with pytest.raises(AssertionError):
            trial.check(right | {name: 1.05 * x})


@pytest.mark.parametrize("offset", [-1, 8, 11 * 2 * 3 * 2])
def test_a_write_before_between_or_after_the_rows_shows(offset):
    dim = (2, 2, 3, 8)
    memory = Guarded(dim, LAYOUTS["odd"].strides(dim), torch.float16, "cpu", is_aligned=False)
    assert memory.tensor.isnan().all()
    memory.fill(1.0)
    assert memory.is_intact()
    memory.tensor.as_strided((1,), (1,), memory.tensor.storage_offset() + offset).zero_()
    assert not memory.is_intact()


EVERYTHING = Variant(
    heads=(6, 2, 3),
    lengths=((70, 20), (9, 150)),
    bottom_right=True,
    left=30,
    bias="hij",
    alibi="h",
    sink=True,
    dropout="given",
    score_mod="relative",
    row_outputs=True,
)


def test_the_formulas_for_every_option_agree_with_autograd():
    trial = VariantTrial(EVERYTHING, REFERENCE)
    formulas = trial.forward_results(tile=32) | trial.backward_results()
    for name in ("O", "Stats", "dQ", "dK", "dV", "d_bias", "d_table", "d_sink_token"):
        torch.testing.assert_close(formulas[name], trial.exact[ORACLE_NAMES.get(name, name)])


@pytest.mark.parametrize(("dtype", "error"), [(torch.float16, 0.01), (torch.float8_e4m3fn, 0.3)])
def test_a_variants_result_that_is_off_fails(dtype, error):
    trial = VariantTrial(EVERYTHING.but(dtype=dtype), REFERENCE)
    for right in (trial.forward_results(True), trial.backward_results(True)):
        trial.check(right)
        for name, x in right.items():
            with pytest.raises(AssertionError):
                trial.check(right | {name: (1 + error) * x})
