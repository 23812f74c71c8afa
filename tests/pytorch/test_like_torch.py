"""`attention` means what `scaled_dot_product_attention` means, which is the oracle here."""

import inspect
import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_graph
from tests.pytorch.support import GPU, INTERPRETER, REFERENCE, on, randn

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
OPERANDS = ("query", "key", "value")

on_the_cpu = on(REFERENCE, INTERPRETER)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def torch_attention(**arguments):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(**arguments)


def rounding_attention(**arguments):
    """Torch's formula, without its detour through fp32."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        return torch_attention(**arguments)
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


def results(function, arguments, dtype=None):
    """O and, under a fixed loss, the gradient of each tensor that requires one."""
    floats = {
        name: x.detach().to(dtype or x.dtype).requires_grad_(x.requires_grad)
        for name, x in arguments.items()
        if isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    o = function(**arguments | floats)
    leaves = {name: x for name, x in floats.items() if x.requires_grad}
    assert o.requires_grad == bool(leaves)
    if not leaves:
        return {"o": o}
    d_o = torch.randn(o.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(o)
    gradients = torch.autograd.grad(o, [*leaves.values()], d_o, materialize_grads=True)
    return {"o": o.detach(), **dict(zip(leaves, gradients, strict=True))}


def assert_like_torch(backend, *operands, **options):
    """Each result may err twice as much as torch's formula does in the same type."""
    arguments = dict(zip(OPERANDS, operands, strict=True)) | options
    ours = results(sdpa_graph.attention, arguments | {"backend": backend})
    exact = results(torch_attention, arguments, torch.float64)
    plain = results(rounding_attention, arguments, operands[0].dtype)
    for name, want in exact.items():
        got, dtype = ours[name], arguments.get(name, operands[0]).dtype
        assert (got.shape, got.dtype, got.device) == (want.shape, dtype, want.device), name
        noise = 1e-4 * max(want.norm(), math.sqrt(want.numel()))
        if name == "attn_mask" and want.shape[-1:] in ((), (1,)):
            # A shift of a whole row has no gradient, but fused attention takes dO·O from the
            # rounded O, so each row leaves that rounding behind.
            noise += torch.finfo(operands[0].dtype).eps * exact["o"].norm()
        error, limit = (got - want).norm(), 2 * (plain[name] - want).norm() + noise
        assert error <= limit, f"{name} is off by {error:.3g}, and may be by {limit:.3g}"


def operands_of(q, k, v, *, queries=9, keys=13, d=16, d_v=16, **options):
    """`q`, `k` and `v` are the axes before the rows."""
    shapes = (*q, queries, d), (*k, keys, d), (*v, keys, d_v)
    return [randn(*shape, **options) for shape in shapes]


def random_mask(shape, dtype, device="cpu"):
    """A third of it hides its key."""
    keep = (torch.rand(shape) < 2 / 3).to(device)
    if dtype == torch.bool:
        return keep
    return torch.randn(shape).to(device, dtype).masked_fill(~keep, -math.inf).requires_grad_()


def test_the_signature_starts_as_torch_s_does():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    theirs = [(x.name, x.default_value, x.has_default_value()) for x in schema.arguments]
    parameters = list(inspect.signature(sdpa_graph.attention).parameters.values())
    ours = [
        (x.name, None, False) if x.default is x.empty else (x.name, x.default, True)
        for x in parameters
    ]
    assert ours[: len(theirs)] == theirs
    assert all(x.kind is x.KEYWORD_ONLY for x in parameters[len(theirs) :])


AXES = [
    ((), (), ()),
    ((3,), (3,), (3,)),
    ((2, 2, 3),) * 3,
    ((2, 1, 2, 3),) * 3,
    ((2, 3), (1, 3), (1, 3)),
    ((1, 3), (2, 3), (2, 3)),
    ((2, 3), (2, 1), (2, 1)),
    ((2, 1), (2, 3), (2, 3)),
    ((2, 3), (2, 1), (1, 3)),
    ((1, 1), (1, 1), (2, 3)),
    ((2, 3), (), ()),
    ((), (3,), (2, 1)),
    ((2, 1, 3), (2, 1), (3,)),
]


@pytest.mark.parametrize("axes", AXES, ids=str)
def test_any_axes_before_the_rows_broadcast(axes):
    assert_like_torch("reference", *operands_of(*axes), is_causal=True)


