"""The block recipe's nodes: the reference back end against float64, and the kernels against it."""

import math

import pytest
import torch

from tests.support import int8_nodes
from tests.support.cases import rig_of
from tests.support.int8_nodes import SCORE_MODS, Int8Case, backward, drawn, forward
from tests.support.runners import GPU, HOPPER, INTERPRETER, MODELLED, REFERENCE, cases_on, on

KERNELS = (INTERPRETER, MODELLED, *GPU)
PLAIN = Int8Case()
CAUSAL = PLAIN.but(s_q=300, d=128, causal=True, sm_count=1)
WIDE_TILES = PLAIN.but(heads=(1, 1), s_kv=1500, d=128, splits=1)
QUICK = [
    WIDE_TILES,
    PLAIN.but(b=2, lengths=((70, 3), (257, 0)), has_sink=True, score_mod="softcap"),
]
OTHERS = [
    PLAIN,
    CAUSAL,
    CAUSAL.but(s_q=600, s_kv=600, left=100, heads=(1, 1)),
    WIDE_TILES.but(causal=True, s_kv=2900, s_q=300),
    WIDE_TILES.but(attn_scale=-0.1),
    WIDE_TILES.but(b=2, lengths=((70, 9), (1411, 130))),
    PLAIN.but(attn_scale=-0.1),
    PLAIN.but(has_bias=True),
    PLAIN.but(has_sink=True, splits=2),
    PLAIN.but(score_mod="squares"),
    PLAIN.but(dropout=0.25),
    PLAIN.but(deterministic=True),
    PLAIN.but(d=256),
    PLAIN.but(d=192, d_v=128, causal=True, s_q=300),
    PLAIN.but(d=128, d_v=64),
    CAUSAL.but(scales_each_query=True),
    WIDE_TILES.but(scales_each_query=True, has_bias=True),
    PLAIN.but(scales_each_query=True, d=256),
]
# The mean relative error of rounding to e4m3. A coarse weight's is 0.031.
ROUNDING = 0.027


def error(got, want):
    return ((got - want).norm() / want.norm()).item()


def exact(case, data):
    q, k, v = (data[port].double().requires_grad_() for port in "qkv")
    group, i, j = case.heads[0] // case.heads[1], torch.arange(case.s_q), torch.arange(case.s_kv)
    s = q @ k.repeat_interleave(group, 1).mT * case.scale
    s = (SCORE_MODS[case.score_mod](torch.tanh, s) if case.score_mod else s) + data.get("bias", 0)
    ahead = j - i[:, None]
    is_seen = (ahead <= (0 if case.causal else math.inf)) & (ahead > -(case.left or math.inf))
    if case.lengths:
        is_seen = is_seen & (i[:, None] < data["seq_len_q"]) & (j < data["seq_len_kv"])
    sink = data.get("sink_token", torch.tensor(-1e30)).expand(*s.shape[:3], 1)
    logits = torch.cat([s.masked_fill(~is_seen, -math.inf), sink], 3)
    o = logits.softmax(3)[..., :-1] @ v.repeat_interleave(group, 1)
    gradients = torch.autograd.grad(o, (q, k, v), data["dO"].double())
    return dict(zip(("O", "dQ", "dK", "dV"), (o.detach(), *gradients), strict=True))


@pytest.mark.parametrize("case", [x for x in (*QUICK, *OTHERS) if not x.dropout], ids=str)
def test_the_primitives_are_attention(case):
    """O and dV meet two or three roundings to three bits, and dQ and dK at most six."""
    data = drawn(case)
    found = forward(case, REFERENCE, data)
    found |= backward(case, REFERENCE, data, found)
    for name, want in exact(case, data).items():
        assert error(found[name], want) < 1.25 * ROUNDING * (6 if name in "dQdK" else 3) ** 0.5


def assert_like_reference(case, runner, data):
    """Only the odd rounding falls the other way, so the two differ by a fraction of one."""
    data = int8_nodes.with_exact_dp(data)  # or one large dS that falls so may be the whole limit
    want, got = (forward(case, each, data) for each in (REFERENCE, runner))
    torch.testing.assert_close(got["Stats"], want["Stats"], rtol=1e-6, atol=0.02)
    assert error(got["O"], want["O"]) < ROUNDING / 4
    gradients = backward(case, runner, data, want)
    for name, gradient in backward(case, REFERENCE, data, want).items():
        assert error(gradients[name], gradient) < ROUNDING / 4, name


@cases_on((KERNELS, [*QUICK, *OTHERS]), slow=OTHERS)
def test_kernels_round_as_the_primitives_do(runner, case):
    assert_like_reference(case, runner, drawn(case))


# The first carries in shared memory, and the second in workspace.
CARRIED = [PLAIN.but(heads=(5, 1), s_q=1000, s_kv=70, sm_count=1, d=d) for d in (64, 256)]


