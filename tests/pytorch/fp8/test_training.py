"""The module among PyTorch's tools for training."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from sdpa_graph.pytorch.fp8 import ops
from sdpa_graph.pytorch.fp8.block import ops as block_ops
from sdpa_graph.pytorch.ops.schema import op_arguments
from tests.pytorch.fp8.support import (
    assert_accurate,
    assert_same,
    batch_of,
    module_of,
    recipes,
    repeatable,
    state_of,
    step,
)
from tests.pytorch.support import DEVICES, call_of
from tests.support.sweeps import slow

pytestmark = pytest.mark.parametrize("device", DEVICES)


def run(attend, module, device, seeds=range(3), **shape):
    """Every result of some steps, and the state after each."""
    batches = (batch_of(device, seed, v=1 + seed / 3, **shape) for seed in seeds)
    return [step(attend, batch) | state_of(module) for batch in batches]


def recorded_steps(module):
    return (module.amax_history > 0).sum(1).tolist()


def twice(attend):
    """The second call has other amaxes, and its backward runs first."""
    return lambda q, k, v: attend(q * 1.5, k, attend(q, k, v) * 3)


@recipes("current_e4m3", "delayed", "delayed_forward")
def test_resuming_is_bit_exact(device, recipe):
    module, resumed, file = module_of(recipe, device), module_of(recipe, device), io.BytesIO()
    run(module, module, device)
    torch.save(module.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    duplicate = copy.deepcopy(module)
    want = run(repeatable(module), module, device, range(3, 5))
    for other in (resumed, duplicate):
        assert_same(run(repeatable(other), other, device, range(3, 5)), want)


def test_loading_an_empty_history_is_a_first_step_again(device):
    module = module_of("delayed_e4m3", device)
    empty = state_of(module)
    run(module, module, device, range(4))
    module.load_state_dict(empty)
    batch = batch_of(device, v=1e4, d_o=1e-6)
    assert_accurate("delayed_e4m3", step(module, batch), batch)


def test_the_state_stays_fp32_in_a_model_of_another_type(device):
    module = module_of("delayed")
    run(module, module, "cpu")
    before = {name: x.to(device) for name, x in state_of(module).items()}
    nn.Sequential(module).to(device, torch.bfloat16).half().double()
    assert_same(state_of(module), before)


@pytest.mark.parametrize("loads", [False, True])
def test_a_module_made_on_the_meta_device(device, loads):
    plain = module_of("delayed", device)
    with torch.device("meta"):
        module = module_of("delayed", None)
    assert step(module, batch_of("meta"))["d_k"].shape == (2, 2, 48, 64)
    if loads:
        module.load_state_dict(state_of(plain), assign=True)
    else:
        for buffer in module.to_empty(device=device).buffers():
            buffer.fill_(torch.nan)
        module.reset_parameters()
    assert_same(run(repeatable(module), module, device), run(repeatable(plain), plain, device))


@recipes("block", "current_e4m3", "delayed")
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_a_module_that_is_called_twice(device, recipe, use_reentrant):
    def outcome(wrap):
        torch.manual_seed(0)
        module, found = module_of(recipe, device), []
        attend = twice(wrap(partial(repeatable(module), dropout_p=0.2)))
        for seed in range(3):
            batch = batch_of(device, seed)
            leaves = [batch[name].requires_grad_() for name in "qkv"]
            attend(*leaves).backward(batch["d_o"])
            found += [x.grad for x in leaves]
        assert recorded_steps(module) == [0 if recipe == "block" else 6] * 5
        return [*found, state_of(module)]

    checkpointed = outcome(lambda f: partial(checkpoint, f, use_reentrant=use_reentrant))
    assert_same(checkpointed, outcome(lambda f: f))


def test_gradients_accumulate_over_forwards_that_came_first(device):
    module, batches = module_of("delayed", device, margin=1), []
    run(module, module, device)
    for seed in range(2):
        batch = batch_of(device, seed)
        leaves = [batch[name].requires_grad_() for name in "qkv"]
        batches.append((batch, module(*leaves)))
    for batch, o in batches:
        for _ in range(2):
            o.backward(batch["d_o"], retain_graph=True)
        halves = {f"d_{name}": batch[name].grad / 2 for name in "qkv"}
        assert_accurate("delayed", halves | {"o": o}, batch)


def test_only_a_training_backward_changes_the_state(device):
    module, batch = module_of("delayed", device), batch_of(device, 7)
    run(module, module, device)
    before = state_of(module)
    outputs = [module(*(batch[name].requires_grad_() for name in "qkv"))]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            outputs.append(module(*(batch[name] for name in "qkv")))
    assert_same(outputs, [step(module.eval(), batch)["o"]] * 3)
    assert_same(state_of(module), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@recipes("block", "current")
def test_autocast(device, recipe, dtype):
    batch = batch_of(device, dtype=torch.float32)
    with torch.autocast(device, dtype):
        found = step(module_of(recipe, device), batch)
    assert (found["o"].dtype, found["d_q"].dtype) == (dtype, torch.float32)
    assert_accurate(recipe, found, batch)


class Layer(nn.Module):
    def __init__(self, recipe, device):
        super().__init__()
        torch.manual_seed(0)
        self.qkv, self.attend = nn.Linear(64, 192, device=device), module_of(recipe, device)

    def forward(self, x, dtype=torch.bfloat16):
        with torch.autocast(x.device.type, dtype):
            return twice(repeatable(self.attend))(*self.qkv(x).chunk(3, -1)).float()


@recipes("block", "delayed_e4m3")
def test_a_grad_scaler_sees_each_overflow_and_training_goes_on(device, recipe):
    layer, x = Layer(recipe, device), batch_of(device, dtype=torch.float32)["q"]
    scaler = torch.amp.GradScaler(device, init_scale=2.0**34, backoff_factor=2**-4)
    optimizer, losses = torch.optim.SGD(layer.parameters(), lr=0.05), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append(layer(x, torch.float16).square().mean())
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert 2**10 <= scaler.get_scale() <= 2**22
    assert losses[-1] < 0.9 * losses[0]
    assert layer.attend.amax_history.isfinite().all()


def test_distributed_data_parallel(device, tmp_path):
    """It overwrites the buffers before each forward, here while a backward is still to come."""

    def gradients(model, layer):
        for seed in range(3):
            batch = batch_of(device, seed, dtype=torch.float32)
            (model(batch["q"]) * model(batch["k"])).sum().backward()
        return [layer.qkv.weight.grad, state_of(layer.attend)]

    plain, layer = Layer("delayed", device), Layer("delayed", device)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        found = gradients(nn.parallel.DistributedDataParallel(layer), layer)
    finally:
        dist.destroy_process_group()
    assert_same(found, gradients(plain, plain))


@pytest.mark.parametrize(
    ("recipe", "compiler", "checkpoints"),
    [
        slow("delayed", "inductor", False),
        ("delayed_forward", "aot_eager", False),
        ("delayed_e4m3", "aot_eager", True),
        ("current", "aot_eager", False),
        slow("block", "inductor", False),
        ("block", "aot_eager", True),
        ("block_forward", "aot_eager", False),
    ],
)
def test_compiling(device, recipe, compiler, checkpoints):
    torch.compiler.reset()
    plain, module = module_of(recipe, device), module_of(recipe, device)

    def attend(q, k, v):
        return module(q, k, v, is_causal=True, deterministic=True)

    inner = partial(checkpoint, attend, use_reentrant=False) if checkpoints else attend
    compiled = torch.compile(lambda *x: inner(*x), backend=compiler, fullgraph=True, dynamic=True)
    for length in (48, 270 if recipe == "block" else 70):  # past a block of keys
        shape = (2, 2, length, 64)
        with torch.compiler.set_stance("default" if length == 48 else "fail_on_recompile"):
            found = run(compiled, module, device, range(2), shape=shape)
        assert_same(found, run(repeatable(plain), plain, device, range(2), shape=shape))


@pytest.mark.parametrize(("is_inside", "compiler"), [(False, "inductor"), (True, "aot_eager")])
def test_two_compiled_calls_before_backward(device, is_inside, compiler):
    torch.compiler.reset()
    plain, module = module_of("delayed", device), module_of("delayed", device)
    compiled = partial(torch.compile, backend=compiler, fullgraph=True)

    def attend(q, k, v):
        return module(q, k, v, is_causal=True, deterministic=True)

    both = compiled(twice(attend)) if is_inside else twice(compiled(attend))
    assert_same(run(both, module, device), run(twice(repeatable(plain)), plain, device))


def test_opcheck(device):
    module, batch = module_of("delayed", device).eval(), batch_of(device, shape=(1, 2, 16, 32))
    call = call_of(*(batch[name].requires_grad_() for name in "qkv"), deterministic=True)
    state, recipe = (module.amax_history, module.scale), module._recipe._replace(is_training=False)
    arguments = module.scale.clone(), *state, *recipe, *op_arguments(call)
    report = torch.library.opcheck(ops.attention_op, arguments)
    assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck_of_block_scaling(device, return_lse):
    batch = batch_of(device, shape=(1, 2, 16, 32))
    leaves = (batch[name].requires_grad_() for name in "qkv")
    call = call_of(*leaves, deterministic=True, return_lse=return_lse)
    report = torch.library.opcheck(block_ops.attention_op, (True, *op_arguments(call)))
    assert set(report.values()) == {"SUCCESS"}
