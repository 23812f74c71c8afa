"""A repeated call of the module skips its cold work, and gives the bits of a first call."""

import weakref
from unittest import mock

import pytest
import torch

import sdpa_graph
from sdpa_graph.pytorch.fp8.block import launches
from sdpa_graph.pytorch.ops import warm_calls
from sdpa_graph.pytorch.runtime import cache, replay
from tests.pytorch.fake_gpu import STREAM
from tests.pytorch.fp8.support import assert_same, batch_of, module_of, recipes, state_of, step
from tests.pytorch.support import GPU, REFERENCE, on, randn

ROWS = 24


@pytest.fixture
def cold_runs(monkeypatch, checks):
    """Counts the forwards and backwards of block scaling that were not replayed."""
    runs = mock.Mock()
    for name in ("forward", "backward"):
        getattr(runs, name).side_effect = getattr(launches, name)
        monkeypatch.setattr(launches, name, getattr(runs, name))
    monkeypatch.setattr(replay, "LAUNCHES", warm_calls.LAUNCHES)
    return runs


@pytest.fixture
def allocations(monkeypatch):
    """Those of replays. They hold NaN, so that a read of what no launch has written shows."""
    tensors, allocator = [], replay.allocator

    def poisoning(device):
        def allocate(*like):
            tensors.append(tensor := allocator(device)(*like))
            tensor.untyped_storage().fill_(0xFF)
            return tensor

        return allocate

    monkeypatch.setattr(replay, "allocator", poisoning)
    return tensors


def dense(device, **options):
    return [randn(2, 2, ROWS, 32, device=device) for _ in "qkv"], options


def packed(device):
    starts = torch.tensor([0, torch.randint(1, 9, ()), ROWS - 2], device=device)
    return randn(ROWS, 3, 2, 32, device=device).unbind(1), {"cu_seqlens": starts, "is_causal": True}


def mask(device, *shape):
    return (torch.rand(*shape, ROWS) < 0.3).to(device)


def documents(device):
    of_token = torch.randint(3, (ROWS,)).to(device)
    return dense(device, mask_mod=lambda b, h, i, j: (of_token[i] == of_token[j]) & (j < i))


# Each draws the operands and the options of a call anew.
CALLS = {
    "causal": lambda device: dense(device, is_causal=True),
    "lse": lambda device: dense(device, return_lse=True),
    "dropout": lambda device: dense(device, dropout_p=0.3),
    "lengths": lambda device: dense(device, seqlens_kv=torch.randint(ROWS, (2,)).to(device)),
    "padding": lambda device: dense(device, attn_mask=mask(device, 2, 1, 1), is_causal=True),
    "mask": lambda device: dense(device, attn_mask=mask(device, 2, 2, ROWS)),
    "bias": lambda device: dense(device, attn_mask=randn(ROWS, ROWS, device=device)),
    "mask_mod": documents,
    "sinks": lambda device: dense(
        device, sinks=randn(2, device=device), attn_mask=mask(device, ROWS), softcap=5.0
    ),
    "five_axes": lambda device: (randn(3, 2, 1, 2, ROWS, 32, device=device), {"return_lse": True}),
    "cast": lambda device: (randn(3, 1, 2, ROWS, 32, device=device, dtype=torch.float32), {}),
    "packed": packed,
}


def results(module, operands, options, needs_grad):
    operands = tuple(operands)
    torch.manual_seed(0)
    with (
        torch.set_grad_enabled(needs_grad),
        torch.autocast(operands[0].device.type, torch.bfloat16),
    ):
        found = module(*operands, **options, deterministic=True)
    found = found if isinstance(found, tuple) else (found,)
    if needs_grad:
        leaves = [x for x in (*operands, *options.values()) if getattr(x, "requires_grad", False)]
        found += torch.autograd.grad(sum(x.float().square().sum() for x in found), leaves)
    return found


@on(REFERENCE, GPU)
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_warm_call_gives_what_a_first_call_does(
    backend, device, call, needs_grad, checks, cold_runs, allocations
):
    module = module_of("block", backend=backend)
    earlier, later = CALLS[call](device), CALLS[call](device)
    wanted = results(module, *later, needs_grad)
    warm_calls.LAUNCHES.clear()
    results(module, *earlier, needs_grad)
    cold_runs.reset_mock()
    found = results(module, *later, needs_grad)
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_stride=True)
    assert len(checks) == 2
    reads_lengths = backend == "reference" and call == "packed"
    assert len(cold_runs.mock_calls) == (1 + needs_grad if reads_lengths else 0)


