"""Calls of attention on whole tensors, which every process can make for itself by name."""

import math
import sys
from functools import partial
from itertools import accumulate

import torch

import sdpa_graph as sg
from tests.pytorch.support import plain_attention, randn, results_and_gradients

BATCH, HEADS, LENGTH = 2, 6, 40
PACKED = (9, 8, 8, 12, 8, 12)


def integers(*numbers):
    return torch.tensor(numbers, dtype=torch.int32)


def starts(*lengths):
    return integers(0, *accumulate(lengths))


def floats(*shape):
    return randn(*shape, dtype=torch.float32)


def with_table(function, table=None, documents=None, **arguments):
    """Makes mods of these two tensors, once they are the leaves that get the gradients."""
    if table is not None:
        arguments["score_mod"] = lambda s, b, h, i, j: s * (1 + b) + table[h, (i - j) % 7]
    if documents is not None:
        arguments["mask_mod"] = lambda b, h, i, j: documents[b, i] == documents[b, j]
    return function(**arguments)


def prefix_or_causal(b, h, i, j):
    return (j < 7 + 11 * b + h) | (j <= i)


def documents(batch=BATCH):
    return (torch.rand(batch, LENGTH) < 0.1).cumsum(1)


CAUSAL, LOW = {"is_causal": True}, {"alignment": "bottom_right"}
CASES = {
    "full": dict,
    "causal": lambda: CAUSAL,
    "grouped": lambda: CAUSAL | {"key_heads": 2, "scale": 0.3},
    "window": lambda: CAUSAL | {"window": (6, None)},
    "two-sided window": lambda: {"window": (13, 3)},
    "softcap and sinks": lambda: CAUSAL | {"softcap": 1.5, "sinks": floats(HEADS)},
    "alibi": lambda: CAUSAL | {"alibi": True},
    "slopes": lambda: {"alibi": (torch.rand(BATCH, HEADS) / 4).requires_grad_()},
    "bias": lambda: CAUSAL | {"attn_mask": floats(HEADS, LENGTH, LENGTH)},
    "bias of keys": lambda: {"attn_mask": floats(BATCH, 1, 1, LENGTH)},
    "mask with empty rows": lambda: {"attn_mask": torch.rand(BATCH, 1, LENGTH, LENGTH) < 0.04},
    "lengths": lambda: {"seqlens_q": integers(33, 4), "seqlens_kv": integers(0, 23)},
    "shifted lengths": lambda: {
        **CAUSAL | LOW | {"alibi": True, "sinks": floats(BATCH, HEADS)},
        "seqlens_q": integers(33, 12),
        "seqlens_kv": integers(19, 40),
    },
    "more keys": lambda: CAUSAL | LOW | {"keys": 64, "window": (30, None)},
    "fewer keys": lambda: CAUSAL | LOW | {"keys": 16, "sinks": floats(HEADS)},
    "top left of more keys": lambda: CAUSAL | {"keys": 64},
    "score_mod": lambda: {"table": floats(HEADS, 7), "softcap": 2.0, "deterministic": True},
    "mask_mod": lambda: {"mask_mod": prefix_or_causal},
    "both mods": lambda: CAUSAL | {"table": floats(HEADS, 7), "documents": documents()},
    "packed": lambda: {"cu_seqlens": starts(*PACKED)},
    "packed causal": lambda: CAUSAL | {"cu_seqlens": starts(*PACKED), "max_seqlen": 12},
    "packed with everything": lambda: {
        "cu_seqlens": starts(1, 0, 37, 6),
        "key_heads": 3,
        "window": (9, 2),
        "alibi": True,
        "sinks": floats(HEADS),
        "table": floats(HEADS, 7),
    },
    "packed cross": lambda: {
        **CAUSAL | LOW,
        "cu_seqlens": starts(5, 0, 17, 3),
        "cu_seqlens_kv": starts(21, 4, 9, 0),
    },
    "packed with a bound on the live rows": lambda: {
        "cu_seqlens": starts(32, 8),
        "max_seqlen": 6,
        **dict.fromkeys(("seqlens_q", "seqlens_kv"), integers(6, 5)),
    },
    "endless window": lambda: {"window": (sys.maxsize, 2**31 + 1), "alibi": True},
    "endless shifted window": lambda: LOW | {"window": (2**31 - 1, sys.maxsize), "keys": 16},
    "packed with a bound in a tensor": lambda: {
        "cu_seqlens": starts(*PACKED),
        "max_seqlen": torch.tensor(12),
    },
    "packed with gaps": lambda: {
        **CAUSAL | {"cu_seqlens": starts(12, 8, 16)},
        **dict.fromkeys(("seqlens_q", "seqlens_kv"), integers(9, 8, 2)),
    },
}


