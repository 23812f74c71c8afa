"""Block scaling in a ring, against float64 and against the same module in one process."""

from functools import partial
from unittest import mock

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.pytorch.distributed.ring import Ring
from tests.pytorch.distributed import cases
from tests.pytorch.distributed.cases import CAUSAL, LOW, arguments_of, starts, summed, through
from tests.pytorch.fp8.support import batch_of, error, limit, module_of, step, with_shared_offset
from tests.pytorch.support import DEVICES
from tests.support.sweeps import sweep

OPERANDS = {"query": "q", "key": "k", "value": "v"}


def made(case, device, deviations):
    arguments = arguments_of(case, torch.bfloat16, device, features=64)
    operands = {short: arguments[name].detach() for name, short in OPERANDS.items()}
    shifted = with_shared_offset(operands, deviations)
    return arguments | {name: shifted[short].requires_grad_() for name, short in OPERANDS.items()}


def in_ring(recipe, *settings):
    parallel = sg.ContextParallel()
    attend = module_of(recipe, context_parallel=parallel)
    return cases.results(partial(through, parallel, attend), made(*settings))


def assert_like_one_process(processes, case, device="cpu", deviations=0, recipe="block"):
    found = summed(processes.run(in_ring, recipe, case, device, deviations))
    arguments = made(case, device, deviations)
    alone = cases.results(partial(module_of(recipe), return_lse=True), arguments)
    for name, want in cases.exact(arguments).items():
        assert torch.equal(found[name].isneginf(), want.isneginf()), name
        got, own, want = (x[~want.isneginf()] for x in (found[name], alone[name], want))
        if name in ("o", "d_query", "d_key", "d_value"):
            assert error(got, want) < 1.25 * error(own, want), name
        # The limit is on a mean. A few sinks' error strays from that, so it has two deviations.
        spread = 1 + 2 / len(want) ** 0.5 * (name == "d_sinks")
        assert error(got, want) < spread * limit("block", name.replace("value", "v")), name


@pytest.mark.parametrize(
    "case",
    sweep(cases.CASES, quick=["grouped", "softcap and sinks", "lengths", "both mods", "packed"]),
)
def test_options(ranks, case):
    assert_like_one_process(ranks(2), case)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("size", "length"), [(1, 40), (1, 512), (2, 1024), (2, 1200), (4, 64)])
def test_halves_of_whole_and_of_broken_blocks_with_a_shared_offset(ranks, device, size, length):
    case = CAUSAL | {"queries": length, "batch": 1, "heads": 2}
    assert_like_one_process(ranks(size), case, device, deviations=20)


@pytest.mark.parametrize(
    "case",
    [
        "shifted lengths",
        "top left of more keys",
        CAUSAL | LOW | {"queries": 16, "keys": 80, "window": (9, 0)},
        LOW
        | {"window": (3, 0), "cu_seqlens": starts(9, 0, 14), "cu_seqlens_kv": starts(40, 5, 21)},
    ],
)
def test_the_mean_is_of_the_keys_that_some_query_sees(ranks, case):
    assert_like_one_process(ranks(2), case, deviations=20)


def test_a_16_bit_backward(ranks):
    assert_like_one_process(ranks(2), "causal", recipe="block_forward")


def types_sent():
    module, batch = module_of("block", context_parallel=sg.ContextParallel()), batch_of("cpu")
    with mock.patch.object(Ring, "pass_on", autospec=True, side_effect=Ring.pass_on) as pass_on:
        step(module, batch)
    return [x.dtype for x in pass_on.call_args_list[0].args[1] if x.shape == batch["k"].shape]


def test_keys_and_values_travel_in_8_bits(ranks):
    assert ranks(2).run(types_sent) == [[torch.int8, torch.float8_e4m3fn]] * 2


def padded_on_the_left(fill):
    """The mask hides all of the first chunk, and half of the second."""
    arguments = made(CAUSAL | {"queries": 64, "is_causal": False}, "cpu", 20)
    is_shown = torch.arange(64) >= 24
    for name in ("key", "value") if fill else ():
        x = arguments[name].detach().masked_fill(~is_shown[:, None], fill)
        arguments[name] = x.requires_grad_()
    return arguments | {"attn_mask": is_shown.view(1, 1, 1, -1)}


def padded_in_ring(fill):
    parallel = sg.ContextParallel()
    attend = module_of("block", context_parallel=parallel)
    return cases.results(partial(through, parallel, attend), padded_on_the_left(fill))


def test_keys_that_a_padding_mask_hides_reach_no_scale(ranks):
    found, exact = summed(ranks(2).run(padded_in_ring, 1e30)), cases.exact(padded_on_the_left(None))
    for name in ("o", "d_query", "d_key"):
        assert error(found[name], exact[name]) < limit("block", name), name
