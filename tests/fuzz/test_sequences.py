"""Arbitrary lengths, starts and page tables: a call is right or is refused, and stays in bounds.

The interpreter and the model of Hopper fail any access outside a launch's buffers. On a GPU, run
this file under `compute-sanitizer --padding 4096`, with `PYTORCH_NO_CUDA_MEMORY_CACHING=1`.
Without both, an overrun can land unseen in the next tensor.
"""

from functools import partial
from itertools import pairwise

import torch
from hypothesis import strategies as st

import sdpa_graph
from tests.fuzz.draws import drawn
from tests.pytorch.support import plain_attention, randn, results_and_gradients
from tests.support import variants
from tests.support.cases import BF16, E4M3, rig_of
from tests.support.reports import outcome
from tests.support.runners import FASTEST, FASTEST_MODELLED, INTERPRETER, PORTABLE, REFERENCE
from tests.support.variant_trial import VariantTrial
from tests.support.variants import Variant

RANDOMS = st.randoms(use_true_random=True)


def spoil(random, x):
    """Changes a few entries: by a little, or to an extreme of their type."""
    flat, limits = x.view(-1), torch.iinfo(x.dtype)
    for at in random.choices(range(len(flat)), k=random.randint(1, 2)):
        near = int(flat[at]) + random.choice([-64, -9, -1, 1, 3, 16, 130])
        far = random.choice([-1, 2**31 - 1, -(2**31), 2**32 + 5, 2**30, limits.min, limits.max])
        flat[at] = min(max(random.choice([near, near, far]), limits.min), limits.max)


def random_call(random):
    dtype = random.choice([torch.int32, torch.int64])
    batch, most = random.randint(1, 3), random.choice([3, 20, 70])

    def lengths():
        return torch.tensor([random.randint(0, most) for _ in range(batch)], dtype=dtype)

    def starts():
        return torch.cat([torch.zeros(1, dtype=dtype), lengths()]).cumsum(0, dtype=dtype) + 1

    options, shapes = {}, [(batch, 1, most, 64)] * 2
    kind = random.choice(["packed", "paged", "packed and paged", "padded"])
    if "packed" in kind:
        options = {"cu_seqlens": starts(), "max_seqlen": random.choice([None, most, most // 2])}
        shapes[0] = int(options["cu_seqlens"][-1]) + 2, 1, 64
    if "paged" in kind:
        table = [[random.randrange(6) for _ in range(-(-most // 8))] for _ in range(batch)]
        options |= {"page_table": torch.tensor(table, dtype=dtype), "seqlens_kv": lengths()}
        shapes[1] = 6, 1, 8, 64
    elif kind == "packed":
        options["cu_seqlens_kv"] = starts()
        shapes[1] = int(options["cu_seqlens_kv"][-1]), 1, 64
    else:
        options = {"seqlens_q": lengths(), "seqlens_kv": lengths()}
    if random.random() < 0.8:
        spoil(random, random.choice([x for x in options.values() if torch.is_tensor(x)]))
    return shapes, options | {"is_causal": random.random() < 0.5}


def is_sound(shapes, options):
    given = {name: x.tolist() for name, x in options.items() if torch.is_tensor(x)}
    for name, shape in zip(("cu_seqlens", "cu_seqlens_kv"), shapes, strict=True):
        if name in given and (bounded := [0, *given[name], shape[0]]) != sorted(bounded):
            return False
    if (bound := options.get("max_seqlen")) is not None:
        if any(end - start > bound for start, end in pairwise(given["cu_seqlens"])):
            return False
    if "page_table" not in given:
        lengths = given.get("seqlens_q", []) + given.get("seqlens_kv", [])
        return all(0 <= length <= shapes[0][2] for length in lengths)
    return all(
        0 <= length <= 8 * len(pages) and all(0 <= page < 6 for page in pages[: -(-length // 8)])
        for length, pages in zip(given["seqlens_kv"], given["page_table"], strict=True)
    )


@drawn(RANDOMS.map(random_call), {REFERENCE: 1, INTERPRETER: 2, FASTEST: 2}, effort=3)
def test_a_call_is_right_or_refused(runner, call):
    print("draw:", call)
    (query_shape, key_shape), options = call
    placed = {n: x.to(runner.device) if torch.is_tensor(x) else x for n, x in options.items()}
    torch.manual_seed(0)
    # Errors of fp16 stay far below those of one wrong key.
    like = {"dtype": torch.float16, "device": runner.device}
    query, key, value = (randn(*x, **like) for x in (query_shape, key_shape, key_shape))
    arguments = {"query": query, "key": key, "value": value, **placed}
    ours = partial(sdpa_graph.attention, backend=runner.backend, return_lse=True)
    results, message = outcome(lambda: results_and_gradients(ours, arguments))
    if is_sound(*call):
        assert message is None
        exact = results_and_gradients(plain_attention, arguments, dtype=torch.float64)
        torch.testing.assert_close(results, exact, check_dtype=False, rtol=0.005, atol=0.02)
    else:
        assert any(name in message for name in options)
        assert results is None or results["o"].isnan().any()


def random_graph(random):
    s_q, s_kv = random.choice([2, 70]), random.choice([40, 140])
    lengths = tuple(tuple(random.randint(1, most) for _ in range(2)) for most in (s_q, s_kv))
    case = Variant(
        random.choice([BF16, BF16, E4M3]),
        2,
        (2, 1, 1),
        s_q,
        s_kv,
        causal=random.random() < 0.5,
        bottom_right=random.random() < 0.5,
        left=random.choice([None, None, 9, 128]),
        lengths=lengths,
        layout="bshd",
        ragged=random.choice([None, "packed", "packed", "gaps"]),
        prefix_sums=random.random() < 0.3,
        has_totals=random.random() < 0.5,
        pages=random.choice([None, None, (16, 16), (0, 7)]),
    )
    return case, random.choice([variants.add_forward, variants.add_backward]), random


@drawn(RANDOMS.map(random_graph), {INTERPRETER: 1, FASTEST_MODELLED: 1, FASTEST: 2, PORTABLE: 1}, 2)
def test_kernels_stay_in_bounds_and_refuse_what_the_reference_does(runner, example):
    case, add_nodes, random = example
    print("draw:", case, add_nodes.__name__)
    rigs = rig_of(add_nodes, case, runner), rig_of(add_nodes, case, REFERENCE)
    inputs = VariantTrial(case, REFERENCE).inputs()
    for _ in range(3):
        for rig in rigs:
            rig.load(inputs)
        name = random.choice([x for x in rig.names if not rig.buffer(x).is_floating_point()])
        spoil(random, rig.buffer(name))
        rigs[0].buffer(name).copy_(rig.buffer(name))
        print("with", name, rig.buffer(name).flatten().tolist())
        (_, ours), (_, expected) = (outcome(each.launch) for each in rigs)
        # A kernel that packs nothing into workspace has no need of the bound on the total.
        assert bool(ours) == bool(expected) or "max_total_seq_len" in (expected or "")
