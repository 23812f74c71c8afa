"""Decoding reads an FP8 V two features at a time, where its layout and the weights allow."""

import math

import pytest
import torch

from sdpa_graph.backends.triton.compiler import compile_plan
from tests.support.cases import BF16, E4M3, E5M2, FP16, rig_of
from tests.support.machine_code import instructions
from tests.support.runners import FASTEST, INTERPRETER, on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_forward

STEP = Variant(BF16, b=2, heads=(4, 2, 2), s_q=1, s_kv=300, cache_dtype=E4M3)
PAIRED = [
    STEP,
    STEP.but(dtype=FP16, cache_dtype=E5M2, d=96, s_q=3, causal=True, bottom_right=True),
    STEP.but(dtype=E4M3, cache_dtype=None, layout="bshd", splits=2),
    STEP.but(d=320, s_kv=90),
    STEP.but(d=34, score_mod="softcap", sink=True, row_outputs=True),
    STEP.but(dropout="random", splits=3),
    STEP.but(s_kv=1, d=16),
]
UNPAIRED = [
    STEP.but(layout="odd"),
    STEP.but(layout="bhds"),
    STEP.but(d=33),
    STEP.but(dtype=torch.float32),
    STEP.but(ragged="packed", lengths=((1, 1), (300, 7))),
]


@on(INTERPRETER, FASTEST)
@pytest.mark.parametrize("case", PAIRED + UNPAIRED, ids=str)
def test_results(runner, case):
    (stage,) = (each for each in rig_of(add_forward, case).plan.stages if each.flop)
    assert (stage.spec.pairs is not None) == (case in PAIRED)
    VariantTrial(case, runner).forward()


def attend(case, runner, **values):
    trial = VariantTrial(case, runner)
    return trial.run(add_forward, descale_k=1.0, descale_v=1.0, **values)["O"].cpu()


@on(INTERPRETER, FASTEST)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_every_byte_keeps_its_value_and_its_place(runner, dtype):
    case = STEP.but(b=1, heads=(2, 2, 2), s_kv=2, d=128, cache_dtype=dtype)
    numbers = torch.arange(256, dtype=torch.uint8).view(dtype).double().view(1, 2, 1, 128)
    o = attend(case, runner, q=0.0, v=numbers.expand(case.dim("v")))
    torch.testing.assert_close(o, numbers, rtol=0, atol=0, equal_nan=True)


@on(INTERPRETER, FASTEST)
def test_a_weight_that_fp16_would_lose_still_counts(runner):
    case = STEP.but(b=1, heads=(1, 1, 1), s_kv=2, bias="j", bias_dtype=torch.float32)
    bias = torch.tensor([0.0, math.log(2**-28)]).view(1, 1, 1, 2)
    v = torch.tensor([0.0, 256.0]).view(1, 1, 2, 1).expand(case.dim("v"))
    assert (attend(case, runner, q=0.0, v=v, bias=bias) == 2**-20).all()


@pytest.mark.offline
@pytest.mark.parametrize("options", [{}, {"pages": (16, 16)}], ids=str)
def test_shared_memory_is_not_read_a_byte_at_a_time(options, tmp_path):
    plan = rig_of(add_forward, STEP.but(d=128, **options)).plan
    code = instructions(compile_plan(plan)[0], tmp_path).values()
    assert any("LDSM.16.MT88" in text for text in code)
    assert not any("LDS.U8" in text for text in code)
