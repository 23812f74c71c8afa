"""Every pointwise op, reduction mode and view, and matmul, against plain torch."""

import math

import pytest
import torch
from torch.nn import functional as F

import sdpa_graph
from sdpa_graph import reduction_mode
from tests.support import oracle
from tests.support.cases import BF16, E4M3, E5M2, FP16
from tests.support.memory import LAYOUTS, Layout
from tests.support.rig import Rig
from tests.support.runners import CPU, NOT_HOPPER, on

DIM = (2, 3, 5, 37)
FP32 = {"rtol": 2e-5, "atol": 2e-5, "equal_nan": True}


def noise(dim=DIM, seed=0, dtype=torch.float32):
    return oracle.rounded(
        2 * torch.randn(dim, generator=torch.Generator().manual_seed(seed)), dtype
    )


def assert_close(got, want, name="the result"):
    torch.testing.assert_close(got.cpu(), want.double(), **FP32, msg=lambda text: f"{name}: {text}")


def run_one(runner, build, want, *inputs, dtype=torch.float32):
    """Runs `build(graph, *tensors)` on `inputs`, holds it to `want`, and returns the rig."""
    rig = Rig(runner)
    values = {f"x{n}": x for n, x in enumerate(inputs)}
    tensors = [rig.input(name, x.shape, dtype) for name, x in values.items()]
    rig.output("y", build(rig.graph, *tensors), want.shape)
    assert_close(rig.run(values)["y"], want)
    return rig


def clipped_relu(x):
    return torch.where(x <= -1, -1 + 0.1 * (x + 1), x.clamp(max=2))


# (method, keywords, torch function)
ACTIVATIONS = [
    ("tanh", {}, torch.tanh),
    ("sigmoid", {}, torch.sigmoid),
    ("elu", {}, F.elu),
    ("gelu", {}, F.gelu),
    ("gelu_approx_tanh", {}, lambda x: F.gelu(x, approximate="tanh")),
    ("softplus", {}, F.softplus),
    ("relu", {}, F.relu),
    ("relu", {"negative_slope": 0.1, "lower_clip": -1.0, "upper_clip": 2.0}, clipped_relu),
    ("leaky_relu", {"negative_slope": 0.2}, lambda x: F.leaky_relu(x, 0.2)),
    ("swish", {}, F.silu),
    ("swish", {"swish_beta": 1.7}, lambda x: x * torch.sigmoid(1.7 * x)),
]
UNARY = {
    **{
        n: getattr(torch, n)
        for n in ["abs", "ceil", "floor", "neg", "exp", "log", "sqrt", "rsqrt", "reciprocal"]
    },
    **{n: getattr(torch, n) for n in ("sin", "cos", "erf", "logical_not")},
    "identity": torch.clone,
}
BINARY = {
    **{n: getattr(torch, n) for n in ("add", "sub", "mul", "div", "logical_and", "logical_or")},
    **{f"cmp_{n}": getattr(torch, n) for n in ("eq", "gt", "ge", "lt", "le")},
    "cmp_neq": torch.ne,
    "add_square": lambda a, b: a + b * b,
    "max": torch.maximum,
    "min": torch.minimum,
    "mod": torch.fmod,
    "pow": torch.pow,
    "bias": torch.add,
    "scale": torch.mul,
}


def assert_all_close(runner, inputs, ops, dtype=torch.float32):
    """Every op in one graph. `ops` maps a name to (what builds it, what it should give)."""
    rig = Rig(runner)
    tensors = [rig.input(name, x.shape, dtype) for name, x in inputs.items()]
    for name, (build, want) in ops.items():
        rig.output(name, build(rig.graph, *tensors), want.shape, dtype)
    for name, got in rig.run(inputs).items():
        assert_close(got, ops[name][1], name)


def method(name, **keywords):
    return lambda graph, *tensors: getattr(graph, name)(*tensors, **keywords)


def with_special_values(x):
    special = [0.0, -0.0, 1.0, -1.0, 2.0, -3.0, 1e-6, -30.0, 30.0]
    x[0, 0, 0, : len(special)] = torch.tensor(special)
    return x


@on(*CPU)
@pytest.mark.parametrize("name", UNARY)
def test_unary(runner, name):
    x = with_special_values(noise())
    run_one(runner, method(name), UNARY[name](x), x)


@on(*CPU)
def test_tan(runner):
    x = noise().clamp(-1.5, 1.5)
    run_one(runner, method("tan"), x.tan(), x)


@on(*CPU)
@pytest.mark.parametrize("name", BINARY)
def test_binary_with_broadcasting(runner, name):
    a, b = with_special_values(noise()), with_special_values(noise((2, 1, 1, 37), seed=1))
    a[1], b[1] = a[1].round(), b[1].round()  # ties, zeros, and whole powers of negative numbers
    run_one(runner, method(name), BINARY[name](a, b).float(), a, b)


