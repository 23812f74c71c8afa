"""Under `torch.compile`, backward has the dropout mask of its forward, whatever is recomputed.

With V the identity, O is the kept weights, and dV their transpose times dO.
"""

from functools import partial

import pytest
import torch
from torch.utils import checkpoint

from sdpa_graph import Fp8Attention, attention
from tests.pytorch.support import DEVICES

LENGTH = 32
MIN_CUT = "aot_eager_decomp_partition"  # Inductor's partitioner without its code generation


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch._dynamo.reset()


def budget_of(share):
    return torch._functorch.config.patch(activation_memory_budget=share)


def operands(device="cpu", dtype=torch.float32):
    q, k = torch.randn(2, 1, 1, LENGTH, LENGTH, device=device, dtype=dtype)
    return q / 4, k, torch.eye(LENGTH, device=device, dtype=dtype)[None, None].requires_grad_()


def dropped(q, k, v):
    return attention(q, k, v, dropout_p=0.5)


def assert_one_mask(o, v):
    """With dO the identity too, dV is O's transpose."""
    (d_v,) = torch.autograd.grad(o, v, v.detach())
    assert 0.4 < (o == 0).float().mean() < 0.6
    assert torch.equal(d_v.mT == 0, o == 0)


def saving(*ops):
    return {"context_fn": partial(checkpoint.create_selective_checkpoint_contexts, list(ops))}


def saving_all():
    return checkpoint.create_selective_checkpoint_contexts(
        lambda *_, **__: checkpoint.CheckpointPolicy.MUST_SAVE
    )


def checkpointed(**options):
    return lambda *x: checkpoint.checkpoint(dropped, *x, use_reentrant=False, **options)


LAYERS = {
    "plain": dropped,
    "checkpoint": checkpointed(),
    "saving_attention": checkpointed(**saving(torch.ops.sdpa_graph.attention.default)),
    "saving_all": checkpointed(context_fn=saving_all),
}


@pytest.mark.parametrize("budget", [1, 0.5, 0])
@pytest.mark.parametrize("layer", LAYERS)
def test_backward_has_the_mask_of_forward(layer, budget):
    def block(q, k, v):
        # Torch 2.13 cannot meet a budget if a policy has left it nothing to choose from.
        return LAYERS[layer](q @ k / 4, k, v)

    q, k, v = operands()
    with budget_of(budget):
        o = torch.compile(block, backend=MIN_CUT, fullgraph=True)(q, k, v)
    assert_one_mask(o, v)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget", [0.5, 0])
def test_inductor_keeps_the_masks_of_equal_calls_and_of_steps_apart(device, budget):
    def twice(q, k, v, w):
        return (
            dropped(q, k, v),
            dropped(q, k, w),
            dropped(q, k, v.detach()) - dropped(q, k, v.detach()),
        )

    compiled, (q, k, v) = torch.compile(twice, fullgraph=True), operands(device)
    values = [v.detach().clone().requires_grad_() for _ in range(4)]
    with budget_of(budget):
        steps = [compiled(q, k, *values[at : at + 2]) for at in (0, 2)]
    assert len({o.sum().item() for step in steps for o in step[:2]}) == 4
    for (first, second, difference), own in zip(steps, (values[:2], values[2:]), strict=True):
        assert difference.any()
        gradients = torch.autograd.grad((first, second), own, [v.detach()] * 2)
        for o, d_v in zip((first, second), gradients, strict=True):
            assert torch.equal(d_v.mT == 0, o == 0)


@pytest.mark.parametrize("budget", [0.5, 0])
def test_a_call_without_gradients_is_recomputed_with_its_mask(budget):
    q, k, weight = operands()
    layer = torch.compile(lambda v: dropped(q, k, v) @ weight, backend=MIN_CUT, fullgraph=True)
    with budget_of(budget):
        assert_one_mask(layer(weight.detach().clone()), weight)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("layer", ["plain", "checkpoint"])
def test_a_compiled_call_draws_the_mask_of_an_eager_one(device, layer):
    inputs, compiled = operands(device), torch.compile(LAYERS[layer], backend=MIN_CUT)
    for seed in (1, 2):
        torch.manual_seed(seed)
        found = compiled(*inputs)
        torch.manual_seed(seed)
        assert torch.equal(found, dropped(*inputs))


@pytest.mark.parametrize("budget", [1, 0])
def test_a_compiled_call_may_be_checkpointed_from_outside(budget):
    q, k, v = operands()
    with budget_of(budget):
        compiled = torch.compile(dropped, backend=MIN_CUT, fullgraph=True)
        assert_one_mask(checkpoint.checkpoint(compiled, q, k, v, use_reentrant=False), v)


def test_a_policy_that_saves_the_op_saves_its_seed():
    q, k, v = operands()
    layer = checkpointed(preserve_rng_state=False, **saving(torch.ops.sdpa_graph.attention.default))
    assert_one_mask(layer(q, k, v), v)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_draws_a_mask_for_each_call(strict):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return dropped(q, k, v)

    q, k, v = operands()
    program = torch.export.export(Layer(), (q, k, v.detach()), strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        assert not torch.equal(module(q, k, v), module(q, k, v))
        assert_one_mask(module(q, k, v), v)
        torch._dynamo.reset()
        with budget_of(0):
            assert_one_mask(torch.compile(module, backend=MIN_CUT)(q, k, v), v)


@pytest.mark.parametrize("budget", [0.5, 0])
@pytest.mark.parametrize("scaling", ["block", "current"])
def test_fp8_attention_keeps_its_mask_too(scaling, budget):
    q, k, v = operands(dtype=torch.bfloat16)
    layer = torch.compile(Fp8Attention(scaling), backend=MIN_CUT, fullgraph=True)
    with budget_of(budget):
        assert_one_mask(layer(q, k, v, dropout_p=0.5), v)