@cases_on(((MODELLED, HOPPER), CARRIED), slow=CARRIED[1:])
def test_sums_that_are_carried_come_back_whole(runner, case):
    assert_like_reference(case, runner, drawn(case))


@on(*KERNELS)
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e4, 1e12])
def test_scores_of_any_size_leave_a_constant_as_it_is(runner, size):
    case = PLAIN.but(heads=(1, 1), s_q=300, causal=True)
    data = drawn(case)
    data |= {"q": data["q"] * size, "v": torch.ones_like(data["v"])}
    found = forward(case, runner, data)
    assert (found["O"] == 1).all()
    assert found["Stats"].isfinite().all()


@on(MODELLED, HOPPER)
@pytest.mark.parametrize("size", [6.0, 50.0, 70.0], ids=["wide", "steep", "steeper"])
def test_wide_scores_are_rounded_alike(runner, size):
    """The last two lie on either side of the slope that the loop's FMA can take."""
    case = CAUSAL.but(heads=(1, 1))
    data = drawn(case)
    data["q"] = data["q"] * size
    want, got = (forward(case, each, data) for each in (REFERENCE, runner))
    torch.testing.assert_close(got["Stats"], want["Stats"], rtol=1e-6, atol=0.1)
    assert (got["Stats"] - want["Stats"]).abs().median() < 1e-3
    assert error(got["O"], want["O"]) < ROUNDING / 4


@on(MODELLED, HOPPER)
def test_a_later_block_of_huge_keys_leaves_earlier_rows_their_dq(runner):
    case = CAUSAL.but(heads=(1, 1), s_q=258, s_kv=258)
    data = drawn(case)
    data["k"][:, :, 256:] = torch.tensor([[500.0], [-500.0]])
    found = forward(case, REFERENCE, data)
    want, got = (
        backward(case, each, data, found)["dQ"][:, :, :256] for each in (REFERENCE, runner)
    )
    assert error(got, want) < ROUNDING / 4


@on(MODELLED, HOPPER)
def test_the_largest_terms_of_dq_do_not_overflow(runner):
    """Every weight is 1, and dS and K are as large as can be, and of the same sign."""
    case = PLAIN.but(heads=(1, 1), s_kv=256)
    data, sign = drawn(case), torch.where(torch.arange(256) < 128, 1.0, -1.0)[:, None]
    data |= {"q": data["q"] * 0, "dO": torch.full_like(data["dO"], 7.0)}
    data |= {"k": sign.expand_as(data["k"]), "v": 7 * sign.expand_as(data["v"])}
    found = backward(case, runner, data, forward(case, runner, data))
    assert error(found["dQ"], exact(case, data)["dQ"]) < ROUNDING


@on(*KERNELS)
def test_the_most_negative_bias_is_only_a_number(runner):
    case = PLAIN.but(heads=(1, 1), s_q=65, has_bias=True)
    data = drawn(case)
    data["bias"][:, :, 7] = data["bias"][..., :128] = torch.finfo(torch.float32).min
    assert_like_reference(case, runner, data)


@on(REFERENCE, *KERNELS)
def test_nan_in_a_bias_reaches_its_row_alone(runner):
    case = PLAIN.but(heads=(1, 1), has_bias=True)
    data = drawn(case)
    data["bias"][0, 0, 5, 200] = math.nan
    spoilt = forward(case, runner, data)["O"].isnan().all(3).flatten()
    assert spoilt.nonzero().flatten().tolist() == [5]


@on(*KERNELS)
@pytest.mark.parametrize("is_rising", [False, True])
def test_each_tile_has_a_range_of_its_own(runner, is_rising):
    """Half the keys have 2**-20 of the others' weight, and values that are 2**20 times as large."""
    case = PLAIN.but(heads=(1, 1), s_q=65, s_kv=512, attn_scale=math.log(2))
    data, faint = drawn(case), (torch.arange(512) < 256)[:, None] == is_rising
    data["q"] = torch.eye(64)[0].expand_as(data["q"])
    data["k"] = torch.eye(64)[0] * torch.where(faint, -10.0, 10.0).expand_as(data["k"])
    data["v"] = torch.where(faint, 2.0**20, 1.0).expand_as(data["v"])
    assert (forward(case, runner, data)["O"] == 2).all()


@pytest.mark.parametrize("d", [64, 128, 256])
def test_every_head_size_takes_the_hopper_kernels(d):
    case = Int8Case(b=4, heads=(32, 8), s_q=4096, s_kv=4096, d=d, causal=True)
    for add_nodes in (int8_nodes.add_forward, int8_nodes.add_backward):
        plan = rig_of(add_nodes, case).plan
        assert {stage.skeleton.family for stage in plan.stages if stage.flop} == {"hopper"}