def arguments_of(case, dtype=torch.float32, device="cpu", features=16):
    """`case` is a name, or the options themselves."""
    torch.manual_seed(0)
    options = dict(CASES[case]() if isinstance(case, str) else case)
    batch, heads = options.pop("batch", BATCH), options.pop("heads", HEADS)
    queries = options.pop("queries", LENGTH)
    keys, key_heads = options.pop("keys", queries), options.pop("key_heads", heads)
    shapes = (batch, heads, queries), (batch, key_heads, keys)
    if (own := options.get("cu_seqlens")) is not None:
        shapes = (own[-1], heads), (options.get("cu_seqlens_kv", own)[-1], key_heads)
    for name, shape in zip(("query", "key", "value"), (*shapes, shapes[1]), strict=True):
        options[name] = randn(*shape, features, dtype=dtype)
    moved = {name: x.to(device) for name, x in options.items() if isinstance(x, torch.Tensor)}
    return options | moved | {"enable_gqa": key_heads != heads}


def results(function, arguments, dtype=None):
    """O, LSE and every gradient, on the CPU."""
    found = results_and_gradients(partial(with_table, function), arguments, dtype=dtype)
    return {name: x.cpu() for name, x in found.items()}


def in_one_process(arguments, backend="auto"):
    return results(partial(sg.attention, return_lse=True, backend=backend), arguments)


def exact(arguments):
    return results(plain_attention, arguments, torch.float64)


def assert_as_good(found, arguments, backend="auto"):
    """Against float64, each result errs hardly more than it does in one process."""
    alone = in_one_process(arguments, backend)
    for name, want in exact(arguments).items():
        assert (found[name].shape, found[name].dtype) == (want.shape, alone[name].dtype), name
        assert torch.equal(found[name].isneginf(), want.isneginf()), name
        got, own, want = (x.double()[~want.isneginf()] for x in (found[name], alone[name], want))
        # Small gradients are sums of many roundings, and so vary by more than the large ones.
        allowance = 1.1 if name in ("o", "d_query", "d_key", "d_value") else 3
        floor = 1e-5 * max(want.norm(), math.sqrt(want.numel()))
        error, limit = (got - want).norm(), allowance * (own - want).norm() + floor
        assert error <= limit, f"{name} is off by {error:.3g}, and may be by {limit:.3g}"


def through(parallel, attend, query, key, value, **options):
    """Whole tensors in and out. The gradient of each is then this rank's term."""
    own = options.get("cu_seqlens")
    dim, of_keys = 2 if own is None else 0, options.get("cu_seqlens_kv", own)
    q = parallel.shard(query, dim, cu_seqlens=own)
    k, v = (parallel.shard(x, dim, cu_seqlens=of_keys) for x in (key, value))
    found = attend(q, k, v, **options, return_lse=True)
    return [parallel.unshard(x, dim, cu_seqlens=own) for x in found]


def summed(by_rank):
    """Results must be the same on all ranks, and gradients add up."""
    total = dict(by_rank[0])
    for found in by_rank[1:]:
        for name, x in found.items():
            if name.startswith("d_"):
                total[name] = total[name] + x
            else:
                assert torch.equal(x, total[name]), name
    return total
