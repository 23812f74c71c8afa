"""Ranks that make different calls all raise, at any call, and can then go on."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import sdpa_graph as sg
from sdpa_graph.pytorch.distributed import agreement, lengths
from sdpa_graph.pytorch.distributed.ring import Ring
from tests.pytorch.distributed.cases import integers, starts
from tests.pytorch.fp8.support import assert_same, batch_of, module_of, state_of, step

X = torch.ones(1, 2, 8, 16)
PACKED = dict.fromkeys(("query", "key", "value"), torch.ones(8, 2, 16))
RULE = "the ranks of the group must make the same call.*"

through_either = pytest.mark.parametrize("has_gloo", [True, False], ids=["gloo", "store"])


def hosts_talk(has_gloo):
    """Without a back end for the CPU, as with NCCL alone, they use the group's store."""
    return mock.patch.object(Ring, "reaches_host", has_gloo)


def within(reach):
    return lambda b, h, i, j: i - j < reach


def reading(table):
    return lambda score, b, h, i, j: score + table[i, j]


def with_one_more(*shape):
    table = torch.zeros(shape)
    table[3, 5] = 1
    return table


# What most ranks pass, what the last one passes instead, and the message.
DISSENTS = {
    "shape": lambda: ({}, {"key": X[:, :, :4]}, r"key is \(1, 2, 8, 16\).* but \(1, 2, 4, 16\)"),
    "dtype": lambda: ({}, {"value": X.half()}, "value is .*float32 .* but .*float16"),
    "gradient": lambda: ({}, {"key": X.clone().requires_grad_()}, "key is .* with a gradient"),
    "option": lambda: ({}, {"is_causal": True}, "is_causal is False on rank 0, but True on rank 3"),
    "no tensor": lambda: ({}, {"query": None}, "rank 3 met TypeError: query"),
    "no flag": lambda: ({}, {"return_lse": 1}, "rank 3 met TypeError: return_lse"),
    "mod": lambda: ({"mask_mod": within(3)}, {"mask_mod": lambda b, h, i, j: j < i}, "program"),
    "mod's float": lambda: ({"mask_mod": within(2.5)}, {"mask_mod": within(3.5)}, "mask_mod"),
    "mod's integer": lambda: ({"mask_mod": within(3)}, {"mask_mod": within(5)}, r"\(3\).*\(5\)"),
    "mod that fails": lambda: (
        {"mask_mod": within(3)},
        {"mask_mod": lambda b, h, i, j: 1 // 0},
        "rank 3 met ZeroDivisionError",
    ),
    "mod's tensor": lambda: (
        {"score_mod": reading(torch.zeros(32, 32))},
        {"score_mod": reading(with_one_more(32, 32))},
        "what tensor 0 of score_mod and mask_mod holds",
    ),
    "mod's large tensor": lambda: (
        {"score_mod": reading(with_one_more(600, 600))},
        {"score_mod": reading(with_one_more(600, 600).roll(1, 1))},
        "what tensor 0 of score_mod and mask_mod holds",
    ),
    "lengths": lambda: (
        {"seqlens_kv": integers(20)},
        {"seqlens_kv": integers(21)},
        r"what seqlens_kv holds is \[20\] on rank 0, but \[21\] on rank 3",
    ),
    "bad lengths": lambda: (
        {"seqlens_q": integers(20)},
        {"seqlens_q": integers(99)},
        "rank 3 met ValueError: seqlens_q",
    ),
    "starts": lambda: (
        PACKED | {"cu_seqlens": starts(8, 24)},
        {"cu_seqlens": starts(24, 8)},
        "what cu_seqlens holds",
    ),
    "sinks": lambda: ({"sinks": torch.zeros(2)}, {"sinks": torch.ones(2)}, "what sinks holds"),
    "padding mask": lambda: (
        {"attn_mask": torch.arange(32) < 30},
        {"attn_mask": torch.arange(32) < 29},
        "what attn_mask holds",
    ),
}


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def with_one_dissenter(case, has_gloo):
    common, change, message = DISSENTS[case]()
    parallel, arguments = sg.ContextParallel(), {"query": X, "key": X, "value": X} | common
    with hosts_talk(has_gloo):
        before = parallel.attention(**arguments)
        with pytest.raises(ValueError, match=RULE + message):
            parallel.attention(**arguments | (change if is_last() else {}))
        return torch.equal(parallel.attention(**arguments), before)


@through_either
@pytest.mark.parametrize("case", DISSENTS)
def test_a_rank_that_differs_makes_all_raise_and_none_hang(ranks, case, has_gloo):
    assert all(ranks(4).run(with_one_dissenter, case, has_gloo))


def unshards_differently():
    parallel, shard = sg.ContextParallel(), torch.zeros(4)
    with pytest.raises(ValueError, match=r"tensor is \(2,\).* but \(4,\)"):
        parallel.unshard(shard[: 2 + 2 * is_last()], 0)
    with pytest.raises(ValueError, match="what cu_seqlens holds"):
        parallel.unshard(shard, 0, cu_seqlens=starts(4, 4 - is_last()))
    with pytest.raises(ValueError, match="rank 1 met IndexError: dim is 1"):
        parallel.unshard(shard, int(is_last()))
    with pytest.raises(ValueError, match="the call is attention on rank 0, but unshard"):
        parallel.unshard(X, 2) if is_last() else parallel.attention(X, X, X)


def test_unlike_shards_are_not_gathered(ranks):
    ranks(2).run(unshards_differently)


def goes_back_differently(has_gloo):
    parallel, x = sg.ContextParallel(), X.clone().requires_grad_()
    with hosts_talk(has_gloo):
        losses = [parallel.attention(x, x, x).sum() for _ in range(3)]
        with pytest.raises(ValueError, match=RULE + "its forward is call"):
            losses[is_last()].backward()
        with pytest.raises(ValueError, match="the call is backward on rank 0, but attention"):
            parallel.attention(x, x, x) if is_last() else losses[2].backward()


@through_either
def test_every_rank_must_run_the_backward_of_the_same_call(ranks, has_gloo):
    ranks(2).run(goes_back_differently, has_gloo)


def keys_after_calls():
    group = dist.new_group([rank for rank in range(4) if rank % 2])
    other = dist.new_group([rank for rank in range(4) if not rank % 2])
    own, counts = group if dist.get_rank() % 2 else other, []
    with hosts_talk(False), mock.patch.object(Ring, "gather", side_effect=AssertionError):
        for calls in (1, 5):
            for _ in range(calls):
                sg.ContextParallel(own).attention(X, X, X, is_causal=own is group)
            dist.barrier()
            counts.append(own.get_group_store().num_keys())
            dist.barrier()
    return counts


def test_groups_keep_apart_in_the_store_and_leave_it_no_fuller(ranks):
    for first, later in ranks(4).run(keys_after_calls):
        assert first == later


def fp8_dissenters():
    parallel, batch = sg.ContextParallel(), batch_of("cpu", shape=(1, 2, 8, 32))
    make = partial(module_of, context_parallel=parallel)
    with pytest.raises(ValueError, match=RULE + "the recipe is"):
        step(make("delayed" if is_last() else "current"), batch)
    with pytest.raises(ValueError, match=RULE + "the recipe is"):
        step(make("block" if is_last() else "current"), batch)
    with pytest.raises(ValueError, match=RULE + "training is True on rank 0"):
        step(make("current").train(not is_last()), batch)
    with pytest.raises(ValueError, match=r"rank 1 met ValueError: .*scales .* are on meta"):
        step(make("current", "meta" if is_last() else "cpu"), batch)
    for recipe, message in (("delayed", "the module's scale"), ("current_e4m3", "lacks a history")):
        step(module := make(recipe), batch)
        if is_last():
            module.reset_parameters()
        with pytest.raises(ValueError, match=RULE + message):
            step(module, batch)


def test_fp8_modules_must_have_one_recipe_and_one_state(ranks):
    ranks(2).run(fp8_dissenters)


@contextmanager
def as_on_a_gpu():
    """Contents are not read, and a check that fails only leaves its message and a NaN."""
    messages = []

    def require(holds, message):
        messages.extend([] if holds else [message])
        return torch.where(holds, 1.0, torch.nan)

    with ExitStack() as stack:
        stack.enter_context(hosts_talk(False))
        stack.enter_context(mock.patch.object(agreement, "_is_readable", return_value=False))
        for module in (agreement, lengths):
            stack.enter_context(mock.patch.object(module, "require", require))
        yield messages


UNREAD = {
    "unlike": lambda: ({"seqlens_kv": integers(9 + is_last())}, "what seqlens_kv"),
    "too long": lambda: ({"seqlens_q": integers(99)}, "seqlens_q must be"),
    "falling": lambda: ({"cu_seqlens": integers(-8, 30, 8), "window": (3, 0)}, "never fall"),
}


def with_unread_contents(case, recipe):
    parallel, batch = sg.ContextParallel(), batch_of("cpu", shape=(1, 2, 8, 32))
    module, (options, message) = module_of(recipe, context_parallel=parallel), UNREAD[case]()
    with as_on_a_gpu() as messages:
        good = step(module, batch, seqlens_kv=integers(9))
        assert not messages
        assert all(x.isfinite().all() for x in good.values())
        before = state_of(module)
        for attend in (parallel.attention, module):
            assert all(x.isnan().all() for x in step(attend, batch, **options).values())
    assert message in messages[0]
    assert_same(state_of(module), before)


@pytest.mark.parametrize("recipe", ["delayed", "delayed_forward"])
@pytest.mark.parametrize("case", UNREAD)
def test_contents_that_the_host_cannot_read_give_nan_and_no_history(ranks, case, recipe):
    ranks(2).run(with_unread_contents, case, recipe)


def over_nccl():
    """NCCL takes one rank to a GPU, but connects only when it first sends, which is never here."""
    parallel, x = sg.ContextParallel(), X.cuda().bfloat16()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for change in ({"mask_mod": within(3 + is_last())}, {"scale": "1" if is_last() else 1.0}):
            with pytest.raises(ValueError, match=RULE):
                parallel.attention(x, x, x, **change)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_ranks_with_nccl_alone_compare_with_no_wait_for_the_gpu(ranks):
    ranks(2, "nccl").run(over_nccl)


def with_bad_lengths_on_a_gpu():
    parallel, x = sg.ContextParallel(), X.cuda().bfloat16()
    assert parallel.attention(x, x, x, seqlens_kv=integers(99).cuda()).isnan().all()
    with pytest.raises(ValueError, match="seqlens_kv must be from 0 to"):
        parallel.attention(x, x, x)
    assert parallel.attention(x, x, x).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("group", [(2,), (1, "nccl")], ids=["gloo", "nccl"])
def test_the_next_call_reports_bad_lengths_on_a_gpu(ranks, group):
    ranks(*group).run(with_bad_lengths_on_a_gpu)
