"""Block scaling in a ring, against float64 and against the same module in one process."""

from functools import partial
from unittest import mock

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.fp8.block import visibility
from tests.pytorch.distributed import cases
from tests.pytorch.distributed.cases import CAUSAL, LOW, arguments_of, starts, summed, through
from tests.pytorch.fp8.support import (
    assert_same,
    batch_of,
    error,
    limit,
    module_of,
    step,
    with_shared_offset,
)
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


@pytest.mark.parametrize("case", ["causal", "packed causal"])
def test_a_shared_offset_under_softcap(ranks, case):
    assert_like_one_process(ranks(2), cases.CASES[case]() | {"softcap": 30.0}, deviations=20)


def test_a_16_bit_backward(ranks):
    assert_like_one_process(ranks(2), "causal", recipe="block_forward")


def types_sent():
    module, batch = module_of("block", context_parallel=sg.ContextParallel()), batch_of("cpu")
    with mock.patch.object(Ring, "pass_on", autospec=True, side_effect=Ring.pass_on) as pass_on:
        step(module, batch)
    return [x.dtype for x in pass_on.call_args_list[0].args[1] if x.shape == batch["k"].shape]


def test_keys_and_values_travel_in_8_bits(ranks):
    assert ranks(2).run(types_sent) == [[torch.int8, torch.float8_e4m3fn]] * 2


def from_key(first, b, h, i, j):
    return j >= first[b]


def hiding(kind):
    """Options for 64 tokens, and which of them are padding as keys and as queries."""
    i = torch.arange(64)
    is_token, nothing = i >= 24, i < 0  # all of the first chunk, and half of the second
    row, lowest = is_token.view(1, 1, 1, -1), torch.finfo(torch.float32).min
    across = is_token & (i + i[:, None] >= 63)  # some keys are for the other rank's queries alone
    packed = {"cu_seqlens": starts(40, 24), "mask_mod": partial(from_key, torch.tensor([24, 0]))}
    mask_mod = partial(from_key, torch.full((cases.BATCH,), 24))
    options = {
        "boolean": {"attn_mask": row},
        "lowest": {"attn_mask": torch.zeros(64, 64).masked_fill(~across, lowest)},
        "ALiBi": {"attn_mask": torch.zeros(row.shape).masked_fill(~row, lowest), "alibi": True},
        "causal": CAUSAL | {"attn_mask": row},
        "window": {"attn_mask": row, "window": (9, 0)},
        "mask_mod": CAUSAL | {"mask_mod": mask_mod, "sinks": torch.ones(cases.HEADS)},
        "packed": CAUSAL | packed,
    }[kind]
    return options, ~is_token, ~is_token if {"is_causal", "window"} & options.keys() else nothing


def padded_in_ring(kind, filling):
    options, keys, queries = hiding(kind)
    arguments = made(options | {"queries": 64}, "cpu", 20)
    for name, rows in {"query": queries, "key": keys, "value": keys}.items() if filling else ():
        rows = rows[:, None, None] if kind == "packed" else rows[:, None]
        arguments[name] = arguments[name].detach().masked_fill(rows, filling).requires_grad_()
    parallel = sg.ContextParallel()
    attend = module_of("block", context_parallel=parallel)
    return cases.results(partial(through, parallel, attend), arguments)


@pytest.mark.parametrize(
    "kind", ["boolean", "lowest", "ALiBi", "causal", "window", "mask_mod", "packed"]
)
def test_padding_that_is_only_masked_reaches_no_scale(ranks, kind):
    assert_like_one_process(ranks(2), hiding(kind)[0] | {"queries": 64}, deviations=20)
    assert_same(*(summed(ranks(2).run(padded_in_ring, kind, x)) for x in (1e4, None)))


def probes_under_a_window():
    module = module_of("block", context_parallel=sg.ContextParallel())
    with mock.patch.object(visibility, "_probed") as probed:
        step(module, batch_of("cpu"), window=(9, 0), alibi=True)
    return probed.call_count


def test_a_band_alone_needs_no_probe(ranks):
    assert ranks(2).run(probes_under_a_window) == [0, 0]
