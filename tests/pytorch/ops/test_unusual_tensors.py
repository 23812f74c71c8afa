"""Tensors of the plain type whose values do not lie in memory, as inputs and as gradients."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.functional import jacobian
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from sdpa_graph import Fp8Attention, attention, merge_attention
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, on, randn

SHAPE = 1, 2, 5, 16


def fp32(*shape, **options):
    return randn(*shape, dtype=torch.float32, **options)


def lazy_zeros(x):
    """A view, so that its address is not null."""
    return torch._efficientzerotensor((2, *x.shape), dtype=x.dtype, device=x.device)[1]


def freed(x):
    both = torch.stack([x, x]).detach()
    second = both[1]
    both.untyped_storage().resize_(0)
    return second


def merged(q, k, v):
    return merge_attention([q, k], [v[..., 0].float(), v[..., 1].float()])[0]


def in_fp8(q, k, v):
    return Fp8Attention("current", device=q.device)(q, k, v)


# Each gives an unusual tensor, and a plain one with its values.
KINDS = {
    "zeros": lambda x: (lazy_zeros(x), torch.zeros_like(x)),
    "negated": lambda x: (torch._neg_view(x), -x),
    "functional": lambda x: (torch._to_functional_tensor(x), x),
    "subclass": lambda x: (TwoTensor(x, x.clone()), x),
}
FUNCTIONS = {"attention": attention, "merge": merged, "fp8": in_fp8, "block": Fp8Attention()}


def unwrapped(x):
    if torch._is_functional_tensor(x):
        return torch._from_functional_tensor(x)
    return x.a if isinstance(x, TwoTensor) else x


@on(REFERENCE, INTERPRETER, GPU)
def test_the_gradient_of_a_sign_is_zero(backend, device):
    q = randn(*SHAPE, device=device)
    o, lse = attention(q, q, q, return_lse=True, backend=backend)
    (o.sgn().sum() + lse.sgn().sum()).backward()
    assert torch.equal(q.grad, torch.zeros_like(q))


@on(REFERENCE, GPU)
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_an_input_after_a_plain_one_of_its_layout(backend, device, function, kind):
    q, k, v = (randn(*SHAPE, device=device, requires_grad=False) for _ in "qkv")
    unusual, plain = KINDS[kind](k)
    wanted = FUNCTIONS[function](q, plain, v)
    for _ in range(2):
        assert torch.equal(unwrapped(FUNCTIONS[function](q, unusual, v)), wanted)


@on(REFERENCE, GPU)
@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("kind", ["zeros", "negated", "sparse"])
def test_an_incoming_gradient(backend, device, function, kind):
    operands = [randn(*SHAPE, device=device) for _ in "qkv"]
    d_o = randn(*SHAPE, device=device, requires_grad=False)
    unusual, plain = (d_o.to_sparse(), d_o) if kind == "sparse" else KINDS[kind](d_o)
    wanted, found = (
        torch.autograd.grad(FUNCTIONS[function](*operands), operands, x) for x in (plain, unusual)
    )
    torch.testing.assert_close(found, wanted)


@on(REFERENCE, GPU)
@pytest.mark.parametrize("is_cast", [False, True])
def test_a_freed_input_is_refused(backend, device, is_cast):
    q, k, v = (fp32(*SHAPE, device=device) for _ in "qkv")
    with torch.autocast(device, enabled=is_cast):
        attention(q, k, v)
        with pytest.raises(ValueError, match=r"key has shape .* storage has been freed"):
            attention(q, freed(k), v)


@on(REFERENCE, GPU)
def test_what_is_freed_before_backward_is_refused(backend, device):
    q, k, v = (fp32(*SHAPE, device=device) for _ in "qkv")
    o = attention(q, k, v)
    with pytest.raises(ValueError, match=r"incoming gradient .* storage has been freed"):
        o.backward(freed(o), retain_graph=True)
    k.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"k has shape .* storage has been freed"):
        o.sum().backward()


@on(REFERENCE, GPU)
@pytest.mark.parametrize("function", [merged, in_fp8])
def test_the_other_functions_refuse_a_freed_input(backend, device, function):
    q, k, v = (randn(*SHAPE, device=device) for _ in "qkv")
    with pytest.raises(ValueError, match="storage has been freed"):
        function(q, freed(k), v)


@on(REFERENCE, INTERPRETER, GPU)
def test_a_vectorised_jacobian_is_torch_s(backend, device):
    inputs = (*(fp32(1, 1, 3, 2, device=device) for _ in "qkv"), fp32(3, 3, device=device))
    found = jacobian(partial(attention, backend=backend), inputs, vectorize=True)
    wanted = jacobian(F.scaled_dot_product_attention, tuple(x.cpu() for x in inputs))
    torch.testing.assert_close(found, wanted, check_device=False)


@pytest.mark.parametrize(
    "function",
    [
        partial(attention, return_lse=True),
        partial(checkpoint, attention, use_reentrant=False),
        lambda *qkv: in_fp8(*(x.bfloat16() for x in qkv)).float(),
        merged,
    ],
    ids=["lse", "checkpointed", "fp8", "merge"],
)
def test_vectorising_changes_no_jacobian(function):
    inputs = tuple(fp32(1, 1, 2, 2) for _ in "qkv")
    torch.testing.assert_close(
        jacobian(function, inputs, vectorize=True), jacobian(function, inputs)
    )


def test_a_compiled_backward_takes_a_batch_too():
    inputs = tuple(fp32(1, 1, 2, 2) for _ in "qkv")
    compiled = torch.compile(attention, backend="aot_eager", fullgraph=True)
    found = jacobian(compiled, inputs, vectorize=True)
    torch.testing.assert_close(found, jacobian(attention, inputs))


def test_batches_of_gradients_nest_and_may_leave_one_out():
    q, k, v = (fp32(*SHAPE) for _ in "qkv")
    results = attention(q, k, v, return_lse=True)
    d_o, d_lse = torch.randn(2, 3, *SHAPE), torch.randn(SHAPE[:3])

    def d_q(d_o):
        return torch.autograd.grad(results, q, (d_o, d_lse), retain_graph=True)[0]

    wanted = torch.stack([d_q(x) for x in d_o.flatten(0, 1)]).view_as(d_o)
    for vmap in (torch.vmap, torch._vmap_internals._vmap):
        assert torch.equal(vmap(vmap(d_q))(d_o), wanted)
        assert torch.equal(vmap(d_q, 2)(d_o[0].movedim(0, 2)), wanted[0])


def test_a_vectorised_jacobian_is_not_taken_for_a_constant():
    q = fp32(1, 1, 2, 2)
    found = jacobian(lambda q: attention(q, q, q), q, create_graph=True, vectorize=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        found.sum().backward()