@on(*CPU)
@pytest.mark.parametrize(("name", "keywords", "function"), ACTIVATIONS)
def test_activation_and_its_gradient(runner, name, keywords, function):
    x, loss = noise(), noise(seed=1)
    x[0, 0, 0, :4] = torch.tensor([-100.0, 100.0, 1e-6, -1e-6])
    y = function(x.requires_grad_())
    (gradient,) = torch.autograd.grad(y, x, loss)
    run_one(runner, method(name, **keywords), y.detach(), x.detach())
    run_one(runner, method(f"{name}_backward", **keywords), gradient, loss, x.detach())


@on(*NOT_HOPPER)
def test_the_functions_that_triton_lacks(runner):
    a, b = with_special_values(noise()), with_special_values(noise(seed=1).round())
    ops = {
        "tanh": (lambda g, a, b: g.tanh(a), a.tanh()),
        "power": (method("pow"), a.pow(b).float()),
        "remainder": (method("mod"), a.fmod(b)),
    }
    assert_all_close(runner, {"a": a, "b": b}, ops)


@on(*CPU)
@pytest.mark.parametrize("name", ["max", "min"])
def test_nan_passes_through_max_and_min(runner, name):
    a, b = noise(), noise(seed=1)
    a[0], b[:, 0] = math.nan, math.nan
    run_one(runner, method(name), BINARY[name](a, b), a, b)


@on(*CPU)
def test_binary_select_takes_its_first_input_where_the_mask_is_nonzero(runner):
    a, b, mask = noise(), noise((1, 3, 1, 1), 1), noise((5, 37), 2).round()
    run_one(runner, method("binary_select"), torch.where(mask != 0, a, b), a, b, mask)


@on(*CPU)
@pytest.mark.parametrize("axis", range(4))
def test_gen_index(runner, axis):
    want = torch.meshgrid(*map(torch.arange, DIM), indexing="ij")[axis]
    run_one(runner, lambda g, x: g.gen_index(x, axis) + x, want + noise(), noise())


@on(*CPU)
def test_integers_stay_exact(runner):
    a, b = torch.tensor([[2**24 + 1, -7, 2**30 + 1]]), torch.tensor([[2, 3, -5]])
    rig = Rig(runner)
    x, y = rig.input("a", (1, 3), torch.int32), rig.input("b", (1, 3), torch.int32)
    rig.output("sum", x + y, (1, 3), torch.int32)
    rig.output("remainder", rig.graph.mod(x, y), (1, 3), torch.int64)
    rig.output("is_larger", x > x - 1, (1, 3), torch.bool)
    results = rig.run({"a": a, "b": b})
    assert results["sum"].tolist() == (a + b).tolist()
    assert results["remainder"].tolist() == a.fmod(b).tolist()
    assert results["is_larger"].all()


@on(*NOT_HOPPER)
def test_casts_round_to_nearest_and_those_to_fp8_saturate_and_keep_nan(runner):
    special = [
        math.nan,
        math.inf,
        -math.inf,
        449,
        465,
        -1e6,
        6e4,
        1.99,
        1.0625,
        1.1875,
        2**-10,
        3e-3,
    ]
    x = torch.cat([torch.tensor(special), noise((500,)).float() ** 5]).view(1, -1)
    rig = Rig(runner)
    source = rig.input("x", x.shape)
    for dtype in (FP16, BF16, E4M3, E5M2):
        rig.output(str(dtype), rig.graph.identity(source), x.shape, dtype)
    results = rig.run({"x": x})
    for dtype in (FP16, BF16, E4M3, E5M2):
        got, want = results[str(dtype)].cpu(), oracle.rounded(x, dtype)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@on(*CPU)
@pytest.mark.parametrize("dtype", [FP16, BF16, E4M3, E5M2], ids=str)
def test_a_virtual_tensor_is_rounded_to_its_type(runner, dtype):
    def build(g, x):
        return g.neg(g.identity(x).set_data_type(dtype))

    run_one(runner, build, -oracle.rounded(noise(), dtype), noise())


REDUCTIONS = {
    "ADD": lambda x: x.sum(-1),
    "MUL": lambda x: x.prod(-1),
    "MIN": lambda x: x.amin(-1),
    "MAX": lambda x: x.amax(-1),
    "AMAX": lambda x: x.abs().amax(-1),
    "AVG": lambda x: x.mean(-1),
    "NORM1": lambda x: x.abs().sum(-1),
    "NORM2": lambda x: x.norm(dim=-1),
    "MUL_NO_ZEROS": lambda x: x.masked_fill(x == 0, 1).prod(-1),
}


