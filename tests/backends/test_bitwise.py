"""The graph's bitwise nodes give torch's bits, for every count of a shift."""

import pytest
import torch

import sdpa_graph
from sdpa_graph.nodes.operations import BITWISE
from tests.support.rig import Rig
from tests.support.runners import NOT_HOPPER, on

METHODS = sorted(mode.method for mode in BITWISE)


def applied(owner, method, a, b):
    return getattr(owner, method)(*((a,) if method == "bitwise_not" else (a, b)))


@on(*NOT_HOPPER)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_each_op_is_torch_s(runner, dtype):
    a = torch.tensor([-(2**31), -77, -1, 0, 1, 5, 2**31 - 1], dtype=dtype).view(-1, 1)
    b = torch.tensor([-(2**31), -1, 0, 1, 20, 31, 32, 33, 63, 64, 2**31 - 1], dtype=dtype)
    rig = Rig(runner)
    x, y = rig.input("a", a.shape, dtype), rig.input("b", b.shape, dtype)
    wanted = {method: applied(torch, method, a, b) for method in METHODS}
    for method, want in wanted.items():
        rig.output(method, applied(rig.graph, method, x, y), want.shape, dtype)
    for method, got in rig.run({"a": a, "b": b}).items():
        assert torch.equal(got.cpu().double(), wanted[method].double()), method


def graph_of(method, dtype):
    graph = sdpa_graph.pygraph(io_data_type=torch.float32)
    x = graph.tensor((4, 8), data_type=dtype)
    applied(graph, method, x, 3).set_output(True)
    return graph


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("expanded", [False, True])
def test_they_are_saved(method, expanded):
    text = graph_of(method, torch.int64).to_json(expanded=expanded)
    loaded = sdpa_graph.from_json(text)
    loaded.validate()
    assert loaded.to_json() == text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bool], ids=str)
def test_only_integers_have_bits(dtype):
    with pytest.raises(ValueError, match="but bitwise_xor takes integers"):
        graph_of("bitwise_xor", dtype).validate()
