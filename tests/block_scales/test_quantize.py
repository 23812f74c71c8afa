"""Quantising and dequantising give the oracle's very bits."""

import math

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.nodes.targets import TARGETS
from tests.block_scales import cases, oracle
from tests.block_scales.cases import E4M3, E5M2, E8M0, TILED
from tests.frontend.graphs import new_graph
from tests.fuzz.test_targets import assert_compiles
from tests.support.memory import DENSE, Layout
from tests.support.rig import Rig
from tests.support.runners import NOT_HOPPER, cases_on, on
from tests.support.sweeps import sweep

# dim, axis, block, whether the scales are tiled
SHAPES = {
    "rows": ((3, 5, 70), -1, 32, False),
    "batch": ((37, 2, 3), 0, 16, False),
    "short": ((20,), -1, 32, False),
    "tiled_rows": ((2, 131, 150), -1, 32, True),
    "tiled_columns": ((2, 1, 150, 131), -2, 32, True),
}


def random(dim):
    generator = torch.Generator().manual_seed(0)
    sizes = 2.0 ** torch.randint(-20, 20, (*dim[:-1], 1), generator=generator)
    return torch.randn(dim, generator=generator) * sizes


def assert_same(got, want):
    torch.testing.assert_close(got.cpu(), want.double(), rtol=0, atol=0, equal_nan=True)


def assert_quantizes(runner, x, dtype, axis=-1, block=32, is_tiled=False):
    data, scales = oracle.quantize(x, dtype, axis, block)
    scales = oracle.tiled(scales, axis, padding=0) if is_tiled else scales
    rig = Rig(runner)
    y, scale = rig.graph.block_scale_quantize(rig.input("x", x.shape, x.dtype), block, axis)
    if is_tiled:
        scale.set_reordering_type(TILED)
    assert scale.get_dim() == list(scales.shape)
    rig.output("y", y, x.shape, dtype)
    rig.output("scale", scale, scales.shape, E8M0)
    got = rig.run({"x": x})
    assert_same(got["scale"], oracle.scale_values(scales))
    assert_same(got["y"], data)


@cases_on((NOT_HOPPER, SHAPES))
def test_quantize(runner, case):
    dim, *options = SHAPES[case]
    assert_quantizes(runner, random(dim).bfloat16(), E4M3, *options)


@on(*NOT_HOPPER)
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_the_scale_rounds_up_at_every_exponent(runner, dtype):
    edges = (torch.finfo(dtype).max * 2.0 ** torch.arange(-135.0, 125).double()).float()
    near = [edges.nextafter(torch.tensor(towards)) for towards in (0.0, math.inf)]
    special = torch.tensor([0.0, 1e-45, 1e-39, torch.finfo().max, math.inf, math.nan])
    amaxes = torch.cat([edges, *near, 0.7 * edges, 0.71 * edges, special])
    x = amaxes[:, None] * torch.tensor([0.3, -1.0, 0.01, 0.0])
    x[:, 3] = amaxes.clamp(max=1).nan_to_num(1.0)  # a number beside infinity and NaN
    assert_quantizes(runner, x, dtype, block=4)


@cases_on((NOT_HOPPER, SHAPES))
def test_dequantize(runner, case):
    dim, axis, block, is_tiled = SHAPES[case]
    data, scales = oracle.quantize(random(dim), E5M2, axis, block)
    stored = oracle.tiled(scales, axis) if is_tiled else scales
    rig = Rig(runner)
    descale = rig.input("descale", stored.shape, E8M0)
    if is_tiled:  # cuDNN's scripts declare either order of strides for the same bytes
        *outer, rows, _ = stored.shape
        descale.set_reordering_type(TILED).set_stride(
            [*descale.get_stride()[: len(outer)], 1, rows]
        )
    sizes = [block] + [1] * (len(dim) - 1 - axis % len(dim))
    rig.output(
        "y", rig.graph.block_scale_dequantize(rig.input("x", dim, E5M2), descale, sizes), dim
    )
    got = rig.run({"x": data, "descale": stored.view(E8M0)})
    assert_same(got["y"], oracle.dequantize(data, scales, axis, block))


@on(*NOT_HOPPER)
def test_every_scale_is_exact(runner):
    scales = torch.arange(256).byte().view(-1, 1)
    data = torch.tensor([1.0, -1.75, 0.0, 448.0]).expand(256, 4).to(E4M3)
    rig = Rig(runner)
    x, descale = rig.input("x", data.shape, E4M3), rig.input("descale", scales.shape, E8M0)
    rig.output("y", rig.graph.block_scale_dequantize(x, descale, [4]), data.shape)
    got = rig.run({"x": data, "descale": scales.view(E8M0)})
    assert_same(got["y"], oracle.dequantize(data, scales, block=4).float())


@on(*NOT_HOPPER)
@pytest.mark.parametrize(("dtype", "layout"), [(torch.float32, Layout((0, 2, 1))), (E4M3, DENSE)])
def test_square_blocks_with_signed_scales_feed_a_matmul(runner, dtype, layout):
    generator = torch.Generator().manual_seed(0)
    data = torch.randint(-4, 5, (2, 20, 35), generator=generator).to(E4M3)
    scales = torch.randint(-7, 8, (2, 3, 3), generator=generator) / 4
    rig = Rig(runner)
    x, descale = rig.input("x", data.shape, E4M3), rig.input("descale", (2, 3, 3), dtype, layout)
    a = rig.graph.block_scale_dequantize(x, descale, [8, 16], is_negative_scale=True)
    rig.output("y", a @ rig.graph.transpose(a, (0, 2, 1)), (2, 20, 20))
    exact = data.double() * torch.kron(scales, torch.ones(1, 8, 16))[:, :20, :35]
    assert_same(rig.run({"x": data, "descale": scales})["y"], exact @ exact.mT)


@pytest.mark.parametrize(
    ("stride", "transpose", "y_stride", "scale_stride"),
    [
        ([6144, 96, 1], False, [6144, 96, 1], [192, 96, 1]),
        ([6144, 96, 1], True, [64, 1, 128], [2, 1, 4]),
        ([100, 200, 1], False, [100, 200, 1], [96, 192, 1]),
        ([0, 96, 1], False, [6144, 96, 1], [192, 96, 1]),
    ],
)
def test_results_take_cudnn_s_layouts(stride, transpose, y_stride, scale_stride):
    graph = new_graph()
    y, scale = graph.block_scale_quantize(graph.tensor((2, 64, 96), stride), 32, 1, transpose)
    y.set_output(True).set_data_type(E4M3)
    graph.validate()
    assert (y.get_stride(), scale.get_stride()) == (y_stride, scale_stride)
    assert (scale.get_dim(), scale.get_data_type()) == ([2, 2, 96], sg.data_type.FP8_E8M0)


@pytest.mark.offline
@pytest.mark.parametrize("target", sweep(TARGETS, quick=["sm_80", "sm_90"]))
@pytest.mark.parametrize("is_nvfp4", [False, True])
def test_both_nodes_compile(target, is_nvfp4):
    assert_compiles(cases.requantizing(is_tiled=True, is_nvfp4=is_nvfp4), target)
