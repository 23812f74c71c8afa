"""FP4 data and FP8_E4M3 scales, which make NVFP4, give what a search of all their values does."""

import math

import pytest
import torch

import sdpa_graph as sg
from tests.block_scales import oracle
from tests.block_scales.cases import E4M3, E8M0, FP4, TILED
from tests.block_scales.test_quantize import assert_same
from tests.frontend.graphs import new_graph
from tests.support.memory import Guarded
from tests.support.runners import NOT_HOPPER, on

# By code: a sign, two bits of exponent with a bias of 1, and one of mantissa.
NUMBERS = torch.tensor(
    [s * (m / 2 + (e > 0)) * 2 ** max(e - 1, 0) for s in (1, -1) for e in range(4) for m in (0, 1)]
).double()
E4M3_SCALES = torch.arange(127).byte().view(E4M3).double()
SCALES = {E4M3: E4M3_SCALES, E8M0: oracle.scale_values(torch.arange(255))}


def numbers_in(pairs, axis=-1):
    pairs = pairs.cpu().view(torch.uint8).movedim(axis, -1).long()
    return NUMBERS[torch.stack([pairs % 16, pairs // 16], -1).flatten(-2)].movedim(-1, axis)


def rounded(x):
    """Of equally near numbers, `argmin` takes the first. NaN becomes 0."""
    even_first = torch.cat([NUMBERS[::2], NUMBERS[1::2]])
    return even_first[(x.nan_to_num(0.0).clamp(-6, 6)[..., None] - even_first).abs().argmin(-1)]


def quantized(x, limit, scale_type, axis, block):
    """The numbers before they are rounded, and the scales."""
    amax, choices = oracle.block_amax(x, axis, block), SCALES[scale_type]
    too_small = (amax[..., None] > limit * choices[:-1]).sum(-1)
    scales = torch.where(amax.isnan(), math.nan, choices[too_small])
    divisors = oracle.spread(scales.masked_fill(scales == 0, 1.0), x.shape, block, axis)
    return x.double() / divisors, scales


def quantize(runner, x, y_type, scale_type, axis=-1, block=16, transpose=False):
    graph, x = new_graph(backend=runner.backend), x.to(runner.device)
    y, scale = graph.block_scale_quantize(graph.tensor_like(x, "x"), block, axis, transpose)
    y.set_output(True).set_name("y").set_data_type(y_type)
    scale.set_output(True).set_name("scale").set_data_type(scale_type)
    runner.build(graph)
    results = graph(x=x)
    return results["y"], results["scale"].cpu().double()


def noise(*dim):
    return torch.randn(dim, generator=torch.Generator().manual_seed(0))


@on(*NOT_HOPPER)
@pytest.mark.parametrize("scale_type", SCALES, ids=str)
@pytest.mark.parametrize(("axis", "transpose"), [(2, False), (1, False), (1, True)])
def test_quantize(runner, scale_type, axis, transpose):
    x = noise(2, 38, 22) * 2.0 ** torch.arange(-11, 11)
    y, scales = quantize(runner, x, FP4, scale_type, axis, transpose=transpose)
    exact, wanted = quantized(x, 6, scale_type, axis, 16)
    assert_same(scales, wanted)
    assert_same(numbers_in(y, axis if transpose else 2), rounded(exact))


@on(*NOT_HOPPER)
@pytest.mark.parametrize(("y_type", "limit"), [(FP4, 6), (E4M3, 448)], ids=str)
def test_an_e4m3_scale_rounds_up_from_every_value(runner, y_type, limit):
    edges = limit * E4M3_SCALES.float()
    near = [edges[1:].nextafter(torch.tensor(towards)) for towards in (0.0, math.inf)]
    amaxes = torch.cat([edges, *near, torch.tensor([1e-30, 1e30, math.inf, math.nan])])
    x = amaxes[:, None] * torch.tensor([0.3, -1.0])
    y, scales = quantize(runner, x, y_type, E4M3)
    exact, wanted = quantized(x, limit, E4M3, -1, 16)
    assert_same(scales, wanted)
    if y_type is FP4:
        assert_same(numbers_in(y), rounded(exact))
    else:
        assert_same(y.double(), exact.clamp(-limit, limit).to(E4M3))


@on(*NOT_HOPPER)
def test_ties_go_to_even_under_every_scale(runner):
    ties = (NUMBERS[:7] + NUMBERS[1:8]) / 2
    exact = (E4M3_SCALES[1:, None] * torch.cat([ties, -ties, NUMBERS[[7, 15]]])).float()
    x = torch.cat([exact, *(exact.nextafter(exact * factor) for factor in (0, 2))])
    x[:, -2:] = exact[:, -2:].repeat(3, 1)  # which keep the scale
    y, _ = quantize(runner, x, FP4, E4M3)
    assert_same(numbers_in(y), rounded(quantized(x, 6, E4M3, -1, 16)[0]))


@on(*NOT_HOPPER)
def test_every_byte_of_two_matrices_is_multiplied_at_any_size(runner):
    """Both have their pairs along the summed axis, as cuDNN's block-scaled matmul has them."""
    graph, (k, n) = new_graph(backend=runner.backend), (64, 8)
    a, b = graph.tensor((2, k), data_type=FP4), graph.tensor((k, n), (1, k), FP4)
    tiled = {"data_type": E4M3, "reordering_type": TILED}
    a_scale, b_scale = graph.tensor((128, 4), **tiled), graph.tensor((4, 128), (1, 4), **tiled)
    left = graph.block_scale_dequantize(a, a_scale, [1, 16])
    c = (left @ graph.block_scale_dequantize(b, b_scale, [16, 1])).set_output(True)
    runner.build(graph)

    every_byte = torch.arange(256).byte().view(n, k // 2)
    scales = (torch.arange(4 * n).view(n, 4) % 7 / 4).to(E4M3)
    exact = numbers_in(every_byte) * oracle.spread(scales.double(), (n, k), 16, -1)
    stored = oracle.tiled(scales.view(torch.uint8)).to(runner.device)
    for m in (2, 5, 7):
        overrides = {
            "override_uids": [a.get_uid(), c.get_uid()],
            "override_shapes": [(m, k), (m, n)],
            "override_strides": [(k, 1), (n, 1)],
        }
        result = Guarded((m, n), (n, 1), torch.float32, runner.device)
        rows, columns = (x.to(runner.device, copy=True) for x in (every_byte[:m], every_byte))
        workspace = rows.new_empty(graph.get_workspace_size(**overrides))
        pack = {a: rows, b: columns, a_scale: stored, b_scale: stored, c: result.tensor}
        graph.execute(pack, workspace, **overrides)
        assert_same(result.read(), exact[:m] @ exact.T)
        assert result.is_intact()


def test_a_buffer_has_half_a_byte_for_each_element():
    graph = new_graph()
    y, scale = graph.block_scale_quantize(x := graph.tensor((2, 32)), 16)
    y.set_output(True).set_data_type(FP4)
    scale.set_output(True)
    graph.build()
    memory = torch.zeros(48, dtype=torch.uint8)
    pack = {x: torch.full((2, 32), 6.0), y: memory[:32], scale: memory[32:]}
    graph.execute(pack, None)
    assert memory.tolist() == [0x77] * 32 + [127] * 4 + [0] * 12
    with pytest.raises(ValueError, match=r"has 31 bytes, but .* spans 32"):
        graph.execute(pack | {y: memory[:31].clone()}, None)


def test_the_wrapper_takes_and_gives_torch_s_pairs():
    pairs = torch.tensor([[0x71, 0x2F, 0x7A], [0xF0, 0x47, 0x57]]).byte().view(FP4).T
    ports = {"inputs": ["d::input", "d::descale"], "outputs": ["q::Y"]}
    with sg.Graph(
        handle="auto", backend="reference", intermediate_data_type=torch.float32, **ports
    ) as graph:
        wide = graph.block_scale_dequantize(pairs, torch.ones(1, 2), [6, 1], name="d")
        y, _ = graph.block_scale_quantize(wide, 2, axis=0, transpose=True, name="q")
        y.set_output(True).set_data_type(FP4)
    result = graph(pairs, torch.ones(1, 2))
    assert result.dtype is FP4
    assert torch.equal(result.view(torch.uint8), pairs.view(torch.uint8))