@pytest.mark.slow
@pytest.mark.parametrize("call", ["packed", "mask"])
def test_kernels_share_a_workspace_beside_the_temporaries(call, cold_runs, allocations):
    module, given = module_of("block", backend="interpreter"), CALLS[call]("cpu")
    assert_same(results(module, *given, True), results(module, *given, True))
    assert len(cold_runs.mock_calls) == 2


@pytest.mark.parametrize("call", ["causal", "packed", "mask"])
def test_on_a_gpu_it_launches_as_a_first_call_and_allocates_twice(call, fake_gpu, request):
    fake_gpu.plug_in()
    allocations, module = request.getfixturevalue("allocations"), module_of("block")
    launched = []
    for _ in ("first", "warm"):
        (operands, options), fake_gpu.launched = CALLS[call]("cpu"), []
        with torch.no_grad():
            o = module(*operands, **options)
        launched.append(fake_gpu.launched)
    assert len(allocations) == 2
    assert allocations[0] is o
    given = {x.data_ptr() for x in (*operands, *options.values(), o) if torch.is_tensor(x)}
    scratch = range(start := allocations[1].data_ptr(), start + allocations[1].nbytes)
    for (first, _), (warm, stream) in zip(*launched, strict=True):
        assert (warm.keys(), stream) == (first.keys() - {-1}, STREAM)
        assert all(x in given or x in scratch[::16] for x in warm.values())
    assert given <= {x for warm, _ in launched[1] for x in warm.values()}


@on(REFERENCE, GPU)
@recipes("block_forward", "current", "delayed_e4m3")
def test_other_recipes_are_checked_once(backend, device, recipe, checks):
    def trained(module, between_steps):
        steps = []
        for seed in range(4):
            between_steps()
            batch = batch_of(device, seed, (1, 2, ROWS, 32), v=1 + seed)
            steps.append(
                step(module.train(seed != 2), batch, deterministic=True) | state_of(module)
            )
        return steps

    found = trained(module_of(recipe, device, backend), lambda: None)
    assert len(checks) == 1
    assert_same(found, trained(module_of(recipe, device, backend), warm_calls.LAUNCHES.clear))


def test_modules_are_told_apart_by_recipe_and_back_end(checks):
    batch = batch_of("cpu", shape=(1, 1, 8, 32))
    functions = [*map(module_of, ("block", "block_forward", "current")), sdpa_graph.attention]
    wanted = [warm_calls.LAUNCHES.clear() or step(function, batch) for function in functions]
    for _ in ("first", "warm"):
        assert_same([step(function, batch) for function in functions], wanted)
    checks.clear()
    step(module_of("block"), batch)
    assert not checks
    with pytest.raises(ValueError, match="backend"):
        step(module_of("block", backend="triton"), batch)


def test_layers_share_a_warm_call_but_no_history(checks):
    first, second = module_of("delayed_e4m3"), module_of("delayed_e4m3")
    small, large = (batch_of("cpu", shape=(1, 1, 8, 32), q=size) for size in (1, 9))
    step(first, small), step(second, large)
    assert len(checks) == 1
    assert first.amax_history[0].tolist() == [small["q"].abs().max(), 0, 0, 0]
    assert second.amax_history[0].tolist() == [large["q"].abs().max(), 0, 0, 0]


def test_a_tensor_given_twice_does_not_stand_for_two(checks):
    module, (q, k, v) = module_of("block"), (randn(2, 2, 8, 32) for _ in "qkv")
    short, long = torch.tensor([2, 3]), torch.tensor([8, 7])

    def attend(*operands, keys):
        return module(*operands, seqlens_q=short, seqlens_kv=keys, is_causal=True)

    wanted = attend(q, k, v, keys=long)
    warm_calls.LAUNCHES.clear()
    attend(q, q, q, keys=long), attend(q, k, v, keys=short)
    assert_same(attend(q, k, v, keys=long), wanted)


