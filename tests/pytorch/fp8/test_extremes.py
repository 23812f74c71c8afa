"""Rows of huge scores, keys that nothing sees, and bad lengths, in FP8."""

import math

import pytest
import torch

from tests.pytorch.fp8.support import (
    assert_accurate,
    assert_same,
    batch_of,
    error,
    limit,
    module_of,
    on_each_back_end,
    recipes,
    state_of,
    step,
)
from tests.support.reports import outcome

LOW = {"alignment": "bottom_right"}


def on_device(options, device):
    """Lists become tensors."""
    return {
        name: torch.tensor(x, dtype=torch.int32, device=device) if isinstance(x, list) else x
        for name, x in options.items()
    }


@on_each_back_end("block", "current", "delayed_forward")
@pytest.mark.parametrize("filling", [torch.finfo(torch.float32).min, -1e9])
def test_rows_of_huge_scores(backend, device, recipe, filling):
    batch, mask = batch_of(device, shape=(1, 1, 32, 32)), torch.zeros(32, 32, device=device)
    mask[:5] = filling
    found = step(module_of(recipe, device, backend), batch, attn_mask=mask)
    eager = step(
        lambda q, k, v: (q @ k.mT * 32**-0.5 + mask).softmax(-1) @ v,
        {name: x.float() for name, x in batch.items()},
    )
    for name, want in eager.items():
        assert error(found[name], want.double()) < limit(recipe, name), name


# The options, the shapes of the queries and of the keys, and the keys that no query sees.
UNSEEN = {
    "old": (LOW | {"window": (3, 0)}, (2, 2, 9), (2, 2, 100), (..., slice(88), slice(None))),
    "later": ({"is_causal": True}, (2, 2, 20), (2, 2, 48), (..., slice(20, None), slice(None))),
    "by lengths": (
        LOW | {"window": (2, None), "seqlens_q": [3, 20], "seqlens_kv": [30, 22]},
        *((2, 2, 20), (2, 2, 30), (0, slice(None), slice(25))),
    ),
    "packed": (
        {"window": (None, 1), "cu_seqlens": [0, 2, 2, 22], "cu_seqlens_kv": [1, 9, 14, 35]},
        *((22, 2), (36, 2), [0, *range(4, 14), 35]),
    ),
}


@on_each_back_end("block", "delayed")
@pytest.mark.parametrize("case", UNSEEN)
def test_keys_that_no_query_sees_reach_no_amax_and_no_result(backend, device, recipe, case):
    options, of_queries, of_keys, unseen = UNSEEN[case]
    options, outcomes = on_device(options, device), []
    for filling in (math.nan, 0):
        batch = batch_of(device, shape=(*of_queries, 32))
        for name in "kv":
            batch[name] = batch_of(device, 1, (*of_keys, 32))[name]
            batch[name][unseen] = filling
        module = module_of(recipe, device, backend)
        found = step(module, batch, deterministic=True, **options)
        outcomes.append(found | state_of(module))
    assert_same(*outcomes)
    assert_accurate(recipe, found, batch, **options)


# Each is for 40 rows, of which the last 10 are in no sequence.
BAD_LENGTHS = {
    "past the end": ({"cu_seqlens": [0, 30, 70]}, "cu_seqlens"),
    "negative": ({"cu_seqlens": [-8, 10, 40]}, "cu_seqlens"),
    "falling": ({"cu_seqlens": [0, 30, 10, 40]}, "cu_seqlens"),
    "past the bound": ({"cu_seqlens": [0, 5, 40], "max_seqlen": 8}, "max_seqlen"),
    "past the next": ({"cu_seqlens": [0, 20, 40], "seqlens_kv": [99, 10]}, "seqlens_kv"),
    "in a window": (
        LOW | {"window": (2, 0), "cu_seqlens": [0, 20, 30], "cu_seqlens_kv": [50, -(2**31), 40]},
        "cu_seqlens_kv",
    ),
    "keys": ({"seqlens_kv": [99, 30]}, "seqlens_kv"),
    "queries": ({"seqlens_q": [30, -1], "is_causal": True}, "seqlens_q"),
}


def with_bad_lengths(case, device):
    options, name = BAD_LENGTHS[case]
    is_packed = "cu_seqlens" in options
    batch = batch_of(device, shape=(40, 1, 32) if is_packed else (2, 1, 40, 32))
    for x in batch.values():
        x.narrow(0 if is_packed else 2, 30, 10).fill_(1e4)
    return batch, on_device(options, device), name


@pytest.mark.parametrize(
    ("case", "backend"),
    [*((case, "reference") for case in BAD_LENGTHS), ("in a window", "interpreter")],
)
@recipes("block", "delayed")
def test_bad_lengths_are_named_on_the_cpu(recipe, case, backend):
    batch, options, name = with_bad_lengths(case, "cpu")
    with pytest.raises(ValueError, match=name):
        step(module_of(recipe, "cpu", backend), batch, **options)


@pytest.mark.gpu
@recipes("block", "current_e4m3", "delayed", "delayed_forward")
@pytest.mark.parametrize("case", BAD_LENGTHS)
def test_bad_lengths_give_nan_and_no_history_on_a_gpu(recipe, case):
    module, (batch, options, name) = module_of(recipe, "cuda"), with_bad_lengths(case, "cuda")
    step(module, batch_of("cuda"))
    before = state_of(module)
    found, message = outcome(lambda: step(module, batch, **options))
    assert name in message
    if recipe == "block" and "cu_seqlens" not in options:  # where sequences share no scale
        (bad,) = {int(row) for x in found.values() for row in x.isnan().nonzero()[:, 0].unique()}
        found = {result: x[bad] for result, x in found.items()}
    assert all(x.isnan().any() and not x.nan_to_num(0).any() for x in found.values())
    assert_same(state_of(module), before)
