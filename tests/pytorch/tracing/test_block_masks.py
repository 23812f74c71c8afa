"""A BlockMask gives what compiled FlexAttention does: its blocks, and its function in some."""

from functools import partial

import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, noop_mask

import sdpa_graph
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, on
from tests.pytorch.tracing.support import assert_same, inputs, plain, results

HIDDEN, PARTIAL, FULL = range(3)


def checkered(b, h, i, j):
    return (i + j + h + b) % 3 != 0


def drawn(shape, size, lengths, function=checkered, device="cpu"):
    """A BlockMask whose full blocks disagree with its function, and the same mask as a function."""
    blocks = [-(-length // side) for length, side in zip(lengths, size, strict=True)]
    generator = torch.Generator().manual_seed(0)
    kinds = torch.randint(3, (*shape, *blocks), generator=generator).to(device)
    lists = []
    for kind in (PARTIAL, FULL):
        is_listed = (kinds == kind).int()
        lists += [is_listed.sum(-1).int(), is_listed.argsort(descending=True).int()]
    mask = BlockMask.from_kv_blocks(*lists, size, function, seq_lengths=lengths)

    def meaning(b, h, i, j):
        kind = kinds[b % shape[0], h % shape[1], i // size[0], j // size[1]]
        return (kind == FULL) | (kind == PARTIAL) & (function or noop_mask)(b, h, i, j)

    return mask, meaning


def assert_means(mask, meaning, backend="reference", device="cpu", wrap=lambda f: f):
    def run(attend, mask_mod, t):
        return attend(t.q, t.k, t.v, mask_mod=mask_mod)

    tensors = inputs(*mask.seq_lengths, device=device)
    attention = partial(sdpa_graph.attention, return_lse=True, backend=backend)
    ours = results(partial(wrap(run), attention, mask), tensors, torch.float32)
    assert_same(ours, results(partial(run, plain, meaning), tensors, torch.float64))


@pytest.mark.parametrize("function", [checkered, None])
@pytest.mark.parametrize(("shape", "size"), [((1, 1), (4, 4)), ((2, 1), (3, 5)), ((2, 3), (1, 16))])
def test_blocks_and_function(shape, size, function):
    assert_means(*drawn(shape, size, (9, 13), function))


@on(INTERPRETER, GPU)
def test_in_kernels(backend, device):
    assert_means(*drawn((1, 3), (32, 64), (70, 130), device=device), backend, device)


@pytest.mark.parametrize("dynamic", [False, True])
def test_under_compile(dynamic):
    torch.compiler.reset()
    compiled = partial(torch.compile, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_means(*drawn((2, 3), (3, 5), (9, 13)), wrap=compiled)


@on(REFERENCE)
def test_one_that_was_made_from_a_function(backend, device):
    assert_means(create_block_mask(checkered, 2, 3, 9, 13, device, BLOCK_SIZE=4), checkered)


def test_a_slice_for_one_step_of_decoding():
    whole, meaning = drawn((2, 3), (4, 4), (12, 13))
    mask = whole[:, :, 2]
    mask.mask_mod, mask.seq_lengths = lambda b, h, i, j: checkered(b, h, i + 8, j), (3, 13)
    assert_means(mask, lambda b, h, i, j: meaning(b, h, i + 8, j))


def test_its_lists_are_read_at_each_call():
    mask, _ = drawn((1, 1), (4, 4), (9, 13))
    t = inputs()
    assert sdpa_graph.attention(t["q"], t["k"], t["v"], mask_mod=mask).any()
    mask.kv_num_blocks.zero_(), mask.full_kv_num_blocks.zero_()
    assert not sdpa_graph.attention(t["q"], t["k"], t["v"], mask_mod=mask).any()


def test_one_for_other_lengths_is_refused():
    mask, _ = drawn((1, 1), (4, 4), (9, 13))
    q, k = inputs()["q"], inputs()["k"]
    for queries, keys in ((q[:, :, :8], k), (q, k[:, :, :12]), (k, k)):
        with pytest.raises(ValueError, match="BlockMask for 9 queries and 13 keys"):
            sdpa_graph.attention(queries, keys, keys, mask_mod=mask)
    with pytest.raises(ValueError, match="BlockMask for 4 queries"):
        sdpa_graph.attention(q, k, k, mask_mod=mask[:, :, 0])
    with pytest.raises(ValueError, match="BlockMask cannot go with cu_seqlens"):
        sdpa_graph.attention(q[:1], q[:1], q[:1], mask_mod=mask, cu_seqlens=torch.tensor([0, 9]))


def test_the_function_of_a_mask_that_has_only_blocks_warns():
    mask, _ = drawn((1, 1), (4, 4), (9, 9), None)
    q = inputs()["q"]
    with pytest.warns(UserWarning, match="pass the BlockMask itself"):
        sdpa_graph.attention(q, q, q, mask_mod=mask.mask_mod)
