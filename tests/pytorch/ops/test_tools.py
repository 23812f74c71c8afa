"""What torch's counter of operations and its profiler see."""

import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sdpa_graph import Fp8Attention, attention, merge_attention
from tests.pytorch.support import GPU, REFERENCE, on, randn


def counted(function, *operands, **options):
    """(forward, backward)."""
    with FlopCounterMode(display=False) as counter:
        o = function(*operands, **options)
        forward = counter.get_total_flops()
        o.sum().backward()
    return forward, counter.get_total_flops() - forward


def torch_s_count(batch, heads, queries, keys, d, d_v):
    """From its formulas, since its attention on the CPU is not counted."""
    formulas = torch.utils.flop_counter
    q, k, v = (batch, heads, queries, d), (batch, heads, keys, d), (batch, heads, keys, d_v)
    d_o = batch, heads, queries, d_v
    return formulas.sdpa_flop_count(q, k, v), formulas.sdpa_backward_flop_count(d_o, q, k, v)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_flops_are_counted_as_for_torch_s_attention(device):
    operands = (randn(*x, device=device) for x in [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)])
    found = counted(attention, *operands, is_causal=True, enable_gqa=True)
    assert found == torch_s_count(2, 4, 5, 7, 8, 3)


def test_packed_sequences_count_by_their_lengths_if_those_are_known():
    starts = torch.tensor([0, 3, 7])
    operands = randn(3, 9, 2, 8)
    first, second = (torch_s_count(1, 2, n, n, 8, 8) for n in (3, 4))
    assert counted(attention, *operands, cu_seqlens=starts) == tuple(
        map(sum, zip(first, second, strict=True))
    )
    operands = randn(3, 9, 2, 8, device="meta")
    found = counted(attention, *operands, cu_seqlens=starts.to("meta"), max_seqlen=4)
    assert found == torch_s_count(2, 2, 4, 4, 8, 8)


def test_a_paged_cache_counts_the_keys_that_its_table_holds():
    cache = {"page_table": torch.tensor([[4, 1], [0, 2]]), "seqlens_kv": torch.tensor([8, 5])}
    found = counted(attention, randn(2, 2, 1, 8), *randn(2, 6, 2, 4, 8), **cache)
    assert found == torch_s_count(2, 2, 1, 8, 8, 8)


@pytest.mark.parametrize("scaling", ["block", "current"])
def test_fp8_is_counted(scaling):
    found = counted(Fp8Attention(scaling), *randn(3, 1, 2, 5, 16))
    assert found == torch_s_count(1, 2, 5, 5, 16, 16)


def test_a_counter_may_be_made_before_attention_is_loaded():
    program = """if True:
        import torch, sdpa_graph
        from torch.utils.flop_counter import FlopCounterMode
        q = torch.ones(1, 1, 4, 8)
        with FlopCounterMode(display=False) as counter:
            sdpa_graph.attention(q, q, q)
        print(counter.get_total_flops())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "512\n", done.stderr


FUNCTIONS = {
    "attention": attention,
    "block_attention": lambda *qkv: Fp8Attention()(*qkv),
    "fp8_attention": lambda *qkv: Fp8Attention("current", device=qkv[0].device)(*qkv),
    "merge": lambda q, k, v: merge_attention([q, k], [v[..., 0].float()] * 2)[0],
}


@on(REFERENCE, GPU)
@pytest.mark.parametrize("op", FUNCTIONS)
@pytest.mark.parametrize("has_gradients", [False, True])
def test_the_profiler_has_one_event_for_each_call(backend, device, op, has_gradients):
    q, k, v = (randn(1, 2, 6, 16, device=device, requires_grad=has_gradients) for _ in "qkv")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for key in (k, k, k, torch._neg_view(k)):  # new, known, and through the dispatcher
            o = FUNCTIONS[op](q, key, v)
            if has_gradients:
                o.sum().backward()
    names = [event.name for event in profile.events()]
    assert names.count(f"sdpa_graph::{op}") == 4
    assert names.count(f"sdpa_graph::{op}_backward") == 4 * has_gradients