@on(INTERPRETER, GPU)
def test_kernels_read_each_operand_s_own_broadcast(backend, device):
    assert_like_torch(backend, *operands_of((2, 1), (2,), (), device=device), is_causal=True)


@pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 2, 3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bool, BF16], ids=str)
def test_every_shape_of_mask(leading, dtype):
    scores, operands = (*leading, 9, 13), operands_of(leading, leading, leading)
    for rank in range(len(scores) + 1):
        for shape in itertools.product(*({1, size} for size in scores[len(scores) - rank :])):
            assert_like_torch("reference", *operands, attn_mask=random_mask(shape, dtype))


@on(INTERPRETER, GPU)
@pytest.mark.parametrize("shape", [(2, 3, 9, 13), (3, 1, 13), (2, 1, 9, 1), ()], ids=str)
def test_a_mask_s_gradient_is_summed_over_its_broadcast_axes(backend, device, shape):
    operands = operands_of(*[(2, 3)] * 3, device=device)
    assert_like_torch(backend, *operands, attn_mask=random_mask(shape, FP32, device))


@on_the_cpu
@pytest.mark.parametrize(
    ("dtype", "mask_type"), [(FP16, FP16), (FP16, FP32), (FP32, FP32), (FP32, torch.bool)], ids=str
)
def test_each_type_of_mask(backend, device, dtype, mask_type):
    operands = operands_of(*[(2, 3)] * 3, dtype=dtype)
    assert_like_torch(backend, *operands, attn_mask=random_mask((2, 1, 9, 13), mask_type))


@on(REFERENCE, INTERPRETER, GPU)
def test_an_expanded_mask_gets_a_gradient_for_each_element(backend, device):
    mask = random_mask((3, 1, 13), BF16, device).expand(2, 3, 9, 13)
    assert_like_torch(backend, *operands_of(*[(2, 3)] * 3, device=device), attn_mask=mask)


@pytest.mark.parametrize(("queries", "keys"), [(9, 13), (13, 9), (1, 13), (9, 9)])
@pytest.mark.parametrize("name", ["causal_upper_left", "causal_lower_right"])
@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_biases(queries, keys, name):
    from torch.nn.attention import bias  # slow to import

    mask = getattr(bias, name)(queries, keys)
    operands = operands_of(*[(2, 3)] * 3, queries=queries, keys=keys, dtype=FP32)
    shift = keys - queries if name == "causal_lower_right" else 0
    spelled_out = torch.ones(queries, keys, dtype=torch.bool).tril(shift)
    arguments = dict(zip(OPERANDS, operands, strict=True))
    ours = results(lambda **x: sdpa_graph.attention(**x, attn_mask=mask), arguments)
    torch.testing.assert_close(
        ours, results(torch_attention, arguments | {"attn_mask": spelled_out})
    )
    torch.testing.assert_close(ours["o"], torch_attention(**arguments, attn_mask=mask))


@on_the_cpu
@pytest.mark.parametrize(
    "axes",
    [
        ((1, 4), (1, 2), (1, 2)),
        ((1, 4), (1, 1), (1, 4)),
        ((6,), (2,), (3,)),
        ((2, 1, 4), (1, 1, 2), (1,)),
    ],
    ids=str,
)
def test_key_and_value_heads_are_shared_by_neighbours(backend, device, axes):
    mask = random_mask((axes[0][-1], 9, 13), BF16)
    assert_like_torch(backend, *operands_of(*axes), attn_mask=mask, enable_gqa=True)


@on_the_cpu
@pytest.mark.parametrize(("d", "d_v"), [(16, 40), (40, 16), (1, 7), (7, 1), (192, 128)])
def test_the_default_scale_follows_the_query_s_features(backend, device, d, d_v):
    assert_like_torch(backend, *operands_of((), (), (), d=d, d_v=d_v))


