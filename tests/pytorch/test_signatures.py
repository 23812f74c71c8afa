"""The spelled-out signatures agree with each other, and with the one declaration of the options."""

import inspect
import pickle
import pydoc
import typing

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.nodes.attention import Sdpa, SdpaBackward
from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls import options
from sdpa_graph.pytorch.calls.arguments import prepare
from tests.pytorch.support import randn

PARAMETERS = inspect.signature(sg.attention).parameters


@pytest.mark.parametrize(
    ("method", "left_out"),
    [(sg.Fp8Attention.forward, {"backend"}), (sg.ContextParallel.attention, set())],
)
def test_each_method_has_the_parameters_of_attention(method, left_out):
    _self, *own = inspect.signature(method).parameters.values()
    assert own == [x for name, x in PARAMETERS.items() if name not in left_out]


def test_each_declared_option_is_a_parameter_and_each_parameter_is_read():
    class Watched(dict):
        def __getitem__(self, name):
            read.add(name)
            return super().__getitem__(name)

    read = set()
    prepare(Watched(signatures.bind(signatures.attention, tuple(randn(3, 1, 1, 4, 8)), {})))
    assert read == set(PARAMETERS)
    assert {*options.ARGUMENT_OF.values(), *options.SCALAR_OPTIONS} <= read


def test_each_declared_port_and_field_is_one_of_the_nodes():
    for option in options.SCORE_OPTIONS:
        assert option.port in set(Sdpa.OPTIONAL_INPUTS) & set(SdpaBackward.OPTIONAL_INPUTS)
        assert option.gradient_port in (*SdpaBackward.OPTIONAL_OUTPUTS, options.CAPTURED, "")
    for field in filter(None, (x.node_field for x in options.SCALAR_OPTIONS.values())):
        assert hasattr(Sdpa, field) or hasattr(SdpaBackward, field)


@pytest.mark.parametrize(
    "function", [sg.attention, sg.Fp8Attention.forward, sg.ContextParallel.attention]
)
def test_help_shows_every_parameter(function):
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert "sinks: torch.Tensor | None = None" in text
    assert "kwargs" not in text
    assert typing.get_type_hints(function)["sinks"] == torch.Tensor | None
    assert pickle.loads(pickle.dumps(function)) is function


@pytest.mark.parametrize(
    ("count", "keywords", "message"),
    [
        (2, {}, "missing 1 required positional argument: 'value'"),
        (3, {"causal": True}, "got an unexpected keyword argument 'causal'"),
        (3, {"key": None}, "got multiple values for argument 'key'"),
        (9, {}, r"takes from \d to \d positional arguments"),
    ],
)
def test_a_call_that_does_not_fit_is_refused_in_python_s_words(count, keywords, message):
    given = [*randn(3, 1, 1, 4, 8), None, 0.0, False, None, False, None]
    for name, function in (
        ("attention", sg.attention),
        ("Fp8Attention.forward", sg.Fp8Attention()),
    ):
        function(*given[:3])
        with pytest.raises(TypeError, match=rf"^{name}\(\) {message}"):
            function(*given[:count], **keywords)


@pytest.mark.parametrize("strict", [False, True])
def test_export_knows_a_module_s_arguments_by_name(strict):
    q, k, v = (randn(2, 1, 4, 8, requires_grad=False) for _ in "qkv")
    layer, rows = sg.Fp8Attention().eval(), {2: torch.export.Dim("rows", min=2)}
    shapes = {"query": rows, "key": rows, "value": rows}
    program = torch.export.export(layer, (q, k), {"value": v}, dynamic_shapes=shapes, strict=strict)
    q, k, v = (randn(2, 1, 7, 8, requires_grad=False) for _ in "qkv")
    assert torch.equal(program.module()(q, k, value=v), layer(q, k, v))


def test_a_default_is_no_symbol_of_a_dynamic_trace():
    def backend(module, _inputs):
        targets.extend(str(node.target) for node in module.graph.nodes)
        return module

    targets = []
    torch._dynamo.reset()
    torch.compile(sg.attention, backend=backend, dynamic=True, fullgraph=True)(
        *randn(3, 2, 2, 4, 8)
    )
    assert [name for name in targets if "sdpa_graph" in name] == ["sdpa_graph.attention.default"]
