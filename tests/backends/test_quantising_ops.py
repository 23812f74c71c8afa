"""Block amaxes, INT8, powers of two and coarse exponentials, and the kernels that they share."""

import math

import pytest
import torch
import torch.nn.functional as F

import sdpa_graph
from sdpa_graph import reduction_mode
from sdpa_graph.backends.triton.compiler import compile_plan
from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.errors import Code
from tests.support.rig import Rig
from tests.support.runners import NOT_HOPPER, REFERENCE, on

EXACTLY = {"rtol": 0, "atol": 0, "equal_nan": True}


def noise(*dim):
    return torch.randn(dim, generator=torch.Generator().manual_seed(0)).double()


def of_blocks(x, size, axis):
    x = x.abs().movedim(axis, -1)
    return F.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size)).amax(-1).movedim(-1, axis)


def unary(runner, method, x, dtype=torch.float32):
    rig = Rig(runner)
    rig.output("y", getattr(rig.graph, method)(rig.input("x", x.shape)), x.shape, dtype)
    return rig.run({"x": x})["y"].cpu()


@on(*NOT_HOPPER)
@pytest.mark.parametrize(("size", "axis"), [(16, -1), (3, 1), (8, 0), (64, 1), (1, 2)])
def test_the_last_block_may_be_partial(runner, size, axis):
    rig, x = Rig(runner), noise(5, 70, 37)
    x[1, 2, 3], x[4, 69, 36] = math.nan, -math.inf
    want = of_blocks(x, size, axis)
    rig.output("y", rig.graph.block_amax(rig.input("x", x.shape), size, axis), want.shape)
    torch.testing.assert_close(rig.run({"x": x})["y"].cpu(), want, **EXACTLY)


@on(*NOT_HOPPER)
def test_the_ceiling_is_exact_at_every_power_of_two(runner):
    powers = torch.tensor([2.0**n for n in range(-147, 128)])
    below, above = (powers.nextafter(torch.tensor(x)) for x in (0.0, math.inf))
    special = torch.tensor([0.0, math.inf, math.nan, 2.0**-149])
    x = torch.cat([powers, -below, above, special])
    want = torch.cat([powers, powers, 2 * powers, special])
    torch.testing.assert_close(unary(runner, "pow2_ceil", x.double()), want.double(), **EXACTLY)


@on(*NOT_HOPPER)
def test_a_coarse_exponential_fits_e4m3(runner):
    x = torch.linspace(-4, 6, 999).double()
    y = unary(runner, "coarse_exp", x)
    assert torch.equal(y.to(torch.float8_e4m3fn).double(), y)
    assert (y / x.exp() - 1).abs().max() < 0.09
    assert abs((y / x.exp()).mean() - 1) < 0.005


@on(*NOT_HOPPER)
def test_floats_round_to_even_int8_and_saturate(runner):
    x = torch.tensor([0.5, 1.5, -2.5, 126.6, 127.5, 1e30, -128.6, -math.inf, math.nan]).double()
    want = [0, 2, -2, 127, 127, 127, -128, -128, 0]
    assert unary(runner, "identity", x, torch.int8).tolist() == want


def int8_of_few_numbers(runner=REFERENCE):
    """A thread holds fewer than the four that one conversion takes."""
    rig = Rig(runner)
    sums = rig.graph.reduction(rig.input("x", (3, 40)), reduction_mode.ADD).set_dim((3, 1))
    for name, x, dim in ("sums", sums, (3, 1)), ("one", rig.input("y", (1,)), (1,)):
        rig.output(name, rig.graph.identity(x), dim, torch.int8)
    return rig


@on(*NOT_HOPPER)
def test_a_column_or_a_single_number_rounds_to_int8(runner):
    found = int8_of_few_numbers(runner).run({"x": torch.tensor([[0.0625], [-9], [1]]), "y": -3.5})
    assert found["sums"].flatten().tolist() == [2, -128, 40]
    assert found["one"].item() == -4


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_120", "gfx950"])
def test_only_nvidia_rounds_to_int8_by_ptx(target):
    binaries = compile_plan(int8_of_few_numbers().plan_for(target))
    assert any("cvt.pack.sat.s8" in x.assembly for x in binaries) == target.startswith("sm_")


