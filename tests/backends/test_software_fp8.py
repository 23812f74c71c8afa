"""A target without FP8 holds it as bytes, and converts them to the very bits that torch does."""

import pytest
import torch

import sdpa_graph
from sdpa_graph import data_type, reduction_mode
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.frontend.pygraph import compilation_of
from tests.frontend.graphs import new_graph
from tests.fuzz.test_targets import assert_compiles
from tests.support.cases import E4M3, E5M2
from tests.support.rig import Rig
from tests.support.runners import INTERPRETER, REFERENCE

TARGET = "sm_80"
both_types = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)


def converted(x, dtype):
    rig = Rig(INTERPRETER, target=TARGET)
    rig.output("y", rig.graph.identity(rig.input("x", x.shape, x.dtype)), x.shape, dtype)
    rig.run({"x": x})
    (stage,) = compilation_of(rig.graph).plan.kernels.stages
    assert "_fp8_e" in emit(stage).text
    return rig.buffer("y")


def assert_same_bits(got, want):
    """A NaN may have any."""
    is_nan = want.float().isnan()
    assert torch.equal(got.float().isnan(), is_nan)
    assert torch.equal(got[~is_nan].view(torch.uint8), want[~is_nan].view(torch.uint8))


@both_types
def test_every_byte_widens(dtype):
    x = torch.arange(256).byte().view(dtype)
    assert_same_bits(converted(x, torch.float32), x.float())


@both_types
def test_floats_round_to_even_and_saturate(dtype):
    """Every tie has 19 low bits of zero, so these are all of them, with both neighbours."""
    bits = (torch.arange(2**13) << 19)[:, None] + torch.tensor([-1, 0, 1, 2**18])
    x, limit = bits.int().view(torch.float32), torch.finfo(dtype).max
    assert_same_bits(converted(x, dtype), x.clamp(-limit, limit).to(dtype))


def with_fp8_cache(rig, q, k, v):
    one = rig.graph.tensor_scalar(1.0)
    return rig.graph.sdpa_fp8(q, k, v, *[one] * 6, generate_stats=False)[0]


def with_coarse_weights(rig, q, k, v):
    """A target with FP8 would multiply these weights by V in e4m3."""
    graph = rig.graph

    def of_rows(x, mode):
        return graph.reduction(x, mode=mode).set_dim((1, 2, 3, 1))

    s = q @ graph.transpose(graph.identity(k).set_data_type(data_type.BFLOAT16), (0, 1, 3, 2))
    e = graph.coarse_exp(s - of_rows(s, reduction_mode.MAX))
    return (e @ graph.identity(v)) / of_rows(e, reduction_mode.ADD)


def attending(attend, runner):
    generator = torch.Generator().manual_seed(0)
    rig, values = Rig(runner, target=TARGET), {}
    for port, rows, dtype in (("q", 3, torch.bfloat16), ("k", 50, E4M3), ("v", 50, E4M3)):
        values[port] = (torch.randn(1, 2, rows, 32, generator=generator) / 2).to(dtype)
    operands = (rig.input(port, x.shape, x.dtype) for port, x in values.items())
    rig.output("o", attend(rig, *operands), (1, 2, 3, 32))
    return rig, values


@pytest.mark.parametrize("attend", [with_fp8_cache, with_coarse_weights])
def test_attention_widens_fp8_operands(attend):
    rig, values = attending(attend, INTERPRETER)
    q, k, v = (x.double() for x in values.values())
    exact = (q @ k.mT).softmax(-1) @ v
    by_primitives = attending(attend, REFERENCE)[0].run(values)["o"]
    assert (rig.run(values)["o"] - exact).abs().max() <= 2 * (by_primitives - exact).abs().max()


@pytest.mark.offline
@pytest.mark.parametrize("attend", [with_fp8_cache, with_coarse_weights])
def test_such_attention_compiles(attend):
    assert_compiles(attending(attend, REFERENCE)[0].graph, TARGET)


@pytest.mark.parametrize(
    ("other", "codes"), [(data_type.FP8_E5M2, ["target"]), (data_type.HALF, [])]
)
def test_only_a_product_of_two_fp8_matrices_is_refused(other, codes):
    graph = new_graph(data_type.FP8_E4M3)
    graph.matmul(graph.tensor((8, 8)), graph.tensor((8, 8), data_type=other)).set_output(True)
    assert [problem.code for problem in graph.check(TARGET).problems] == codes


@pytest.mark.parametrize("scaling", ["block", "current"])
def test_8_bit_attention_is_refused_with_advice_that_a_module_s_user_can_follow(scaling):
    x = torch.empty(1, 2, 128, 64, dtype=torch.bfloat16, device="meta")
    with sdpa_graph.record(TARGET) as graphs:
        sdpa_graph.Fp8Attention(scaling, device="meta")(x, x, x)
    (problem,) = (problem for graph in graphs for problem in graph.check(TARGET).problems)
    assert "attention in place of Fp8Attention" in problem.fix
