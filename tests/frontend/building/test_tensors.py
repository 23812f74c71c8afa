import enum

import numpy as np
import pytest
import torch

import sdpa_graph as sg
from sdpa_graph import data_type
from tests.frontend.graphs import attention, doubling, new_graph


def layout(tensor):
    return tensor.get_dim(), tensor.get_stride(), tensor.get_data_type()


def test_setters_chain_and_getters_read_them_back():
    x = new_graph().tensor([1])
    same = x.set_name("x").set_dim([2, 3]).set_stride([1, 2]).set_data_type(torch.float16)
    same = same.set_uid(0).set_alignment(4).set_is_virtual(True).set_is_pass_by_value(True)
    assert same.set_reordering_type(sg.tensor_reordering.NONE).set_ragged_offset(None) is x
    assert layout(x) == ([2, 3], [1, 2], data_type.HALF)
    assert (x.get_name(), x.get_uid(), x.get_alignment()) == ("x", 0, 4)
    assert (x.get_is_virtual(), x.get_is_pass_by_value()) == (True, True)
    assert not x.set_output(True).get_is_virtual()


def test_torch_sizes_and_enum_uids_are_accepted():
    uids = enum.IntEnum("uids", {"X": 5})
    x = new_graph().tensor(torch.Size([2, 3]), np.array([3, 1]), torch.bfloat16, uid=uids.X)
    assert (*layout(x), x.get_uid()) == ([2, 3], [3, 1], data_type.BFLOAT16, 5)


def test_dims_are_inferred_at_once_and_types_and_uids_by_validate():
    graph, tensors = attention()
    assert layout(tensors["Stats"]) == ([2, 4, 16, 1], [64, 16, 1, 1], data_type.NOT_SET)
    assert tensors["O"].get_uid() == -1
    graph.validate()
    assert tensors["O"].get_data_type() is data_type.BFLOAT16
    assert tensors["Stats"].get_data_type() is data_type.FLOAT
    for tensor in tensors.values():
        assert graph.query_tensor_attributes_of_uid(tensor.get_uid()) is tensor
    with pytest.raises(ValueError, match="no tensor with uid 99"):
        graph.query_tensor_attributes_of_uid(99)


def test_an_input_can_be_changed_after_its_node_is_made():
    graph, x, y = doubling()
    assert y.get_dim() == [4, 8]
    x.set_dim([3, 5])
    assert y.get_dim() == [3, 5]
    assert graph.check().ok


@pytest.mark.parametrize(
    ("template", "expected", "by_value"),
    [
        (torch.empty(2, 3).T, ([3, 2], [1, 3], data_type.FLOAT), False),
        (torch.empty(2, dtype=torch.float8_e5m2), ([2], [1], data_type.FP8_E5M2), False),
        (torch.empty(1, 1), ([1, 1], [1, 1], data_type.FLOAT), True),
        (torch.tensor(3), ([1], [1], data_type.INT64), True),
        (torch.empty(1, device="meta"), ([1], [1], data_type.FLOAT), False),
        (np.zeros((2, 6), np.float16)[:, ::2], ([2, 3], [6, 2], data_type.HALF), False),
        (np.zeros(1, np.int32), ([1], [1], data_type.INT32), True),
    ],
)
def test_tensor_like(template, expected, by_value):
    x = new_graph().tensor_like(template)
    assert (layout(x), x.get_is_pass_by_value()) == (expected, by_value)


def test_tensor_like_carries_a_result_into_another_graph():
    _, tensors = attention()
    graph = new_graph()
    with pytest.raises(ValueError, match="input belongs to another graph"):
        graph.exp(tensors["O"])
    o = graph.tensor_like(tensors["O"], name="o")
    assert layout(o) == ([2, 4, 16, 64], [4096, 1024, 64, 1], data_type.BFLOAT16)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda g, x: g.tensor([2.0]), "each entry of dim must be an integer, not 2.0"),
        (lambda g, x: g.tensor(torch.ones(2, 2)), "each entry of dim must be .* a torch.Tensor"),
        (lambda g, x: x.set_uid(np.ones(2, int)), "uid must be an integer, not a numpy.ndarray"),
        (lambda g, x: x.set_output(np.ones(2, bool)), "is_output must be True or False"),
        (lambda g, x: g.sdpa(x, x, x, use_causal_mask=torch.eye(4)), "use_causal_mask must be"),
        (lambda g, x: g.tensor([1], ragged_offset_multiplier=np.ones(2)), "multiplier must be"),
        (lambda g, x: g.tensor(4), "dim must be a sequence"),
        (lambda g, x: x.set_data_type("half"), "data_type must be"),
        (lambda g, x: x.set_name(None), "name must be a string"),
        (lambda g, x: g.tensor_like([1, 2]), "template must be .* not a list"),
        (lambda g, x: g.add(x, torch.ones(2)), "b must be .*tensor_like, not a torch.Tensor"),
        (lambda g, x: g.reduction(x, "max"), "mode must be one of reduction_mode.ADD"),
        (lambda g, x: g.slice(x, [0]), "must be a slice"),
        (lambda g, x: g.leaky_relu(x, None), "negative_slope must be a number"),
        (lambda g, x: 0 < x < 1, "no truth value"),
    ],
)
def test_a_wrong_type_is_named(misuse, message):
    graph, x, _ = doubling()
    with pytest.raises(TypeError, match=message):
        misuse(graph, x)


@pytest.mark.parametrize(
    ("argument", "use"),
    [
        ("reordering_type", lambda g, x: x.set_reordering_type(sg.tensor_reordering.F16x16)),
        (
            "reordering_type",
            lambda g, x: g.tensor([1], reordering_type=sg.tensor_reordering.F16x16),
        ),
        ("torch.complex64", lambda g, x: x.set_data_type(torch.complex64)),
        ("padding", lambda g, x: g.matmul(x, x, padding=1.0)),
    ],
)
def test_an_unsupported_argument_is_refused_by_name(argument, use):
    graph, x, _ = doubling()
    with pytest.raises(sg.cudnnGraphNotSupportedError, match=argument):
        use(graph, x)


def test_tensors_compare_and_hash_by_identity():
    graph = new_graph()
    a, b = graph.tensor([1]), graph.tensor([1])
    assert (a == b, a != b, len({a, b, a})) == (False, True, 2)


def test_enums_print_and_chain_as_in_cudnn():
    assert str(sg.diagonal_alignment.TOP_LEFT) == "diagonal_alignment.TOP_LEFT"
    assert sg.heur_mode.A.FALLBACK is sg.heur_mode.FALLBACK