@pytest.mark.parametrize("empty", ["batch", "heads", "queries", "keys", "d", "d_v"])
@pytest.mark.parametrize("option", ["none", "causal", "mask"])
@pytest.mark.parametrize("outer", [(), (2,)], ids=["4-D", "5-D"])
def test_an_empty_axis(empty, option, outer):
    sizes = {"batch": 2, "heads": 3, "queries": 9, "keys": 13, "d": 16, "d_v": 16, empty: 0}
    leading = *outer, sizes.pop("batch"), sizes.pop("heads")
    q, k, v = operands_of(leading, leading, leading, **sizes, dtype=FP32)
    mask = random_mask((*q.shape[:-1], k.shape[-2]), FP32) if option == "mask" else None
    assert_like_torch("reference", q, k, v, attn_mask=mask, is_causal=option == "causal")


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0},
        {"dropout_p": 1.0},
        {"dropout_p": np.float32(0)},
        {"scale": 0.0},
        {"scale": 1},
        {"scale": -0.3},
        {"scale": np.float32(0.5)},
        {"scale": np.int64(1)},
    ],
    ids=repr,
)
def test_edges_and_types_of_the_numbers(options):
    assert_like_torch("reference", *operands_of(*[(2, 3)] * 3), is_causal=True, **options)


def test_dropout_applies_without_gradients_too_and_keeps_the_mean():
    q, k, v = torch.zeros(1, 1, 256, 8), torch.zeros(1, 1, 256, 8), torch.ones(1, 1, 256, 8)
    with torch.inference_mode():
        o = sdpa_graph.attention(q, k, v, None, 0.25)[..., 0]
    # Each row is a binomial count over 192. Both limits are five standard errors.
    assert o.mean().item() == pytest.approx(1, abs=0.012)
    assert o.std().item() == pytest.approx(math.sqrt(256 * 0.25 * 0.75) / 192, rel=0.22)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def reversed_axes(x):
    order = [*range(x.ndim)][::-1]
    return x.permute(order).contiguous().permute(order)


def lazily_negated(x):
    """As the imaginary part of a conjugate is."""
    return torch._neg_view(-x) if x.is_floating_point() else x


VIEWS = {
    "contiguous": lambda x: x,
    "misaligned": misaligned,
    "odd_rows": lambda x: F.pad(x, (0, 1))[..., :-1],
    "every_other_feature": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "reversed_axes": reversed_axes,
    "rows_first": lambda x: x.movedim(-2, 0).contiguous().movedim(0, -2),
    "lazily_negated": lazily_negated,
    "one_row": lambda x: x[..., :1, :].expand_as(x),
    "overlapping_rows": lambda x: x.as_strided(x.shape, (*x.stride()[:-2], 1, 1)),
}


@on_the_cpu
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view(backend, device, view):
    operands, mask = operands_of(*[(2,)] * 3, d=64, d_v=64), random_mask((2, 9, 13), BF16)
    assert_like_torch(backend, *map(view, operands), attn_mask=view(mask))


@pytest.mark.gpu
@pytest.mark.parametrize("view", ["misaligned", "odd_rows", "one_row"])
def test_views_that_wide_loads_cannot_take(view):
    operands = operands_of(*[(2, 3)] * 3, queries=130, keys=200, d=64, d_v=64, device="cuda")
    assert_like_torch("auto", *map(VIEWS[view], operands), is_causal=True)


@on_the_cpu
def test_one_tensor_as_all_three_operands(backend, device):
    arguments = {"x": randn(2, 3, 9, 16, dtype=FP32)}
    ours = results(lambda x: sdpa_graph.attention(x, x, x, backend=backend), arguments)
    theirs = results(lambda x: torch_attention(query=x, key=x, value=x), arguments)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("loss", [torch.sum, torch.norm])
def test_a_gradient_penalty_is_refused_and_not_dropped(loss):
    """As by torch's fused kernels. The gradient of a sum does not itself require one."""
    q, k, v = operands_of(*[(2, 3)] * 3, dtype=FP32)
    o = sdpa_graph.attention(q, k, v)
    (d_q,) = torch.autograd.grad(loss(o), q, create_graph=True)
    (want,) = torch.autograd.grad(loss(torch_attention(query=q, key=k, value=v)), q)
    torch.testing.assert_close(d_q, want)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(o.sum() + d_q.square().sum(), k)


def test_numpy_s_integers_are_counts():
    operands = operands_of(*[(2, 3)] * 3)
    o = sdpa_graph.attention(*operands, window=tuple(np.array([3, 1])))
    assert torch.equal(o, sdpa_graph.attention(*operands, window=(3, 1)))


