"""`max_seqlen` and `max_seqlen_kv` as tensors with no axes."""

import pytest
import torch

from sdpa_graph import attention
from tests.pytorch.ops.test_torch_features import assert_same, ints, with_gradients
from tests.pytorch.support import DEVICES, assert_matches_float64, call_of, randn

# Of the operands, and of the bounds.
PLACES = [
    ("cpu", "cpu"),
    pytest.param("cuda", "cpu", marks=pytest.mark.gpu),
    pytest.param("cuda", "cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch._dynamo.reset()


def packed(q, k, v, starts, longest):
    return attention(q, k, v, cu_seqlens=starts, max_seqlen=longest, max_seqlen_kv=longest)


@pytest.mark.parametrize(("device", "home"), PLACES)
def test_a_bound_may_change_in_place_between_calls(device, home):
    operands, longest = randn(3, 150, 2, 16, device=device), torch.tensor(0, device=home)
    for starts in ([0, 50, 100, 150], [0, 3, 5, 150]):
        starts = ints(starts, device)
        longest.copy_(starts.diff().max())
        for _ in range(2):
            assert_matches_float64(
                *operands, cu_seqlens=starts, max_seqlen=longest, max_seqlen_kv=longest
            )


def test_a_bound_on_the_cpu_is_read():
    bounds = {"max_seqlen": torch.tensor(11), "max_seqlen_kv": ints(12, "cpu")}
    call = call_of(*randn(3, 30, 2, 16), cu_seqlens=ints([0, 9, 20, 30], "cpu"), **bounds)
    assert call.integers == (11, 12)


@pytest.mark.parametrize(("device", "home"), PLACES)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_every_bound_shares_one_compiled_graph(device, home):
    compiled = torch.compile(packed, backend="aot_eager", fullgraph=True)
    operands = [randn(30, 2, 16, dtype=torch.float32, device=device) for _ in "qkv"]
    for starts, longest in [([0, 9, 20, 30], 11), ([0, 1, 2, 30], 28)]:
        inputs = *operands, ints(starts, device)
        found = with_gradients(compiled, *inputs, ints(longest, home))
        assert_same(found, with_gradients(packed, *inputs, longest))


@pytest.mark.parametrize("device", DEVICES)
def test_a_mask_over_pages_is_as_wide_as_a_bound_that_cannot_be_read(device):
    q, (k, v) = randn(1, 2, 3, 16, device=device), randn(2, 4, 2, 16, 16, device=device)
    pages = {"page_table": ints([[2, 0, 3]], device), "seqlens_kv": ints([19], device)}
    mask = randn(3, 20, device=device)

    def layer(longest):
        return attention(q, k, v, mask, max_seqlen_kv=longest, **pages)

    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    assert torch.equal(compiled(ints(20, device)), layer(20))


@pytest.mark.gpu
def test_a_bound_on_the_gpu_neither_synchronises_nor_is_fixed_in_a_cuda_graph():
    operands = randn(3, 600, 2, 64, device="cuda", requires_grad=False)
    starts, graph = ints([0, 200, 400, 600], "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = packed(*operands, starts, starts.diff().max())
    starts.copy_(ints([0, 1, 2, 600], "cuda"))
    graph.replay()
    assert_same([o], [packed(*operands, starts, 598)])
