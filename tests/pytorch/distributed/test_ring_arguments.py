"""Sharding, and what context parallel refuses."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.nn.attention.bias import causal_lower_right

import sdpa_graph as sg
from tests.pytorch.distributed import cases
from tests.pytorch.distributed.cases import arguments_of, integers, starts

X = torch.zeros(1, 2, 8, 16)
TOKENS = torch.zeros(8, 2, 16)


def there_and_back(whole, dim, cu_seqlens=None):
    parallel = sg.ContextParallel()
    shard = parallel.shard(whole, dim, cu_seqlens=cu_seqlens)
    return shard.tolist(), parallel.unshard(shard, dim, cu_seqlens=cu_seqlens).tolist()


def test_a_rank_holds_an_early_and_a_late_chunk(ranks):
    shards, wholes = zip(*ranks(4).run(there_and_back, torch.arange(16), 0), strict=True)
    assert shards == ([0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9])
    assert wholes == (list(range(16)),) * 4


def test_each_packed_sequence_is_padded_and_cut_by_itself(ranks):
    whole = torch.tensor([[11, 12, 13, 14, 15, 21, 22, 23, 24, 99]])
    shards, wholes = zip(*ranks(2).run(there_and_back, whole, -1, starts(5, 0, 4)), strict=True)
    assert shards == ([[11, 12, 21, 0, 0, 24]], [[13, 14, 22, 15, 0, 23]])
    assert wholes == (whole[:, :9].tolist(),) * 2


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("cu_seqlens", [None, starts(3, 5)], ids=["dense", "packed"])
def test_any_dtype_and_layout_comes_back(ranks, dtype, cu_seqlens):
    whole = (torch.arange(24).view(8, 3).T % 3 + torch.arange(8) % 2).to(dtype)
    assert ranks(2).run(there_and_back, whole, 1, cu_seqlens)[1][1] == whole.tolist()


def in_ring(case):
    parallel = sg.ContextParallel()
    return cases.results(partial(cases.through, parallel, parallel.attention), arguments_of(case))


@pytest.mark.parametrize(
    "empty", [{"batch": 0}, {"queries": 0, "keys": 8}, {"keys": 0}, {"cu_seqlens": starts(0, 0)}]
)
def test_empty_operands(ranks, empty):
    case = empty | {"window": (2, 1), "sinks": cases.floats(cases.HEADS)}
    found = cases.summed(ranks(2).run(in_ring, case))
    torch.testing.assert_close(found, cases.in_one_process(arguments_of(case)))


def with_three_axes():
    parallel = sg.ContextParallel()
    torch.manual_seed(0)
    whole = torch.randn(3, 12, 8)
    x = parallel.shard(whole, 1)
    found = parallel.unshard(parallel.attention(x, x, x[..., :4], is_causal=True), 1)
    return found, sg.attention(whole, whole, whole[..., :4], is_causal=True)


def test_operands_need_no_batch_and_may_differ_in_features(ranks):
    torch.testing.assert_close(*ranks(2).run(with_three_axes)[0])


def refuses(method, args, options, error, message):
    with pytest.raises(error, match=message):
        getattr(sg.ContextParallel(), method)(*args, **options)


def takes_three(b, h, i):
    return i > 0


def sorts(score, b, h, i, j):
    return score.sort()


@pytest.mark.parametrize(
    ("operand", "options", "error", "message"),
    [
        (X, {"page_table": integers(0)[None]}, NotImplementedError, "page_table.*merge_attention"),
        (X[:, :, :7], {}, ValueError, "query has 7 tokens, but a shard is two equal chunks"),
        (X, {"attn_mask": torch.zeros(8, 8)}, ValueError, r"attn_mask .*\(1, 2, 8, 16\)"),
        (X, {"attn_mask": 3}, TypeError, "attn_mask"),
        (TOKENS, {"cu_seqlens": starts(3, 5)}, ValueError, "query has 8 tokens, which is not"),
        (TOKENS, {"cu_seqlens": starts(16), "attn_mask": X}, ValueError, "attn_mask cannot go"),
        (X, {"mask_mod": takes_three}, TypeError, "mask_mod 'takes_three'.*must take"),
        (X, {"score_mod": sorts, "alibi": True}, TypeError, "score_mod 'sorts'.*sort"),
        (X, {"mask_mod": X, "window": (1, 1)}, TypeError, "mask_mod must be a function"),
        (X, {"sinks": torch.zeros(3)}, ValueError, "sinks has shape"),
        (X, {"return_lse": 1}, TypeError, "return_lse"),
        (None, {}, TypeError, "query"),
    ],
)
def test_attention_names_a_bad_argument(ranks, operand, options, error, message):
    ranks(2).run(refuses, "attention", [operand] * 3, options, error, message)


@pytest.mark.parametrize(
    ("method", "args", "cu_seqlens", "error", "message"),
    [
        ("shard", (torch.zeros(10), 0), None, ValueError, "10 elements.*pad it to 12"),
        ("shard", (X, 4), None, IndexError, "dim is 4"),
        ("shard", (X, 1.0), None, TypeError, "dim"),
        ("shard", ([1], 0), None, TypeError, "tensor"),
        ("shard", (X, 2), starts(9), ValueError, "cu_seqlens ends at 9"),
        ("shard", (X, 2), integers(0, 5, 3), ValueError, "cu_seqlens must .* never falls"),
        ("shard", (X, 2), integers(1, 8), ValueError, "cu_seqlens must .* starts at 0"),
        ("shard", (X, 2), [0, 8], TypeError, "cu_seqlens must be an int32 or int64 tensor"),
        ("shard", (X, 2), torch.tensor([0, 2**62, -(2**63), 4]), ValueError, "never falls"),
        ("unshard", (X, 2), torch.tensor([0, 2**50]), ValueError, "a shard of these cu_seqlens"),
        ("unshard", (X, 0), None, ValueError, "1 elements along dim 0"),
        ("unshard", (X, 2), starts(8), ValueError, "a shard of these cu_seqlens has 4"),
    ],
)
def test_sharding_names_a_bad_argument(ranks, method, args, cu_seqlens, error, message):
    ranks(2).run(refuses, method, args, {"cu_seqlens": cu_seqlens}, error, message)


HUGE = 2**63 - 1
PACKED = {"cu_seqlens": starts(4, 12)}


@pytest.mark.parametrize(
    ("operand", "options", "message"),
    [
        (X, {"seqlens_kv": integers(99)}, "seqlens_kv must be from 0 to the tokens"),
        (X, {"seqlens_q": integers(-1)}, "seqlens_q must be from 0 to the tokens"),
        (X, {"seqlens_q": torch.tensor([2**32 + 3])}, "seqlens_q must be from 0 to the tokens"),
        (TOKENS, {"cu_seqlens": integers(-8, 0, 8)}, "cu_seqlens must not be negative"),
        (TOKENS, {"cu_seqlens": integers(0, 24, 16)}, "cu_seqlens must .* never fall"),
        (TOKENS, {"cu_seqlens": torch.tensor([0, 2**32 + 16])}, "not a shard .* cu_seqlens"),
        (TOKENS, {"cu_seqlens": torch.tensor([0, 16, HUGE])}, "not a shard .* cu_seqlens"),
        (TOKENS, PACKED | {"cu_seqlens_kv": integers(0, 20, 16)}, "cu_seqlens_kv must"),
        (TOKENS, PACKED | {"seqlens_kv": integers(5, 3)}, "seqlens_kv must be from 0 to its"),
        (TOKENS, PACKED | {"max_seqlen": 11}, "max_seqlen is less than"),
        (TOKENS, PACKED | {"max_seqlen": 12, "max_seqlen_kv": 4}, "max_seqlen_kv is less than"),
    ],
)
def test_bad_lengths_are_named(ranks, operand, options, message):
    ranks(2).run(refuses, "attention", [operand] * 3, options, ValueError, message)


def refuses_other_kinds():
    mesh = init_device_mesh("cpu", (2,))
    refuses("attention", [DTensor.from_local(X, mesh), X, X], {}, TypeError, "query is a DTensor")
    with pytest.raises(TypeError, match="sinks is a DTensor"):
        sg.attention(X, X, X, sinks=DTensor.from_local(X[0, :, 0, 0], mesh))
    bias = causal_lower_right(16, 16)
    refuses("attention", [X, X, X, bias], {}, NotImplementedError, "attn_mask.*CausalBias")
    with pytest.raises(ValueError, match="group is a mesh of 2 dimensions"):
        sg.ContextParallel(init_device_mesh("cpu", (1, 2)))
    with pytest.raises(TypeError, match="group"):
        sg.ContextParallel([0, 1])


def test_other_kinds_of_tensor_and_group_are_refused(ranks):
    ranks(2).run(refuses_other_kinds)


def test_a_group_must_exist():
    with pytest.raises(RuntimeError, match="init_process_group"):
        sg.ContextParallel()


def differentiates_twice():
    x = X.clone().requires_grad_()
    out = sg.ContextParallel().attention(x, x, x)
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (gradient * x).sum().backward()


def test_a_second_derivative_is_refused_and_not_dropped(ranks):
    ranks(2).run(differentiates_twice)


def group_of_a_copy():
    return copy.deepcopy({"layer": sg.ContextParallel()})["layer"].group is dist.group.WORLD


def test_a_model_that_holds_one_can_be_copied(ranks):
    assert all(ranks(2).run(group_of_a_copy))
