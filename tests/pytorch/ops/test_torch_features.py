"""`attention` among the rest of PyTorch: compiling, autocast, checkpoints, streams and graphs."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.attention.bias import causal_lower_right
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

import sdpa_graph
from sdpa_graph import attention
from sdpa_graph.pytorch.ops import dispatch, launches
from sdpa_graph.pytorch.ops.schema import op_arguments
from sdpa_graph.pytorch.runtime.planning import Launch
from tests.pytorch.support import DEVICES, call_of, randn
from tests.support.sweeps import slow

on_devices = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch._dynamo.reset()


def operands(device, batch=2, length=80, dtype=torch.bfloat16):
    return [randn(batch, length, 2, 64, dtype=dtype, device=device).transpose(1, 2) for _ in "qkv"]


def with_gradients(function, *inputs):
    result = function(*inputs)
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return [result.detach(), *torch.autograd.grad(result.float().square().sum(), leaves)]


def assert_same(found, wanted):
    """But for the order of dQ's atomic sums, which can move a last bit."""
    for got, want in zip(found, wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert (got.double() - want.double()).norm() <= 1e-3 * want.double().norm()


def ints(numbers, device):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


CALLS = {
    "causal": lambda d: call_of(*operands(d), is_causal=True),
    "bias_sinks_dropout": lambda d: call_of(
        *operands(d), randn(80, 80, device=d), 0.25, sinks=randn(2, device=d)
    ),
    "packed": lambda d: call_of(*randn(3, 50, 2, 64, device=d), cu_seqlens=ints([0, 9, 44], d)),
    "narrow_values": lambda d: call_of(*operands(d)[:2], randn(2, 1, 80, 16, device=d)),
    "no_keys": lambda d: call_of(operands(d)[0], *operands(d, length=0)[1:]),
}


@on_devices
@pytest.mark.parametrize("case", CALLS)
def test_opcheck(device, case):
    call = CALLS[case](device)
    leaves = {name: x.detach().requires_grad_(x.requires_grad) for name, x in call.tensors.items()}
    call = call._replace(tensors=leaves, options=call.options._replace(deterministic=True))
    report = torch.library.opcheck(torch.ops.sdpa_graph.attention, op_arguments(call))
    assert set(report.values()) == {"SUCCESS"}

    call = call._replace(tensors={name: x.detach() for name, x in leaves.items()})
    results = dispatch.forward(call)
    call = call._replace(tensors=call.tensors | results | {"d_o": results["o"].clone()})
    wanted = " ".join(name for name, x in leaves.items() if x.requires_grad)
    arguments = wanted, *op_arguments(call)
    report = torch.library.opcheck(torch.ops.sdpa_graph.attention_backward, arguments)
    assert set(report.values()) == {"SUCCESS"}


def layer(q, k, v, sinks):
    o, lse = attention(
        q, k, v, is_causal=True, scale=q.shape[-1] ** -0.5, window=(40, None), softcap=5.0,
        sinks=sinks, return_lse=True,
    )  # fmt: skip
    return o.transpose(1, 2).flatten(2).float() + lse[:, 0, :, None]


@on_devices
@torch._dynamo.config.patch(error_on_recompile=True)
def test_inductor_compiles_once_for_all_shapes(device):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for batch, length in [(3, 70), (5, 131), (4, 97)]:
        inputs = *operands(device, batch, length), randn(2, device=device)
        assert_same(with_gradients(compiled, *inputs), with_gradients(layer, *inputs))


@on_devices
def test_inductor_gives_the_op_the_strides_that_it_traced(device):
    def fused(x, angle):
        q, k, v = (part.transpose(1, 2) for part in x.unbind(2))
        q = torch.cat([q[..., 32:] * angle, -q[..., :32]], -1)
        return attention(q, k * angle, v, is_causal=True).transpose(1, 2).flatten(2) * 2

    inputs = (
        randn(2, 70, 3, 2, 64, device=device),
        torch.full((70, 1), 0.5, device=device).bfloat16(),
    )
    compiled = torch.compile(fused, fullgraph=True)
    assert_same(with_gradients(compiled, *inputs), with_gradients(fused, *inputs))


def packed_layer(q, k, v, starts, longest):
    return attention(q, k, v, is_causal=True, cu_seqlens=starts, max_seqlen=longest)


@torch._dynamo.config.patch(error_on_recompile=True)
def test_packs_of_any_size_compile_once():
    compiled = torch.compile(packed_layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for starts, longest in [([0, 9, 20, 30], 11), ([0, 5, 6, 30, 47], 24)]:
        inputs = *(randn(starts[-1], 2, 8) for _ in "qkv"), ints(starts, "cpu"), longest
        assert_same(with_gradients(compiled, *inputs), with_gradients(packed_layer, *inputs))


LOWER_RIGHT = causal_lower_right(6, 9)
FORMS = {
    "three_axes": lambda q, k, v, m: attention(q[0], k[0], v[0], m[0, 0]),
    "five_axes": lambda q, k, v, m: attention(q[:, None], k[None], v[None], m[:, None] > 0),
    "groups": lambda q, k, v, m: attention(q, k[:, :2], v[:, :1], m, enable_gqa=True, alibi=True),
    "causal_bias": lambda q, k, v, m: attention(q, k, v, LOWER_RIGHT),
    "lengths": lambda q, k, v, m: attention(q, k, v, seqlens_kv=ints([2, 9, 4], "cpu")),
    "paged": lambda q, k, v, m: attention(
        q, k, v, page_table=ints([[2], [0], [1]], "cpu"), seqlens_kv=ints([2, 9, 4], "cpu")
    ),
}


@pytest.mark.parametrize("dynamic", [slow(False), True])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_call_compiles_whole(form, dynamic):
    inputs = randn(3, 4, 6, 8), randn(3, 4, 9, 8), randn(3, 4, 9, 8), randn(3, 1, 6, 9).detach()
    compiled = torch.compile(FORMS[form], backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same(with_gradients(compiled, *inputs), with_gradients(FORMS[form], *inputs))


def test_the_first_use_may_be_inside_a_compiled_function():
    program = """if True:
        import torch, sdpa_graph
        layer = lambda x: sdpa_graph.attention(x, x, x)
        ones = torch.ones(1, 1, 4, 8)
        print(torch.compile(layer, backend="eager", fullgraph=True)(ones).sum().item())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "32.0\n", done.stderr


def test_export_keeps_one_op():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v, is_causal=True)

    axes = {2: torch.export.Dim("length", min=2)}
    example = tuple(x.detach() for x in operands("cpu"))
    exported = torch.export.export(Layer(), example, dynamic_shapes=[axes] * 3)
    assert torch.ops.sdpa_graph.attention.default in [node.target for node in exported.graph.nodes]
    inputs = operands("cpu", length=33)
    assert torch.equal(exported.module()(*inputs), Layer()(*inputs))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("layer", [attention, sdpa_graph.Fp8Attention().eval()], ids=["16", "fp8"])
def test_a_jit_trace_takes_other_contents(layer):
    def causal(q, k, v):
        return layer(q, k, v, is_causal=True)

    first, second = randn(2, 3, 2, 4, 6, 16, requires_grad=False)
    traced = torch.jit.trace(causal, tuple(first), check_trace=False)
    assert torch.equal(traced(*second), causal(*second))


def test_meta_tensors_give_shapes():
    q = torch.empty(2, 4, 7, 8, device="meta", requires_grad=True)
    o, lse = attention(q, q, q[..., :4], dropout_p=0.1, return_lse=True)
    assert (o.shape, lse.shape, o.is_meta) == ((2, 4, 7, 4), (2, 4, 7), True)
    assert torch.autograd.grad(o.sum(), q)[0].shape == q.shape


def test_a_dispatch_mode_sees_both_ops():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
            seen.append(op.name())
            return op(*args, **(kwargs or {}))

    seen, inputs = [], operands("cpu")
    with Watch():
        found = with_gradients(attention, *inputs)
    ours = [name for name in seen if name.startswith("sdpa_graph")]
    assert ours == ["sdpa_graph::attention", "sdpa_graph::attention_backward"]
    assert_same(found, with_gradients(attention, *inputs))


@on_devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_autocast(device, dtype, is_compiled):
    q, k, v = operands(device, dtype=torch.float32)
    inputs = (
        q,
        k.detach().to(dtype).requires_grad_(),
        v,
        randn(80, dtype=torch.float32, device=device),
    )

    def automatic(*inputs):
        with torch.autocast(device, dtype):
            return attention(*inputs)

    def by_hand(q, k, v, bias):
        return attention(q.to(dtype), k, v.to(dtype), bias)

    if is_compiled:
        automatic = torch.compile(automatic, backend="aot_eager", fullgraph=True)
    assert_same(with_gradients(automatic, *inputs), with_gradients(by_hand, *inputs))


def dropped(q, k, v):
    return attention(q, k, v, dropout_p=0.5, is_causal=True)


@on_devices
def test_dropout_follows_torch_s_seed(device):
    inputs, results = operands(device), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        results.append((dropped(*inputs), dropped(*inputs)))
    (first, second), (first_again, second_again), (other, _) = results
    assert torch.equal(first, first_again)
    assert torch.equal(second, second_again)
    assert not torch.equal(first, second)
    assert not torch.equal(first, other)


@on_devices
def test_compiled_calls_draw_masks_of_their_own(device):
    twice = torch.compile(
        lambda *x: (dropped(*x), dropped(*x)), backend="aot_eager", fullgraph=True
    )
    inputs = operands(device)
    results = [*twice(*inputs), *twice(*inputs)]
    assert len({x.float().sum().item() for x in results}) == 4


def saving_attention():
    return checkpoint.create_selective_checkpoint_contexts([torch.ops.sdpa_graph.attention.default])


@on_devices
@pytest.mark.parametrize(
    ("options", "forwards"),
    [
        ({"use_reentrant": True}, 2),
        ({"use_reentrant": False}, 2),
        ({"use_reentrant": False, "context_fn": saving_attention}, 1),
    ],
    ids=["reentrant", "hooks", "selective"],
)
def test_checkpointing_keeps_the_dropout_mask(device, options, forwards, monkeypatch):
    def gradients(function):
        leaves = [x.detach().requires_grad_() for x in inputs]
        torch.manual_seed(1)
        function(*leaves).float().square().sum().backward()
        return [x.grad for x in leaves]

    inputs, calls, run = operands(device), [], Launch.run
    wanted = gradients(dropped)
    monkeypatch.setattr(Launch, "run", lambda *x: calls.append(x) or run(*x))
    assert_same(gradients(partial(checkpoint.checkpoint, dropped, **options)), wanted)
    assert len(calls) == forwards + 1


@pytest.fixture
def deterministic_algorithms():
    """Torch then also fills new memory with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@on_devices
@pytest.mark.usefixtures("deterministic_algorithms")
def test_torch_s_deterministic_mode_is_honoured(device, monkeypatch):
    spy = Mock(wraps=launches._BACKWARD)
    monkeypatch.setattr(launches, "_BACKWARD", spy)
    inputs = operands(device, length=2048 if device == "cuda" else 40, dtype=torch.float16)
    first, *others = (with_gradients(attention, *inputs) for _ in range(4))
    assert all(torch.equal(x, y) for other in others for x, y in zip(first, other, strict=True))
    assert [call.args[0].deterministic for call in spy.call_args_list] == [True] * 4


@on_devices
def test_threads_share_the_caches(device):
    def work(inputs):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream):
            results = [with_gradients(attention, *inputs) for _ in range(10)]
        if stream:
            stream.synchronize()
        return results

    jobs = [operands(device, length=length) for length in (71, 71, 72, 73) * 2]
    if device == "cuda":
        torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, jobs))
    for inputs, results in zip(jobs, found, strict=True):
        wanted = with_gradients(attention, *inputs)
        for result in results:
            assert_same(result, wanted)


