"""The Hopper FP8 forward loop, whose tiles and order of work follow the head and the length."""

import pytest

from tests.support.cases import BF16, E4M3, E5M2, rig_of
from tests.support.runners import HOPPER, MODELLED, cases_on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_forward

LONG = Variant(E4M3, b=1, heads=(2, 1, 1), s_q=130, s_kv=2900, d=128, splits=1, sm_count=1)
SHORT = LONG.but(s_kv=600)
UNEVEN = {"b": 3, "lengths": ((130, 0, 70), (2900, 300, 257))}
KEYS = {
    LONG.but(s_kv=1500): 256,
    LONG.but(causal=True, bottom_right=True): 256,
    LONG.but(dtype=E5M2, result_dtype=BF16, attn_scale=-0.1, **UNEVEN): 256,
    LONG.but(ragged="gaps", has_totals=True, **UNEVEN): 256,
    LONG.but(score_mod="softcap", sink=True): 256,
    LONG.but(d=64): 128,
    LONG.but(d=256, d_v=128): 128,
    LONG.but(splits=None, split_size=1024): 128,
    SHORT: 128,
    SHORT.but(s_q=300, causal=True, bottom_right=True, left=170): 128,
    SHORT.but(d=256, causal=True, bottom_right=True): 128,
    SHORT.but(d=192): 128,
    SHORT.but(bias="ij"): 64,
}
# So many queries read each of their values that those are transposed once, into workspace.
COPIED = [
    SHORT.but(heads=(11, 1, 1), s_kv=200, d=64),
    LONG.but(heads=(11, 1, 1), s_kv=1500),
    LONG.but(heads=(22, 1, 1), ragged="gaps", has_totals=True, **UNEVEN),
]
TRANSPOSED_IN_FEED = [
    SHORT.but(d=64),
    SHORT.but(dtype=E5M2, b=3, lengths=((130, 0, 70), (600, 300, 257)), ragged="gaps"),
    LONG.but(s_kv=1500),
]


@cases_on(([MODELLED, HOPPER], KEYS), slow=[case for case in KEYS if case.s_kv == LONG.s_kv][1:])
def test_results(runner, case):
    VariantTrial(case, runner).forward()


@cases_on(
    ([MODELLED, HOPPER], [*COPIED, *TRANSPOSED_IN_FEED[:2]]),
    slow=[*COPIED[1:], TRANSPOSED_IN_FEED[1]],
)
def test_either_way_of_transposing_v(runner, case):
    VariantTrial(case, runner).forward()


@pytest.mark.parametrize("case", [*COPIED, *TRANSPOSED_IN_FEED], ids=str)
def test_v_is_copied_only_for_many_queries(case):
    names = [stage.name for stage in rig_of(add_forward, case).plan.stages]
    assert ("fwd_transpose_v" in names) == (case in COPIED)


@pytest.mark.parametrize(("case", "keys"), KEYS.items(), ids=str)
def test_only_long_plain_rows_take_the_widest_tiles(case, keys):
    (stage,) = (each for each in rig_of(add_forward, case).plan.stages if each.flop)
    assert stage.spec.keys == keys
