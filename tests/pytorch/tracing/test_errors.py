"""A mod that cannot be traced is refused, with its name, the cause and the user's line."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_graph

Q = torch.zeros(1, 2, 4, 16)
TABLE = torch.zeros(2, 4)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x


def refusal(**mods):
    with pytest.raises(TypeError) as caught:
        sdpa_graph.attention(Q, Q, Q, **mods)
    return str(caught.value)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda s, i: torch.atan(s), "atan cannot be traced"),
        (lambda s, i: s.cumsum(0), "cumsum cannot be traced"),
        (lambda s, i: F.dropout(s), "dropout cannot be traced"),
        (lambda s, i: torch.stack([s, s]), "stack cannot be traced"),
        (lambda s, i: TABLE @ s, "matmul.* cannot be traced"),
        (lambda s, i: torch.ops.aten.tanh(s), "torch.ops.aten.tanh cannot be traced"),
        (lambda s, i: s.max(), "max cannot be traced as a reduction"),
        (lambda s, i: torch.max(s, 0), "max cannot be traced as a reduction"),
        (lambda s, i: s if i > 0 else -s, "has no truth"),
        (lambda s, i: 0 < i < 3, "has no truth"),
        (lambda s, i: min(i, 3), "has no truth"),
        (lambda s, i: math.exp(s), "not a Python number"),
        (lambda s, i: [1.0, 2.0][i], "not a Python number"),
        (lambda s, i: TABLE[0, i:], "not a Python number"),
        (lambda s, i: torch.tensor(s), "cannot go to torch.tensor"),
        (lambda s, i: s + TABLE, r"shape \(2, 4\) is used with shape \(2, 4\) left"),
        (lambda s, i: TABLE * s, r"shape \(2, 4\) is used with shape \(2, 4\) left"),
        (lambda s, i: s + TABLE[i], r"shape \(2, 4\) is used with shape \(4,\) left"),
        (lambda s, i: TABLE[i, i, i], "3 indices for a tensor with 2 axes"),
        (lambda s, i: s[i], "1 indices for a tensor with 0 axes"),
        (lambda s, i: TABLE[0, i / 2], "an index is float32"),
        (lambda s, i: TABLE[i > 0, i], "an index is bool"),
        (lambda s, i: TABLE[2, i], "index 2 is out of range for an axis of size 2"),
        (lambda s, i: TABLE[None, i], "not NoneType"),
        (lambda s, i: TABLE[:0][i, i], "is empty"),
        (lambda s, i: TABLE.to("meta")[i, i], "is on meta, but query is on cpu"),
        (lambda s, i: TABLE.cfloat()[i, i], "complex64 cannot be traced"),
        (lambda s, i: torch.zeros(()).add_(s), "would write to a captured tensor"),
        (lambda s, i: i.add_(s), "cannot store float32 in a int32 value"),
        (lambda s, i: torch.exp(s, out=TABLE), "out="),
        (lambda s, i: torch.ones_like(s, pin_memory=True), "ones_like .* 'pin_memory'"),
        (lambda s, i: s.new_ones((2,)), r"a size must be \(\)"),
        (lambda s, i: s.div(2, rounding_mode="up"), "rounding_mode is 'up'"),
        (lambda s, i: s.to("meta"), "cannot move from cpu to meta"),
        (lambda s, i: s.detach(), "detach cannot be traced"),
        (lambda s, i: i > 0 & s < 1, r"write \(a < b\) & \(c < d\)"),
        (lambda s, i: (i > 0) - (i < 0), "does not subtract bools"),
        (lambda s, i: torch.where(i, s, s), "a condition must be bool, not int32"),
        (lambda s, i: (i > 0) << (i > 1), "a shift takes integers"),
        (lambda s, i: i.masked_fill(i > 0, -math.inf), "-inf cannot be stored in int32"),
        (lambda s, i: i // 0, "divided by zero"),
        (lambda s, i: i**-1, "negative integer power"),
        (lambda s, i: i + 2**70, "does not fit in int64"),
        (lambda s, i: s + "1", "not str"),
    ],
)
def test_the_cause_is_given_with_the_line(function, cause):
    def my_mod(score, b, h, q_idx, kv_idx):
        return score + function(score, q_idx) * 1.0

    with pytest.raises(TypeError, match=f"^score_mod 'my_mod': .*{cause}") as caught:
        sdpa_graph.attention(Q, Q, Q, score_mod=my_mod)
    assert f"at {__file__}:{function.__code__.co_firstlineno}: (lambda s, i:" in str(caught.value)


@pytest.mark.parametrize(
    ("role", "mod", "cause"),
    [
        ("score_mod", lambda b, h, i, j: i >= j, "must take (score, b, h, q_idx, kv_idx)"),
        ("mask_mod", lambda s, b, h, i, j: s, "must take (b, h, q_idx, kv_idx)"),
        ("mask_mod", partial(lambda b, h, i, j, n: i > n), "missing a required argument: 'n'"),
        ("mask_mod", lambda b, h, i, j: i - j, "must return a bool, not int32"),
        ("score_mod", lambda s, b, h, i, j: i >= j, "must return a score, not a bool"),
        ("score_mod", lambda s, b, h, i, j: None, "must return one value, not NoneType"),
        ("score_mod", lambda s, b, h, i, j: TABLE[h], "is used with shape (4,) left"),
    ],
)
def test_a_wrong_signature_or_result(role, mod, cause):
    message = refusal(**{role: mod})
    assert message.startswith(f"{role} '<lambda>': ")
    assert cause in message
    assert f"at {__file__}:" in message


def test_what_is_not_a_function():
    block_mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 4, 4, device="cpu")
    assert "a BlockMask goes in mask_mod" in refusal(score_mod=block_mask)
    assert "a tensor goes in attn_mask" in refusal(mask_mod=TABLE > 0)
    assert "score_mod must be a function" in refusal(score_mod=2.0)


def test_a_backward_of_the_users_own_is_not_ignored():
    message = refusal(score_mod=lambda s, b, h, i, j: Doubled.apply(s))
    assert "torch.autograd.Function cannot be traced" in message
    assert message.endswith("return 2 * x")


def test_a_value_kept_from_another_call():
    kept = []

    def score_mod(score, b, h, i, j):
        kept.append(i - j)
        return score + kept[0]

    sdpa_graph.attention(Q, Q, Q, score_mod=score_mod)
    assert "kept from another mod or call" in refusal(score_mod=score_mod)


def test_the_users_own_error_passes_through():
    assert refusal(score_mod=lambda s, b, h, i, j: len(3)) == "object of type 'int' has no len()"
