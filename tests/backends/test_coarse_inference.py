"""Without Stats, the Hopper kernel takes e4m3 weights from their exponents' bits."""

import math

import pytest
import torch

from tests.support.cases import BF16, E4M3, E5M2, rig_of
from tests.support.runners import HOPPER, MODELLED, cases_on
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant, add_forward

LONG = Variant(
    E4M3, b=1, heads=(2, 1, 1), s_q=130, s_kv=1500, d=128, splits=1, sm_count=1, has_stats=False
)
SHORT = LONG.but(s_kv=600)
UNEVEN = {"b": 3, "lengths": ((130, 0, 70), (600, 300, 257))}
COARSE = [
    LONG,
    SHORT.but(result_dtype=BF16, attn_scale=-0.1, per_head=True, **UNEVEN),
    LONG.but(s_kv=2900, causal=True, bottom_right=True),
    LONG.but(d=64),
    LONG.but(heads=(11, 1, 1)),
    SHORT.but(s_q=600, causal=True, left=170),
    SHORT.but(d=256, sink=True),
    SHORT.but(d=192, d_v=128),
    SHORT.but(ragged="gaps", has_totals=True, **UNEVEN),
    SHORT.but(pages=(16, 16), **UNEVEN),
    SHORT.but(pages=(5, 5), **UNEVEN),
    SHORT.but(attn_scale=0.0, mask="bij"),
    SHORT.but(score_mod="softcap"),
    SHORT.but(bias="ij"),
    SHORT.but(alibi="built_in", causal=True, bottom_right=True),
]
EXACT = [
    LONG.but(has_stats=True),
    LONG.but(row_outputs=True),
    LONG.but(s_kv=512),
    LONG.but(dtype=E5M2),
    LONG.but(dropout="random"),
    LONG.but(splits=2),
    LONG.but(splits=None, split_size=2048),
]
on_hopper = cases_on(([MODELLED, HOPPER], [SHORT.but(result_dtype=BF16)]))


@pytest.mark.parametrize("case", [*COARSE, *EXACT], ids=str)
def test_weights_are_coarse_only_where_no_result_shows_their_sum(case):
    (stage,) = (each for each in rig_of(add_forward, case).plan.stages if each.flop)
    assert (stage.spec.loop.softmax.coarse is not None) == (case in COARSE)


@cases_on(([MODELLED, HOPPER], COARSE), slow=COARSE[2:])
def test_results(runner, case):
    VariantTrial(case, runner).forward()


@on_hopper
@pytest.mark.parametrize("offset", [-300.0, 30.0, 1e5])
def test_scores_of_any_sign_and_size(runner, case, offset):
    """One feature adds the offset to the scores of most rows, and subtracts it from the rest."""
    generator = torch.Generator().manual_seed(0)
    q, k = (torch.randn(case.dim(name), generator=generator) for name in "qk")
    q[..., 0], k[..., 0] = 2.0, math.copysign(2.0, offset)
    q[:, :, 70::3, 0] = -2.0
    q[..., 1:] *= 0 if offset > 1e3 else 2 / abs(offset) ** 0.5
    VariantTrial(case.but(attn_scale=abs(offset) / 4), runner, q=q, k=k / 2).forward()


@on_hopper
def test_a_tile_s_largest_weight_is_exact(runner, case):
    """Each tile has one score, so nothing is rounded but O."""
    k = torch.zeros(case.dim("k"))
    k[..., 0] = torch.arange(case.s_kv) // 128
    trial = VariantTrial(case, runner, q=torch.eye(1, case.d) * 4, k=k)
    results, exact = trial.run(add_forward), trial.forward_results()
    for name in ("O", "amax_s"):
        size = exact[name].abs().max().item()
        torch.testing.assert_close(results[name], exact[name], rtol=0, atol=size / 200)


@cases_on(([MODELLED], [SHORT.but(s_q=1, s_kv=640, heads=(1, 1, 1))]))
@pytest.mark.parametrize("eighths", [4, 5, 7])
def test_amax_s_where_a_row_s_weights_all_round_the_same_way(runner, case, eighths):
    """Each tile has one peak, and its other keys lie so many eighths of a binade below."""
    k = torch.zeros(case.dim("k"))
    k[:, :, ::128, 0] = 1
    case = case.but(attn_scale=eighths / 8 * math.log(2))
    trial = VariantTrial(case, runner, q=torch.eye(1, case.d), k=k)
    found, exact = trial.run(add_forward)["amax_s"], trial.forward_results()["amax_s"]
    torch.testing.assert_close(found, exact, rtol=0.09, atol=0)


@on_hopper
def test_a_nan_score_spoils_its_rows(runner, case):
    trial = VariantTrial(case, runner)
    q = trial.inputs()["q"].clone()
    q[:, :, 3, 5] = math.nan
    spoilt = trial.run(add_forward, q=q)["O"].isnan()
    assert spoilt[:, :, 3].all()
    assert spoilt.sum() == spoilt[:, :, 3].sum()
    k = trial.inputs()["k"].clone()
    k[:, :, 200, 5] = math.nan
    assert trial.run(add_forward, k=k)["O"].isnan().all()
