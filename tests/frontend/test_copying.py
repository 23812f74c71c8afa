"""A copy of a graph runs as the original does, and shares nothing that can change."""

import copy
import pickle

import pytest
import torch

import sdpa_graph as sg
from tests.frontend.graphs import attention, doubling

X = torch.arange(32.0).view(4, 8)


@pytest.mark.parametrize(
    "backend", ["reference", "interpreter", pytest.param("triton", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    "copied",
    [copy.copy, copy.deepcopy, lambda graph: pickle.loads(pickle.dumps(graph))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_a_graph_that_has_run_can_be_copied(backend, copied):
    graph, _, y = doubling(backend=backend)
    x = X.to("cuda" if backend == "triton" else "cpu")
    result = graph(x=x)["y"]
    graph.execute({0: x, 7: result}, None, None, [0], [[2, 8]], [[8, 1]])
    other = copied(graph)
    y.set_stride([1, 4])
    other.execute({0: x + 1, 7: result}, None)
    assert torch.equal(result, 2 * x + 2)
    assert other(x=x)["y"].stride() == (8, 1)


def test_tensors_that_are_copied_with_their_graph_belong_to_the_copy():
    graph, x, _ = doubling(backend="interpreter")
    graph(x=X)
    other_x, other = copy.deepcopy((x, graph))
    other_x.set_name("z")
    assert torch.equal(other(z=X)["y"], graph(x=X)["y"])


def test_a_copy_of_an_expanded_graph_saves_alike():
    graph = sg.from_json(attention()[0].to_json(expanded=True), backend="reference")
    graph.build()
    assert pickle.loads(pickle.dumps(graph)).to_json() == graph.to_json()


def test_the_copy_of_a_tensor_is_that_tensor():
    tensor = sg.pygraph().tensor((2, 2))
    assert copy.copy(tensor) is tensor
