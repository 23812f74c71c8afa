"""Inputs of the kinds that have broken other attention kernels."""

import math

import pytest
import torch

from tests.support.cases import BF16, FP16, Case, add_backward, add_forward
from tests.support.kinds import CAUSAL_GQA, CAUSAL_PADDED_MQA, ONE_TOKEN, PADDED, PLAIN
from tests.support.runners import ALL, CPU, GPU, NOT_HOPPER, cases_on, on
from tests.support.trial import Trial


def both_directions(case, runner, **options):
    trial = Trial(case, runner, **options)
    return trial.forward() | trial.backward()


def chained(trial):
    """Backward on forward's own Stats: at huge scores, another rounding of them is far off."""
    saved = trial.run(add_forward)
    return saved | trial.run(add_backward, o=saved["O"], stats=saved["Stats"])


def noise(dim, seed):
    return torch.randn(dim, generator=torch.Generator().manual_seed(seed))


# Empty rows and zero lengths.


@cases_on(
    (ALL, [PADDED.but(s_q=4, s_kv=8), CAUSAL_PADDED_MQA.but(s_q=4, s_kv=8)]),
)
@pytest.mark.parametrize("lengths", [((4, 4), (0, 0)), ((0, 0), (8, 8))], ids=["keys", "queries"])
def test_a_batch_with_nothing_in_it(runner, case, lengths):
    results = both_directions(case.but(lengths=lengths), runner)
    assert (results.pop("Stats") == -math.inf).all()
    assert all((x == 0).all() for x in results.values())


@cases_on(
    (ALL, [PADDED.but(s_q=5, s_kv=7, lengths=((0, 5), (7, 5)))]),
    (ALL, [PADDED.but(s_q=8, s_kv=8, lengths=((4, 4), (4, 4)))]),
    (ALL, [CAUSAL_PADDED_MQA.but(b=4, s_q=2, s_kv=5, lengths=((0, 1, 0, 1), (0, 3, 0, 5)))]),
    (NOT_HOPPER, [Case(BF16, 4, (4, 1, 1), 12, 30, 256, lengths=((0, 12, 8, 0), (25, 17, 8, 30)))]),
    (CPU, [Case(BF16, 4, (9, 3, 3), 1, 5, causal=True, lengths=((0, 1, 0, 1), (0, 3, 0, 5)))]),
)
def test_empty_sequences_beside_live_ones(runner, case):
    both_directions(case, runner)


@on(*ALL)
def test_stats_of_no_keys_and_of_four(runner):
    case = PADDED.but(s_q=3, s_kv=4, lengths=((3, 3), (0, 4)))
    stats = Trial(case, runner, q=0).forward()["Stats"]
    assert (stats[0] == -math.inf).all()
    assert (stats[1] - math.log(4)).abs().max() < 1e-6


@on(*ALL)
def test_a_single_key_takes_all_of_the_gradient(runner):
    rows = (76, 34, 146)
    case = CAUSAL_PADDED_MQA.but(b=3, s_q=146, s_kv=2, lengths=(rows, (1, 1, 1)))
    data = {name: 3 * noise(case.dim(name), seed) for seed, name in enumerate("qkv")}
    results = chained(Trial(case, runner, dO=1, **data))
    assert results["dQ"].abs().max() < 1e-3
    assert results["dK"].abs().max() < 1e-3
    for batch, count in enumerate(rows):
        assert (results["dV"][batch, 0, 0] == count * case.heads[0]).all()


# Extreme scores.


@cases_on((ALL, [PLAIN.but(s_q=70, s_kv=70), CAUSAL_GQA.but(s_q=70, s_kv=70)]))
@pytest.mark.parametrize("score", [-200, -120, 120])
def test_scores_far_from_zero(runner, case, score):
    """The zeros that fill a ragged tile would outweigh every real key."""
    q, k = noise(case.dim("q"), 1), noise(case.dim("k"), 2)
    q[..., 0], k[..., 0] = 32, score / (32 * case.scale)
    both_directions(case, runner, q=q, k=k)


@cases_on((ALL, [ONE_TOKEN]), (CPU, [ONE_TOKEN.but(d=128)]))
def test_a_huge_score_cancels_exactly(runner, case):
    huge = 133120
    results = chained(Trial(case, runner, q=huge, k=huge, v=huge, dO=1))
    assert (results["O"] == huge).all()
    assert (results["dV"] == 1).all()
    assert results["dQ"].isfinite().all()
    assert results["dK"].isfinite().all()


@cases_on((ALL, [PLAIN.but(s_q=130, s_kv=130), CAUSAL_GQA.but(s_q=130, s_kv=130)]))
def test_one_huge_score_among_many_keys_cancels_exactly(runner, case):
    huge = 133120
    k = noise(case.dim("k"), 1)
    k[:, :, 0] = huge
    trial = Trial(case, runner, q=huge, k=k, dO=1)
    results = chained(trial)
    group = case.heads[0] // case.heads[2]
    assert (results["O"] == trial.data["v"][:, :, :1].repeat_interleave(group, 1)).all()
    assert (results["dV"][:, :, 0] == case.s_q * group).all()
    assert (results["dV"][:, :, 1:] == 0).all()
    assert results["dQ"].isfinite().all()
    assert results["dK"].isfinite().all()