def test_a_bound_in_a_tensor_is_read_at_each_call():
    module, (operands, options) = module_of("block"), packed("cpu")
    module(*operands, **options, max_seqlen=torch.tensor(ROWS))
    with pytest.raises(ValueError, match="max_seqlen"):
        module(*operands, **options, max_seqlen=torch.tensor(2))


@recipes("block", "current")
def test_bad_input_is_refused_at_every_call(recipe):
    module, (operands, _) = module_of(recipe), dense("cpu")
    lengths, wide = torch.tensor([3, 4]), [x.float() for x in operands]
    sdpa_graph.attention(*wide)
    for _ in range(2):
        module(*operands, seqlens_kv=lengths)
        with pytest.raises(ValueError, match="seqlens_kv"):
            module(*operands, seqlens_kv=lengths * ROWS)
        with pytest.raises(TypeError, match="outside autocast"):
            module(*wide)
        with pytest.raises(TypeError, match=r"Fp8Attention\.forward.*'backend'"):
            module(*operands, backend="auto")
        with pytest.raises(TypeError, match=r"Fp8Attention\.forward.*'value'"):
            module(*operands[:2])


def test_scales_that_change_after_a_call_are_checked():
    module, (operands, _) = module_of("current"), dense("cpu")
    module(*operands)
    module.scale.data = module.scale.bfloat16()
    with pytest.raises(TypeError, match="buffer_dtype"):
        module(*operands)


def test_backward_follows_what_is_wanted_and_torch_s_deterministic_mode(cold_runs):
    module, (operands, _) = module_of("block"), dense("cpu")
    o = module(*operands)

    def gradients(*leaves):
        return torch.autograd.grad(o.sum(), leaves, retain_graph=True)

    wanted = gradients(*operands)
    o = module(operands[0].detach(), *operands[1:])
    for _ in range(2):
        assert_same(gradients(*operands[1:]), wanted[1:])
    assert cold_runs.backward.call_count == 2
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        gradients(*operands[1:])
    assert cold_runs.backward.call_count == 3


def test_a_warm_log_sum_exp_can_be_merged_beside_huge_scores(cold_runs):
    module, (q, k, v) = module_of("block"), (randn(1, 1, 8, 32) for _ in "qkv")
    lowest = torch.full((8, 8), torch.finfo(torch.float32).min)

    def merged():
        cuts = slice(2), slice(2, 8)
        parts = [module(q, k[:, :, x], v[:, :, x], lowest[:, x], return_lse=True) for x in cuts]
        return sdpa_graph.merge_attention(*zip(*parts, strict=True))

    assert_same(merged(), merged())
    assert cold_runs.forward.call_count == 2


def test_a_warm_call_is_recorded(cold_runs):
    module, batch = module_of("block"), batch_of("cpu", shape=(1, 1, 8, 32))
    texts = []
    for _ in ("first", "warm"):
        with sdpa_graph.record() as graphs:
            step(module, batch)
        texts.append([graph.to_json() for graph in graphs])
    assert texts[0] == texts[1] != []
    assert len(cold_runs.mock_calls) == 2


@recipes("block", "delayed_e4m3")
def test_nothing_keeps_the_module_or_its_tensors(recipe, checks):
    module, batch = module_of(recipe), batch_of("cpu", shape=(1, 1, 8, 32))
    found = step(module, batch)
    references = [weakref.ref(x.untyped_storage()) for x in (batch | found).values()]
    references += weakref.ref(module), weakref.ref(module.scale)
    checks.clear()
    del module, batch, found
    assert [reference() for reference in references] == [None] * len(references)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["causal", "mask"])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_warm_call_follows_the_stream_and_can_be_captured(call, needs_grad):
    module, (operands, options) = module_of("block"), CALLS[call]("cuda")

    def run():
        leaves = [x.detach().requires_grad_(needs_grad) for x in operands]
        o = module(*leaves, **options, deterministic=True)
        return o.detach(), *(torch.autograd.grad(o, leaves, o.detach()) if needs_grad else ())

    cache.LAUNCHES.clear()
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = run()
    operands[2].data.mul_(3)
    graph.replay()
    cache.LAUNCHES.clear()
    assert_same(captured, run())
