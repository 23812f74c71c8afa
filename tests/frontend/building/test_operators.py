import numpy as np
import pytest
import torch

from sdpa_graph import data_type
from sdpa_graph.frontend.pygraph import compilation_of
from tests.frontend.graphs import new_graph

X = torch.tensor([[-7.0, -2.0, 0.5], [1.5, 3.0, 6.0], [2.0, -1.0, 4.0]])
Y = torch.tensor([[2.0, -2.0, -3.0]])

EXPRESSIONS = [
    *("x + y", "1 + x", "x - y", "1 - x", "x * y", "np.float32(3) * x", "x / y", "2 / x"),
    *("x % y", "x % 3", "x % -3", "5 % x", "x ** 2", "2 ** x", "-x", "abs(x)", "y @ x"),
    *("x < y", "x <= y", "x > y", "x >= y", "1.5 < x", "~(x > y)"),
    *("(x > 0) & (y > 0)", "(x > 0) | (y > 0)", "True & (x > 0)", "False | (x > 0)"),
]


def evaluated(build):
    graph = new_graph()
    x, y = graph.tensor_like(X, "x"), graph.tensor_like(Y, "y")
    # Both inputs are used, whichever the expression leaves out.
    (x + y).set_output(True)
    build(graph, x, y).set_output(True).set_name("result")
    return graph(x=X, y=Y)["result"]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_operator_means_what_it_does_in_torch(expression):
    function = eval(f"lambda x, y: {expression}", {"np": np})
    expected = torch.as_tensor(function(X, Y)).float()
    torch.testing.assert_close(evaluated(lambda g, x, y: function(x, y)), expected)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (lambda g, x, y: g.bias(input=x, bias=y), X + Y),
        (lambda g, x, y: g.scale(input=x, scale=y), X * Y),
        (lambda g, x, y: g.sub(b=x, a=y), Y - X),
        (lambda g, x, y: g.mod(input0=x, input1=y), X.fmod(Y)),
        (lambda g, x, y: g.cmp_gt(input=x, comparison=y), (X > Y).float()),
        (lambda g, x, y: g.leaky_relu(x, 0.25), X.where(X > 0, X / 4)),
        (lambda g, x, y: g.leaky_relu_backward(y, x, 0.25), Y.where(X > 0, Y / 4)),
        (lambda g, x, y: g.relu(x, None, 1.0, 3.0), X.clamp(1, 3)),
        (lambda g, x, y: g.binary_select(x, 9.0, mask=y > 0), X.where(Y > 0, 9.0)),
    ],
)
def test_methods_take_their_operands_in_cudnn_roles(build, expected):
    torch.testing.assert_close(evaluated(build), expected)


def test_a_number_becomes_a_constant_that_needs_no_buffer():
    graph = new_graph()
    x = graph.tensor([4])
    graph.exp((x + 1) * 2**40 * 0.5, name="last").set_output(True)
    declared = compilation_of(graph).declared
    constants = [(t.dim, t.data_type, t.value) for t in declared.tensors if t.value is not None]
    assert constants == [
        ((1,), data_type.INT32, 1),
        ((1,), data_type.INT64, 2**40),
        ((1,), data_type.FLOAT, 0.5),
    ]
    assert declared.inputs == (0,)
    assert [node.name for node in declared.nodes] == ["add.0", "mul.1", "mul.2", "last"]