@on(*NOT_HOPPER)
def test_int8_is_multiplied_added_and_used_as_an_index_exactly(runner):
    rig, a = Rig(runner), (noise(2, 37, 70) * 60).round().clamp(-128, 127)
    x, table = rig.input("a", a.shape, torch.int8), rig.input("table", (128,))
    rig.output("product", x @ rig.graph.transpose(x, (0, 2, 1)), (2, 37, 37))
    rig.output("sum", (x + x) // 3, a.shape, torch.int32)
    rig.output("found", table[x], a.shape)
    found = {name: y.cpu() for name, y in rig.run({"a": a, "table": noise(128)}).items()}
    want = {"product": a @ a.mT, "sum": 2 * a // 3, "found": noise(128)[a.long()]}
    torch.testing.assert_close(found, want, **EXACTLY)


def by_blocks(runner, dim, size, each_column=False, shift=0):
    """`x` over its block's amax. With `shift`, a row reads another row's block."""
    rig = Rig(runner)
    graph, x = rig.graph, rig.input("x", dim)
    rows = x if each_column else graph.reduction(x, reduction_mode.AMAX).set_dim((*dim[:2], 1))
    blocks = graph.block_amax(rows, size, 1)
    b, row, column = (graph.gen_index(rows, axis) for axis in range(3))
    row = graph.max(row - shift, 0) if shift else row
    rig.output("y", x / blocks[b, row // size, column], dim)
    rig.output("scale", blocks * 2.0, (dim[0], -(-dim[1] // size), dim[2] if each_column else 1))
    return rig


@on(*NOT_HOPPER)
@pytest.mark.parametrize(
    ("dim", "size", "each_column", "shift", "is_one_kernel"),
    [
        ((2, 70, 37), 32, False, 0, True),
        ((2, 70, 37), 32, True, 0, True),
        ((1, 5, 3), 8, False, 0, True),
        ((3, 1, 40), 4, False, 0, True),
        ((2, 70, 37), 24, False, 0, False),
        ((2, 70, 37), 32, False, 1, False),
        ((1, 9, 1030), 4, False, 0, False),
    ],
)
def test_a_scale_and_its_cast(runner, dim, size, each_column, shift, is_one_kernel):
    rig, x = by_blocks(runner, dim, size, each_column, shift), noise(*dim)
    blocks = of_blocks(x if each_column else x.abs().amax(2, True), size, 1)
    want = {
        "y": x / blocks[:, (torch.arange(dim[1]) - shift).clamp(0) // size],
        "scale": 2 * blocks,
    }
    found = {name: y.cpu() for name, y in rig.run({"x": x}).items()}
    torch.testing.assert_close(found, want, rtol=1e-6, atol=0)
    assert (rig.stage_names == ["reduce_and_map"]) == is_one_kernel


@on(*NOT_HOPPER)
def test_reductions_of_reductions_share_one_read(runner):
    rig, x = Rig(runner), noise(3, 41, 37) - 9
    graph, tensor, column = rig.graph, rig.input("x", x.shape), (3, 41, 1)
    peak = graph.reduction(tensor, reduction_mode.MAX).set_dim(column)
    e = graph.exp(tensor - peak)
    total = graph.reduction(e, reduction_mode.ADD).set_dim(column)
    rig.output("p", e / total, x.shape)
    rig.output("lse", peak + graph.log(total), column)
    rig.output("least", graph.reduction(tensor, reduction_mode.MIN), column)
    want = {"p": x.softmax(2), "lse": x.logsumexp(2, True), "least": x.amin(2, True)}
    found = {name: y.cpu() for name, y in rig.run({"x": x}).items()}
    torch.testing.assert_close(found, want, rtol=2e-6, atol=0)
    (stage,) = rig.plan.stages
    assert sum(isinstance(access, Load) for access in stage.accesses) == 1


@on(*NOT_HOPPER)
@pytest.mark.parametrize("mode", ["ADD", "MAX", "MIN", "MUL"])
def test_reductions_down_many_rows(runner, mode):
    rig, x = Rig(runner), (1 + noise(2, 300, 37) / 99).float().double()
    y = rig.graph.reduction(rig.input("x", x.shape), getattr(reduction_mode, mode))
    rig.output("y", y, (2, 1, 37))
    want = getattr(x, {"ADD": "sum", "MAX": "amax", "MIN": "amin", "MUL": "prod"}[mode])(1, True)
    torch.testing.assert_close(rig.run({"x": x})["y"].cpu(), want, rtol=1e-5, atol=0)


@on(*NOT_HOPPER)
def test_kernels_of_any_shapes_share_a_launch_four_at_a_time(runner):
    rig, dims = Rig(runner), [(3, 300), (5,), (2, 3, 130, 37), (70, 1), (2, 2), (1, 1100)]
    values = {f"x{n}": noise(*dim) for n, dim in enumerate(dims)}
    for name, x in values.items():
        rig.output(f"twice_{name}", rig.input(name, x.shape) * 2.0, x.shape)
    found = {name: y.cpu() for name, y in rig.run(values).items()}
    torch.testing.assert_close(found, {f"twice_{n}": 2 * x for n, x in values.items()}, **EXACTLY)
    assert rig.stage_names == ["pointwise"] * 2


@pytest.mark.parametrize(("size", "axis"), [(0, 0), (2**16 + 1, 0), (4, 2), (4, -3)])
def test_a_bad_block_is_reported(size, axis):
    rig = Rig()
    rig.graph.block_amax(rig.input("x", (9, 9)), size, axis).set_output(True)
    assert Code.OPTION_VALUE in {problem.code for problem in rig.graph.check("sm_90").problems}


def test_they_are_saved_and_are_not_in_cudnn():
    rig = Rig()
    graph, x = rig.graph, rig.input("x", (9, 9))
    rig.output("y", graph.coarse_exp(graph.pow2_ceil(graph.block_amax(x, 4, 0))), (3, 9))
    assert sdpa_graph.from_json(graph.to_json()).to_json() == graph.to_json()
    problems = graph.check("sm_90", rules="cudnn").problems
    assert [problem.code for problem in problems] == [Code.NOT_IN_CUDNN] * 3
