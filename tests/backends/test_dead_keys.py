"""Keys that lie outside every query's window may hold anything, as padding may."""

import math

import torch

from tests.support import variants
from tests.support.cases import BF16, E4M3
from tests.support.runners import (
    CPU,
    FASTEST,
    FASTEST_MODELLED,
    HOPPER,
    MODELLED,
    PORTABLE,
    cases_on,
)
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

CHUNK = Variant(BF16, 1, (2, 1, 1), s_q=130, s_kv=450, causal=True, bottom_right=True, left=150)
UNEVEN = CHUNK.but(b=2, lengths=((70, 1), (450, 333)), left=128)
TOP_LEFT = Variant(BF16, 1, (1, 1, 1), s_q=70, s_kv=200, causal=True)


def dead_keys(case):
    lengths = case.lengths or ((case.s_q,) * case.b, (case.s_kv,) * case.b)
    queries, keys = (torch.tensor(x).view(-1, 1, 1, 1) for x in lengths)
    j = torch.arange(case.s_kv).view(-1, 1)
    is_unseen = j <= keys - queries - case.left if case.bottom_right else j >= queries
    return is_unseen | (queries == 0)


@cases_on(
    ([*CPU, PORTABLE, MODELLED, HOPPER], [CHUNK, TOP_LEFT]),
    ([*CPU, MODELLED, HOPPER], [CHUNK.but(b=2, s_q=4, s_kv=9, lengths=((0, 1), (9, 9)))]),
    ([MODELLED, HOPPER], [UNEVEN.but(ragged="gaps"), CHUNK.but(dtype=E4M3, d=128)]),
    ([HOPPER], [CHUNK.but(d=256), CHUNK.but(d=128, deterministic=True), CHUNK.but(splits=2)]),
    ([FASTEST_MODELLED, FASTEST], [UNEVEN.but(left=5), TOP_LEFT.but(b=2, lengths=((9, 70),) * 2)]),
)
def test_nan_in_them_reaches_no_result(runner, case):
    trial = VariantTrial(case, runner)
    inputs, is_dead = trial.inputs(), dead_keys(case).to(runner.device)
    spoilt = {name: inputs[name].masked_fill(is_dead, math.nan) for name in "kv"}
    trial.check(trial.run(variants.add_forward, **spoilt))
    trial.check(trial.run(variants.add_backward, **spoilt))
