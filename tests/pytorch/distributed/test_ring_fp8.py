"""`Fp8Attention` over two ranks, against the same module in one process."""

import pytest
import torch

import sdpa_graph as sg
from tests.pytorch.distributed.cases import starts
from tests.pytorch.fp8.support import (
    assert_accurate,
    assert_same,
    batch_of,
    error,
    exact_step,
    module_of,
    recipes,
    state_of,
    step,
)
from tests.pytorch.support import DEVICES


def batches(device, cu_seqlens):
    """The largest key and the largest gradient lie on different ranks, and never saturate."""
    for seed in range(2):
        batch = batch_of(device, seed, (2, 2, 48, 64) if cu_seqlens is None else (48, 2, 64))
        for name, token in (("k", 0), ("d_o", 20)):
            batch[name].select(2 if cu_seqlens is None else 0, token)[..., 0] = 7 - seed
        yield batch


def trained(recipe, device, options, is_sharded):
    """The results of each step, and the state after the last."""
    parallel = sg.ContextParallel() if is_sharded else None
    module, steps = module_of(recipe, device, context_parallel=parallel), []
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    packing = options.get("cu_seqlens")
    where = {"dim": 2 if packing is None else 0, "cu_seqlens": packing}
    for batch in batches(device, packing):
        if parallel:
            batch = {name: parallel.shard(x, **where) for name, x in batch.items()}
        found = step(module, batch, **options)
        if parallel:
            found = {name: parallel.unshard(x, **where) for name, x in found.items()}
        steps.append({name: x.cpu() for name, x in found.items()})
    return steps, {name: x.cpu() for name, x in state_of(module).items()}


def assert_like_one_process(ranks, recipe, device, **options):
    (steps, state), (_, other_state) = ranks(2).run(trained, recipe, device, options, True)
    alone, own_state = trained(recipe, device, options, False)
    assert_same(state, other_state)
    # The amaxes of Q, K, V and dO come before any rounding.
    assert_same(state["amax_history"][:4], own_state["amax_history"][:4])
    for found, own, batch in zip(
        steps, alone, batches("cpu", options.get("cu_seqlens")), strict=True
    ):
        assert_accurate(recipe, found, batch, **options)
        for name, want in exact_step(batch, **options).items():
            assert error(found[name], want) < 1.1 * error(own[name], want), name
    return state, own_state


@recipes("current", "delayed", "delayed_e4m3", "current_forward")
@pytest.mark.parametrize("device", DEVICES)
def test_the_ranks_keep_the_same_scales_and_match_one_process(ranks, recipe, device):
    state, own_state = assert_like_one_process(ranks, recipe, device, is_causal=True)
    assert state["amax_history"].any() == own_state["amax_history"].any()
    torch.testing.assert_close(state, own_state, rtol=0.1, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_packed_sequences_in_a_window(ranks, device):
    assert_like_one_process(ranks, "delayed", device, cu_seqlens=starts(29, 19), window=(11, 0))