def reduction_to(dim, x, mode):
    """(what builds it, what it should give)."""
    sizes = [n for size, whole in zip(dim, x.shape, strict=True) for n in (size, whole // size)]
    groups = x.reshape(sizes).permute(0, 2, 4, 6, 1, 3, 5, 7).flatten(4)
    return lambda g, x: g.reduction(x, getattr(reduction_mode, mode)), REDUCTIONS[mode](groups)


@on(*CPU)
@pytest.mark.parametrize("mode", REDUCTIONS)
def test_reduction(runner, mode):
    x = (noise((2, 6, 5, 37)) / 40).exp().float().double() * noise((2, 6, 5, 37), 1).sign()
    x[0, 1, 2, 3] = 0
    dims = [(2, 6, 5, 1), (2, 6, 1, 37), (1, 6, 5, 37), (2, 2, 5, 37), (1, 6, 1, 1), (1, 1, 1, 1)]
    assert_all_close(runner, {"x": x}, {str(dim): reduction_to(dim, x, mode) for dim in dims})


@on(*NOT_HOPPER)
def test_reductions_over_many_tiles_keep_nan(runner):
    x = noise((1, 2, 3, 2500))
    x[0, 1, 1, 2400] = math.nan
    ops = {
        "rows": reduction_to((1, 2, 3, 1), x, "MAX"),
        "heads": reduction_to((1, 1, 3, 2500), x, "ADD"),
        "all": reduction_to((1, 1, 1, 1), x, "AMAX"),
    }
    assert_all_close(runner, {"x": x}, ops)


@on(*NOT_HOPPER)
def test_a_cast_shares_a_pass_with_the_amax_of_its_input(runner):
    rig, values = Rig(runner), {"x": noise((2, 3, 150, 37)), "y": noise((2, 3, 150, 37), 1)}
    x, y = (rig.input(name, value.shape) for name, value in values.items())
    for name, tensor in {"x": x, "y": y}.items():
        rig.output(f"{name}_8", tensor * 4, values[name].shape, E4M3)
        amax = rig.output(f"amax_{name}", rig.graph.reduction(tensor, reduction_mode.AMAX))
    rig.output("late", y / amax, values["y"].shape)

    got = rig.run(values)
    assert rig.stage_names == ["clear", "pointwise", "pointwise"]  # x and y side by side, and late
    for name, value in values.items():
        assert_close(got[f"{name}_8"], oracle.rounded(value * 4, E4M3))
        assert got[f"amax_{name}"] == value.abs().max()
    assert_close(got["late"], values["y"] / values["y"].abs().max())


@on(*CPU)
def test_a_reduction_between_pointwise_nodes(runner):
    def normalise(g, x):
        mean_square = g.reduction(x * x, reduction_mode.AVG).set_dim((*DIM[:3], 1))
        return x * g.rsqrt(mean_square + 1e-3)

    run_one(runner, normalise, F.rms_norm(noise(), DIM[-1:], eps=1e-3), noise())


@on(*CPU)
@pytest.mark.parametrize("permutation", [(0, 1, 3, 2), (3, 0, 2, 1), (0, 1, 2, 3)], ids=str)
def test_transpose(runner, permutation):
    run_one(runner, lambda g, x: g.transpose(x, permutation), noise().permute(permutation), noise())


@on(*CPU)
def test_slice(runner):
    slices = [slice(1, 2), slice(None), slice(-4, None), slice(3, 30, 4)]
    run_one(runner, lambda g, x: g.slice(x, slices), noise()[tuple(slices)], noise())


@on(*CPU)
def test_slice_backwards(runner):
    slices = [slice(None), slice(None, None, -1), slice(None), slice(None, None, -2)]
    run_one(runner, lambda g, x: g.slice(x, slices), noise().flip(1, 3)[..., ::2], noise())


@on(*CPU)
@pytest.mark.parametrize("dim", [(6, 185), (37, 5, 3, 2), (1110,), (2, 3, 5, 1, 37)], ids=str)
def test_logical_reshape_of_a_transposed_tensor(runner, dim):
    def build(g, x):
        swapped = g.transpose(x, (0, 2, 1, 3))
        return g.reshape(swapped, reshape_mode=sdpa_graph.reshape_mode.LOGICAL)

    run_one(runner, build, noise().transpose(1, 2).reshape(dim), noise())


@on(*CPU)
def test_a_view_with_swapped_strides_transposes(runner):
    def build(g, x):
        return g.neg(g.reshape(x).set_dim((2, 3, 37, 5)).set_stride((555, 185, 1, 37)))

    run_one(runner, build, -noise().mT, noise())


@on(*CPU)
@pytest.mark.parametrize("layout", ["bshd", "gapped", "odd", "bhds"])
def test_pointwise_nodes_follow_strides_and_leave_gaps_alone(runner, layout):
    rig = Rig(runner)
    x = rig.input("x", DIM, BF16, Layout((3, 2, 1, 0), row_gap=1))
    rig.output("y", rig.graph.neg(x), DIM, BF16, LAYOUTS[layout])
    assert_close(rig.run({"x": noise(dtype=BF16)})["y"], -noise(dtype=BF16))


@on(*CPU)
@pytest.mark.parametrize("dtype", [torch.float32, FP16, BF16, E4M3, E5M2], ids=str)
def test_matmul(runner, dtype):
    a, b = noise((2, 70, 45), 0, dtype), noise((2, 45, 33), 1, dtype)
    run_one(runner, method("matmul"), a @ b, a, b, dtype=dtype)


@on(*CPU)
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((1, 1), (1, 1)),
        ((1, 300), (300, 1)),
        ((9, 1), (1, 9)),
        ((2, 1, 5, 7), (1, 3, 7, 4)),
        ((2, 3, 5, 7), (7, 4)),
        ((2, 2, 3, 5, 7), (2, 1, 3, 7, 4)),
    ],
    ids=str,
)
def test_matmul_shapes(runner, left, right):
    a, b = noise(left, 0, FP16), noise(right, 1, FP16)
    run_one(runner, method("matmul"), a @ b, a, b, dtype=FP16)


