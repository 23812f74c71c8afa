"""A graph that validates for a target compiles for it, within its shared memory, with no GPU."""

from functools import reduce
from itertools import product
from random import Random

import pytest
import torch
from hypothesis import settings

import sdpa_graph as sg
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes.dtypes import FP8, INTEGERS, SUPPORTED
from sdpa_graph.nodes.operations import BITWISE, PointwiseMode
from sdpa_graph.nodes.targets import TARGETS
from tests.frontend.graphs import new_graph
from tests.fuzz.random_attention import random_variant
from tests.fuzz.random_primitives import RandomGraph
from tests.support import variants
from tests.support.cases import rig_of
from tests.support.runners import REFERENCE
from tests.support.sweeps import slow, sweep

pytestmark = [pytest.mark.offline, pytest.mark.filterwarnings("error:.*portable")]

every_target = pytest.mark.parametrize("target", sweep(TARGETS, quick=["sm_90", "gfx942"]))

KINDS = {
    "forward": lambda random: rig_of(variants.add_forward, random_variant(random)).graph,
    "backward": lambda random: rig_of(variants.add_backward, random_variant(random)).graph,
    "primitives": lambda random: RandomGraph(random, REFERENCE).g,
}
QUICK = [("sm_90", "forward"), ("gfx942", "forward"), ("sm_86", "primitives")]


def assert_compiles(graph, target):
    plan = compilation_of(sg.from_json(graph.to_json(), target=target, backend="triton")).plan
    binaries = plan.compile()
    assert binaries
    for binary in binaries:
        assert binary.image.startswith(b"\x7fELF")
        assert target in binary.assembly
        assert binary.shared_bytes <= TARGETS[target].shared_memory


@pytest.mark.parametrize(
    ("target", "kind"),
    [x if x in QUICK else slow(*x) for x in product(TARGETS, KINDS)],
)
@pytest.mark.parametrize("draw", range(settings().max_examples // 4))
def test_a_drawn_graph(target, kind, draw):
    random = Random(f"{target} {kind} {draw}")
    graphs = (KINDS[kind](random) for _ in range(20))
    assert_compiles(next(graph for graph in graphs if graph.check(target)), target)


@every_target
def test_every_operation_and_conversion(target):
    graph = new_graph()
    x = graph.tensor((1, 2))
    integers = [graph.tensor((1, 2), data_type=dtype) for dtype in INTEGERS]
    results = [
        getattr(graph, mode.method)(*[operand] * len(mode.ports))
        for mode in PointwiseMode
        for operand in (integers if mode in BITWISE else [x])
    ]
    for source in SUPPORTED:
        typed = graph.tensor((1, 2), data_type=source)
        results += [graph.identity(typed).set_data_type(result) for result in SUPPORTED]
    total = reduce(graph.add, results)  # so that few kernels hold them all
    for result in SUPPORTED:
        graph.identity(total).set_data_type(result).set_output(True)
    assert_compiles(graph, target)


@pytest.mark.parametrize("target", [name for name, each in TARGETS.items() if each.has_fp8])
def test_a_product_of_the_two_fp8_types(target):
    graph = new_graph()
    graph.matmul(*(graph.tensor((40, 40), data_type=dtype) for dtype in FP8)).set_output(True)
    assert_compiles(graph, target)


def test_fp8_means_the_same_bits_on_gfx942_which_has_other_types_of_its_own():
    graph = new_graph(sg.data_type.FP8_E4M3, target="gfx942", backend="triton")
    graph.matmul(graph.tensor((64, 64)), graph.tensor((64, 64))).set_output(True)
    (binary,) = compilation_of(graph).plan.compile()
    matmuls = [line for line in binary.assembly.splitlines() if "v_mfma" in line]
    assert matmuls
    assert not any("fp8" in line or "bf8" in line for line in matmuls)
    assert "FP8 is converted to fp16" in graph.explain()
    with pytest.raises(
        sg.cudnnGraphNotSupportedError, match=r"convert it to torch\.float8_e4m3fn$"
    ):
        graph.tensor((1,), data_type=torch.float8_e4m3fnuz)
