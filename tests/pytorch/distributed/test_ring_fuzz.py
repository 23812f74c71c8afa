"""Random bands and lengths in a ring, with NaN in every row that is dead."""

import random
from functools import partial

import pytest
import torch

from tests.pytorch.distributed import cases
from tests.pytorch.distributed.cases import arguments_of, integers, starts, summed
from tests.pytorch.distributed.test_extremes import on_rank
from tests.pytorch.fp8.support import module_of
from tests.support.sweeps import sweep


def drawn(seed):
    draw = random.Random(seed)
    case = {
        "heads": 1,
        "alignment": draw.choice(["top_left", "bottom_right"]),
        "window": tuple(draw.choice([None, 0, 1, 5, 2**40]) for _ in range(2)),
    }
    if draw.random() < 0.5:
        case |= {"queries": draw.choice([4, 12]), "keys": draw.choice([4, 12, 24])}
        rooms = [[case[name]] * cases.BATCH for name in ("queries", "keys")]
    else:
        rooms = [[1 + draw.randrange(9), draw.randrange(3), draw.randrange(14)] for _ in range(2)]
        case["cu_seqlens"] = starts(*rooms[0])
        if draw.random() < 0.6:
            case["cu_seqlens_kv"] = starts(*rooms[1])
        else:
            rooms[1] = rooms[0]
    for name, bound, room in zip(("q", "kv"), ("max_seqlen", "max_seqlen_kv"), rooms, strict=True):
        if draw.random() < 0.5:
            room = [draw.randint(0, most) for most in room]
            case[f"seqlens_{name}"] = integers(*room)
        if "cu_seqlens" in case:
            case[bound] = max(room)
    return case


def with_dead_keys(case, filling, dtype=torch.float32):
    """A key is dead if its value has no gradient."""
    arguments = arguments_of(case, dtype)
    is_dead = (cases.exact(arguments)["d_value"] == 0).all(-1)
    for name in ("key", "value"):
        arguments[name].detach()[is_dead] = filling
    return arguments


def has_band(case):
    """Without one, the keys of a sequence that has no queries are live."""
    return case["window"][case["alignment"] == "top_left"] not in (None, 2**40)


@pytest.mark.parametrize("seed", sweep(range(16), quick=range(6)))
def test_a_ring_and_fp8_pass_over_the_dead_keys(ranks, seed):
    case = drawn(seed)
    filling = torch.nan if has_band(case) else 0
    found = summed(ranks(2).run(on_rank, partial(with_dead_keys, case, filling)))
    cases.assert_as_good(found, with_dead_keys(case, 0))

    in_fp8 = partial(module_of("current"), return_lse=True)
    clean, dirty = (with_dead_keys(case, x, torch.bfloat16) for x in (0, filling))
    torch.testing.assert_close(*(cases.results(in_fp8, x) for x in (dirty, clean)), rtol=0, atol=0)