@on(*CPU)
def test_matmul_shares_heads_in_groups(runner):
    a, b = noise((1, 6, 5, 7)), noise((1, 2, 7, 4), 1)
    run_one(runner, method("matmul"), a @ b.repeat_interleave(3, 1), a, b)


@on(*NOT_HOPPER)
def test_an_fp32_matmul_and_its_epilogue_are_one_exact_kernel(runner):
    def build(g, a, b, bias):
        return g.gelu(g.bias(g.matmul(a, b), bias))

    a, b, bias = noise((2, 150, 40)), noise((2, 40, 70), 1) / 8, noise((1, 1, 70), 2)
    rig = run_one(runner, build, F.gelu(a @ b + bias), a, b, bias)
    assert rig.stage_names == ["matmul"]


@on(*CPU)
def test_a_chain_of_three_matmuls(runner):
    def build(g, x, first, second, third):
        return g.matmul(g.matmul(g.relu(g.matmul(x, first)), second), third)

    dims = [(1, 20, 30), (1, 30, 90), (1, 90, 10), (1, 10, 17)]
    x, first, second, third = (noise(dim, seed) / 8 for seed, dim in enumerate(dims))
    run_one(runner, build, (x @ first).relu() @ second @ third, x, first, second, third)


HOSTILE_NAMES = [
    "x = 1\nraise SystemExit",
    "\"\"\"'''\\",
    "{0} {dtype} %s",
    "tl",
    "lambda",
    "9 lives",
    "größe ✓",
    "i",
    "../a/b",
]


@on(*CPU)
@pytest.mark.parametrize("name", HOSTILE_NAMES)
def test_names_stay_text(runner, name):
    """Names reach generated source, where they must be neither code nor in the way of any."""
    rig = Rig(runner)
    x = rig.input(name, DIM)
    total = rig.graph.reduction(x, reduction_mode.ADD, name=name).set_dim((*DIM[:3], 1))
    rig.output(f"{name} ", rig.graph.sub(x, total, name=f" {name}"), DIM)
    assert_close(rig.run({name: noise()})[f"{name} "], noise() - noise().sum(-1, keepdim=True))


@on(*NOT_HOPPER)
@pytest.mark.parametrize(
    "dtype", [torch.float32, E4M3, torch.int64, torch.uint8, torch.bool], ids=str
)
def test_gather_counts_negative_indices_from_the_end_and_reads_zero_out_of_range(runner, dtype):
    rig, table = Rig(runner), torch.arange(1.0, 13).view(3, 4).to(dtype).double()
    rows, columns = torch.tensor([[2], [-3], [3], [-4]]), torch.tensor([0, -1, 4, 2**40, 1])
    indices = rig.input("rows", (4, 1), torch.int32), rig.input("columns", (5,), torch.int64)
    source = rig.input("table", (3, 4), dtype)
    rig.output("y", source[indices], (4, 5))
    rig.output("last_row", rig.graph.gather(source, [-1, indices[1]]), (5,))
    want = torch.zeros(4, 5).double()
    want[:2, [0, 1, 4]] = table[[2, 0]][:, [0, 3, 1]]
    results = rig.run({"table": table, "rows": rows, "columns": columns})
    assert_close(results["y"], want)
    assert_close(results["last_row"], want[0])


@on(*NOT_HOPPER)
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32], ids=str)
def test_floor_division_rounds_down(runner, dtype):
    a, b = torch.arange(-7, 8).view(-1, 1), torch.tensor([-3, -1, 2, 5])
    run_one(runner, lambda g, x, y: g.identity(x // y), a // b, a, b, dtype=dtype)