@pytest.mark.gpu
def test_work_follows_the_current_stream():
    inputs, side = operands("cuda"), torch.cuda.Stream()
    wanted = with_gradients(attention, *inputs)
    late = [torch.zeros_like(x) for x in inputs]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)  # any other stream would read the zeros
        late = [x.copy_(y.detach()).requires_grad_() for x, y in zip(late, inputs, strict=True)]
        found = with_gradients(attention, *late)
    side.synchronize()
    assert_same(found, wanted)


@pytest.mark.gpu
def test_nothing_synchronises():
    q, k, v = randn(3, 50, 2, 64, device="cuda")
    options = {"cu_seqlens": ints([0, 9, 44], "cuda"), "dropout_p": 0.1, "alibi": True}
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = with_gradients(partial(attention, **options), q, k, v)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in found)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_lengths():
    """Even the first call, which loads the kernels, is captured."""
    q = randn(2, 6, 1, 64, device="cuda", requires_grad=False)
    k, v = randn(2, 2, 2, 2048, 64, device="cuda", requires_grad=False)
    lengths, graph = ints([16, 16], "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        o = attention(q, k, v, enable_gqa=True, seqlens_kv=lengths)
    lengths.copy_(ints([2000, 7], "cuda"))
    graph.replay()
    assert torch.equal(o, attention(q, k, v, enable_gqa=True, seqlens_kv=lengths))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_a_mask_for_both_directions():
    """With V the identity, O is the kept weights, and dV their transpose times dO."""
    q, k = randn(2, 1, 1, 128, 128, device="cuda", requires_grad=False)
    identity = torch.eye(128, dtype=torch.bfloat16, device="cuda")[None, None]
    graph, masks = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        v = identity.clone().requires_grad_()
        o = attention(q, k, v, dropout_p=0.5)
        (d_v,) = torch.autograd.grad(o, v, identity)
    for _ in range(2):
        graph.replay()
        masks.append(o != 0)
        assert torch.equal(d_v.mT != 0, masks[-1])
        assert 0.47 < masks[-1].float().mean() < 0.53
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_reduce_overhead_mode():
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        inputs = *operands("cuda"), randn(2, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(with_gradients(compiled, *inputs), with_gradients(layer, *inputs))


def test_inference_mode():
    inputs = operands("cpu")
    with torch.inference_mode():
        o = attention(*inputs)
    assert not o.requires_grad
    assert torch.equal(o, attention(*inputs))


def test_a_loss_may_read_only_the_log_sum_exp():
    q, k, v = operands("cpu", dtype=torch.float32)
    _, lse = attention(q, k, v, return_lse=True)
    d_q, d_v = torch.autograd.grad(lse.sum(), (q, v))
    torch.testing.assert_close(d_q, torch.autograd.grad((q @ k.mT / 8).logsumexp(-1).sum(), q)[0])
    assert not d_v.any()


def test_an_input_that_changes_before_backward_is_noticed():
    q, k, v = operands("cpu")
    k = k.detach()
    o = attention(q, k, v)
    k.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        o.sum().backward()


def test_other_kinds_of_derivative_are_refused():
    q, k, v = operands("cpu", dtype=torch.float32)
    (d_q,) = torch.autograd.grad(attention(q, k, v).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        d_q.sum().backward()
    q, k, v = (x.detach() for x in (q, k, v))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward mode AD"):
        attention(forward_ad.make_dual(q, q), k, v)
    with pytest.raises(NotImplementedError, match=r"use torch\.autograd\.grad"):
        torch.func.grad(lambda q: attention(q, k, v).sum())(q)
    with pytest.raises(NotImplementedError, match="make the mapped axis a batch axis"):
        torch.func.vmap(attention)(q, k, v)
    with pytest.raises(NotImplementedError, match="forward mode AD"):
        torch.func.jvp(lambda q: attention(q, k, v), (q,), (q,))


def test_every_public_name_loads():
    assert all(getattr(sdpa_graph, name) for name in sdpa_graph.__all__)
    assert set(sdpa_graph.__all__) <= set(dir(sdpa_graph))
    assert not hasattr(sdpa_graph, "attend")