@pytest.mark.parametrize("wanted", [*itertools.product([False, True], repeat=4)], ids=str)
def test_only_some_tensors_require_a_gradient(wanted):
    tensors = *operands_of(*[(2, 3)] * 3), random_mask((9, 13), BF16)
    *operands, mask = (x.detach().requires_grad_(w) for x, w in zip(tensors, wanted, strict=True))
    assert_like_torch("reference", *operands, attn_mask=mask)


@pytest.mark.parametrize(
    ("axes", "options", "culprit"),
    [
        (((2, 6), (2, 3), (2, 3)), {}, "key"),
        (((2, 6), (2, 4), (2, 4)), {"enable_gqa": True}, "key"),
        (((2, 6), (2, 3), (2, 4)), {"enable_gqa": True}, "value"),
        (((2, 3), (3, 3), (3, 3)), {}, "key"),
        (((2, 3),) * 3, {"attn_mask": torch.zeros(13, 9)}, "attn_mask"),
        (((2, 3),) * 3, {"attn_mask": torch.zeros(2, 9, 13)}, "attn_mask"),
        (((2, 3),) * 3, {"attn_mask": torch.zeros(2, 2, 3, 9, 13)}, "attn_mask"),
        (((2, 3),) * 3, {"attn_mask": torch.ones(9, 13, dtype=torch.int64)}, "attn_mask"),
        (((2, 3),) * 3, {"dropout_p": 1.5}, "dropout_p"),
        (((2, 3),) * 3, {"is_causal": 1}, "is_causal"),
        (((2, 3),) * 3, {"scale": torch.ones(3)}, "scale"),
        (((2, 3),) * 3, {"scale": torch.tensor(0.5, requires_grad=True)}, "scale"),
    ],
)
def test_what_torch_refuses_is_refused_by_name(axes, options, culprit):
    arguments = dict(zip(OPERANDS, operands_of(*axes), strict=True)) | options
    with pytest.raises((RuntimeError, TypeError)):
        torch_attention(**arguments)
    with pytest.raises((ValueError, TypeError), match=culprit):
        sdpa_graph.attention(**arguments)


def random_call(draw, device):
    """Everything at once. Sizes of 1 are likely, since graphs are shared between sizes."""
    outer = [draw.choice([1, 2]) for _ in range(draw.choice([0, 1, 1, 1, 2]))]
    heads, queries, keys = draw.choice([1, 2, 6]), *draw.choices([1, 2, 16, 33, 70, 129], k=2)
    shared = [draw.choice([n for n in (1, 2, 3, 6) if heads % n == 0]) for _ in "kv"]
    axes = [(*outer, heads), *((*(draw.choice([1, n, n]) for n in outer), h) for h in shared)]
    d, d_v = draw.choice([(8, 8), (24, 40), (64, 64), (64, 64), (128, 128)])
    dtype = draw.choice([BF16, FP16, FP32])
    sizes = {"queries": queries, "keys": keys, "d": d, "d_v": d_v}
    tensors = operands_of(*axes, **sizes, dtype=dtype, device=device)
    options = {"enable_gqa": True, "scale": draw.choice([None, None, 0.1, -0.05])}
    if mask_type := draw.choice([None, None, torch.bool, dtype, FP32]):
        shape = [draw.choice([1, n, n]) for n in (*outer, heads, queries, keys)]
        tensors.append(random_mask(shape[draw.randrange(len(shape) - 1) :], mask_type, device))
    else:
        options["is_causal"] = draw.random() < 0.5
    views = (draw.choice([*VIEWS.values()])(x.detach()) for x in tensors)
    q, k, v, *masks = (
        x.requires_grad_(x.is_floating_point() and draw.random() < 0.8) for x in views
    )
    return (q, k, v), options | {"attn_mask": masks[0] if masks else None}


@pytest.mark.parametrize(
    ("backend", "device", "seed"),
    [
        *(("reference", "cpu", seed) for seed in range(40)),
        *(("interpreter", "cpu", seed) for seed in range(40, 46)),
        *(pytest.param("auto", "cuda", seed, marks=pytest.mark.gpu) for seed in range(50, 56)),
    ],
)
def test_random_calls(backend, device, seed):
    for _ in range(1 if backend == "interpreter" else 2):  # a repeat takes a shorter way
        operands, options = random_call(random.Random(seed), device)
        assert_like_torch(backend, *operands, **options)