@cases_on(
    (CPU, [CAUSAL_GQA.but(b=1, heads=(1, 1, 1), s_q=260, s_kv=260)]),
    (GPU, [CAUSAL_GQA.but(s_q=2048, s_kv=2048), PLAIN.but(s_q=128, s_kv=8192)]),
)
def test_sharp_weights_sum_to_one(runner, case):
    trial = Trial(case, runner, k=64 * noise(case.dim("k"), 1), v=1)
    results = chained(trial)
    assert (results["O"] - 1).abs().max() <= 2**-8  # one step of bf16
    trial.check({"O": results["O"], "dV": results["dV"]})
    assert all(x.isfinite().all() for x in results.values())


@on(*ALL)
def test_scale_zero_averages_the_visible_values(runner):
    case = CAUSAL_GQA.but(s_q=140, s_kv=140, attn_scale=0.0)
    rows = torch.arange(140.0).view(-1, 1)
    results = both_directions(case, runner, v=rows)
    assert ((results["O"].cpu() - rows / 2).abs() <= rows / 2 * 2**-7).all()  # a step of bf16
    assert (results["dQ"] == 0).all()
    assert (results["dK"] == 0).all()


@cases_on((ALL, [PLAIN, CAUSAL_PADDED_MQA]))
def test_a_negative_scale(runner, case):
    both_directions(case.but(attn_scale=-0.3), runner)


@on(*ALL)
def test_a_negative_scale_on_widely_spread_scores(runner):
    """Taking the peak before scaling would pick the smallest score, and overflow."""
    results = both_directions(PLAIN.but(s_q=20, attn_scale=-8.0), runner)
    assert results["Stats"].min() > 50


# Garbage in unused memory.


@cases_on(
    (ALL, [PADDED.but(b=4, s_q=2, s_kv=128, lengths=((1, 1, 1, 1), (32, 64, 96, 48)))]),
    (ALL, [CAUSAL_PADDED_MQA.but(s_q=128, s_kv=128, lengths=((3, 70), (5, 70)))]),
)
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_garbage_in_padding_changes_nothing(runner, case, garbage):
    clean, dirty = (both_directions(case, runner, garbage=fill) for fill in (0.0, garbage))
    for name in ("O", "Stats", "dK", "dV"):  # dQ is summed in no fixed order
        assert torch.equal(clean[name], dirty[name]), name


@on(*NOT_HOPPER)
@pytest.mark.parametrize("d", [40, 72, 80, 96])
def test_garbage_after_each_row_of_an_odd_head_size(runner, d):
    case = Case(BF16, b=1, heads=(4, 2, 2), s_q=1, s_kv=70, d=d, layout="gapped")
    both_directions(case, runner)


# Strides, and kernels that must not be mistaken for one another.


@on(*CPU)
def test_an_expanded_output_gradient(runner):
    case = Case(BF16, 2, (3, 3, 3), 17, 17, layout="one_element", laid_out=("dO",))
    dv = Trial(case, runner, dO=1).backward()["dV"]
    assert (dv.sum(2) - 17).abs().max() < 17 * 2**-8


@on(*CPU)
def test_a_transposed_output_gradient(runner):
    Trial(Case(BF16, 2, (3, 3, 3), 17, 17, layout="bhds", laid_out=("dO",)), runner).backward()


@on(*CPU)
def test_one_key_head_expanded_to_many(runner):
    case = Case(BF16, 1, (4, 4, 4), 33, 33, layout="one_head", laid_out=("k", "v"))
    both_directions(case, runner, k=noise((33, 64), 1), v=noise((33, 64), 2))


@on(*CPU)
def test_stats_with_heads_innermost(runner):
    case = Case(FP16, 2, (4, 4, 4), 9, 9, lengths=((5, 9), (5, 9)))
    both_directions(case.but(layout="bshd", laid_out=("Stats", "stats")), runner)


@on(*ALL)
def test_each_layout_and_type_in_turn_gets_its_own_kernel(runner):
    first, second = (case.but(s_q=20, s_kv=33) for case in (PLAIN, PADDED))
    interleaved = first.but(layout="packed", laid_out=("k", "v"))
    other_type = (
        second.but(lengths=((20, 20), (33, 33))) if runner in GPU else first.but(dtype=FP16)
    )
    for case in (first, interleaved, other_type, first):
        Trial(case, runner).forward()


@on(*ALL)
def test_one_batch_with_stride_zero_and_then_two(runner):
    case = PLAIN.but(s_q=20, s_kv=33)
    Trial(case.but(b=1, layout="one_batch"), runner).backward()
    Trial(case, runner).backward()
