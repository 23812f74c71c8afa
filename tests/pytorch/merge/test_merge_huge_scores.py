"""Parts count by their keys even where an fp32 log-sum-exp is too coarse to show how many."""

import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import sdpa_graph as sg
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, on
from tests.pytorch.test_huge_scores import LOWEST, ROWS, assert_like_eager, left_padding, operands
from tests.support.sweeps import slow

UNEVEN = (0, 3, 20, ROWS)


def parts_of(query, key, value, attn_mask, cuts=UNEVEN, attend=sg.attention, **options):
    spans = [slice(cuts[n], cuts[n + 1]) for n in range(len(cuts) - 1)]
    options = {**options, "return_lse": True}
    return [
        attend(query, key[:, :, at], value[:, :, at], attn_mask[:, at], **options) for at in spans
    ]


def merged(parts, backend="auto"):
    return sg.merge_attention([o for o, _ in parts], [lse for _, lse in parts], backend=backend)


def at_once(**arguments):
    return merged(parts_of(**arguments), arguments["backend"])


def one_by_one(**arguments):
    total, *others = parts_of(**arguments)
    for part in others:
        total = merged([total, part], arguments["backend"])
    return total


def in_rounds(**arguments):
    return at_once(**arguments, cuts=(*range(10), 30, ROWS))


def through_views(**arguments):
    parts = [(o.transpose(1, 2), lse.transpose(1, 2)) for o, lse in parts_of(**arguments)]
    spans = slice(0, 2), slice(2, None)
    rows = [merged([(o[:, at], x[:, at]) for o, x in parts], arguments["backend"]) for at in spans]
    return tuple(torch.cat([each[n] for each in rows], 1).transpose(1, 2) for n in range(2))


def checkpointed(**arguments):
    def attend(*operands, **options):
        return checkpoint(lambda *x: sg.attention(*x, **options), *operands, use_reentrant=False)

    return at_once(**arguments, attend=attend)


def offloaded(**arguments):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        return at_once(**arguments)


def under_a_mode(**arguments):
    with FlopCounterMode(display=False):
        return at_once(**arguments)


def masked(device, number=LOWEST, dtype=torch.float32):
    return operands(device, dtype) | {"attn_mask": left_padding(number, device)}


@on(REFERENCE, INTERPRETER, GPU)
@pytest.mark.parametrize("number", [LOWEST, -1e9, -1e6])
def test_merged_parts_have_the_results_and_gradients_of_the_whole(backend, device, number):
    assert_like_eager(masked(device, number), backend, at_once)


@on(REFERENCE, GPU)
@pytest.mark.parametrize(
    "merge", [one_by_one, in_rounds, through_views, checkpointed, offloaded, under_a_mode]
)
def test_however_the_parts_reach_the_merge(backend, device, merge):
    for _ in range(3):  # a call that is repeated takes a shorter way
        assert_like_eager(masked(device), backend, merge)


def assert_even(out, value, tolerance=1e-5):
    """The mask hides every key from the first rows, so all the keys weigh alike."""
    mean = value.float().mean(2, keepdim=True).expand(-1, -1, 5, -1)
    torch.testing.assert_close(out[:, :, :5].float(), mean, atol=tolerance, rtol=0)


@on(REFERENCE, GPU)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(backend, device, mode):
    """Each call has other counts of keys, so that no memory holds the answer from the last."""
    arguments = masked(device)
    for live in (ROWS, 40, 25, 10):
        arguments["attn_mask"][:, live:] = -torch.inf
        with mode():
            out, _ = one_by_one(**arguments, backend=backend)
        assert_even(out, arguments["value"][:, :, :live])


@on(REFERENCE, GPU)
@pytest.mark.parametrize("merge", [at_once, in_rounds, slow(through_views), checkpointed])
def test_compiled(backend, device, merge):
    torch.compiler.reset()
    compiler = "inductor" if device == "cuda" or merge is through_views else "aot_eager"
    assert_like_eager(
        masked(device), backend, torch.compile(merge, fullgraph=True, backend=compiler)
    )


@on(REFERENCE, GPU)
@pytest.mark.slow
def test_parts_may_come_out_of_compiled_code(backend, device):
    torch.compiler.reset()
    attend = torch.compile(sg.attention, fullgraph=True, dynamic=True)
    assert_like_eager(masked(device), backend, lambda **x: at_once(**x, attend=attend))


@pytest.mark.gpu
def test_under_the_cuda_graphs_of_a_compiler():
    torch.compiler.reset()
    arguments, merge = masked("cuda"), torch.compile(at_once, mode="reduce-overhead")
    for _ in range(4):
        with torch.no_grad():
            assert_even(merge(**arguments, backend="auto")[0], arguments["value"])


@on(REFERENCE, GPU)
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("scaling", ["block", "current"])
def test_parts_of_fp8_attention(backend, device, scaling, is_compiled):
    torch.compiler.reset()
    arguments, attend = masked(device, dtype=torch.bfloat16), sg.Fp8Attention(scaling).to(device)
    if is_compiled:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    assert_even(merged(parts_of(**arguments, attend=attend))[0], arguments["value"], 0.03)


def test_an_lse_that_is_overwritten_counts_as_what_it_then_holds():
    with torch.no_grad():
        parts = parts_of(**masked("cpu"))
    for _, lse in parts:
        lse.fill_(-1000.0)
    torch.testing.assert_close(merged(parts)[0], torch.stack([o for o, _ in parts]).mean(0))


def test_an_lse_whose_storage_is_freed_is_named():
    parts = parts_of(**masked("cpu"))
    parts[1][1].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"lse_1 .* its storage has been freed"):
        merged(parts)


def test_ordinary_results_depend_on_the_numbers_alone():
    parts = parts_of(**masked("cpu", -torch.inf))
    copies = [(o, lse.clone()) for o, lse in parts]
    torch.testing.assert_close(merged(parts), merged(copies), atol=0, rtol=0)


def test_an_lse_is_freed_with_no_backward_and_no_collection():
    arguments = masked("cpu")
    for _ in range(3):
        gc.disable()
        try:
            storages = [weakref.ref(lse.untyped_storage()) for _, lse in parts_of(**arguments)]
        finally:
            gc.enable()
    assert [storage() for storage in storages] == [None] * 3
