import json
import re
from pathlib import Path

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph import data_type
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.nodes import primitives
from sdpa_graph.nodes.checks import Capacity, Check
from sdpa_graph.nodes.expanded import attribute_names
from sdpa_graph.nodes.values import Constant, Parameter, Pointwise, Value
from sdpa_graph.serialization.steps import ATTRIBUTES
from tests.frontend.graphs import doubling, new_graph

EXPANDED_3 = Path(__file__).with_name("version_3_expanded.json")


def every_primitive():
    graph = new_graph()
    starts = graph.tensor([3], data_type=data_type.INT32, name="starts")
    seed = graph.tensor([1], data_type=data_type.INT64, name="seed")
    q = graph.tensor((2, 4, 3, 8), ragged_offset=starts, ragged_offset_multiplier=96, name="q")
    k, table = graph.tensor((2, 2, 3, 8), name="k"), graph.tensor([3], name="table")
    dq, dk, _ = graph.sdpa_backward(
        *(q, k, k, q, q, graph.tensor((2, 4, 3, 1), name="stats")),
        use_padding_mask=True,
        cu_seq_len_q=starts,
        cu_seq_len_kv=starts,
        max_total_seq_len_q=5,
        dropout=(0.25, seed, seed),
        score_mod=lambda g, s: s + table[g.gen_index(s, 3)] * 0.5,
        captured_gradients={table: graph.tensor([3], name="dTable")},
        name="backward",
    )
    dq.set_output(True)
    graph.reduction(dk, sg.reduction_mode.AMAX).set_dim((1, 1, 1, 1)).set_output(True)
    return graph


def inputs_of_every_primitive():
    generator = torch.Generator().manual_seed(0)
    dims = {"q": (2, 4, 3, 8), "k": (2, 2, 3, 8), "table": (3,), "stats": (2, 4, 3, 1)}
    inputs = {name: torch.randn(dim, generator=generator) for name, dim in dims.items()}
    return inputs | {"starts": torch.tensor([0, 1, 2]).int(), "seed": torch.tensor([7])}


def test_an_expansion_that_was_saved_with_no_check_gets_one():
    inputs = inputs_of_every_primitive() | {"starts": torch.tensor([0, 2, 3]).int()}
    with pytest.raises(ValueError, match="tensor 'q' runs out of its buffer"):
        sg.from_json(EXPANDED_3.read_bytes(), backend="interpreter")(**inputs)


def edited(kind, edit):
    """Version 3's file, with one change to the first step of this kind."""
    document = json.loads(EXPANDED_3.read_bytes())
    steps = document["nodes"][0]["steps"]
    number = next(n for n, step in enumerate(steps) if step["primitive"] == kind)
    steps[number] |= edit(steps[number], number) if callable(edit) else edit
    return json.dumps(document), number


def test_the_format_covers_every_primitive_and_attribute():
    classes = (x for x in vars(primitives).values() if isinstance(x, type(Value)))
    abstract = {Value, primitives.Unary, primitives.Indexed}
    assert set(ATTRIBUTES) == {*classes, Constant, Parameter, Pointwise, Capacity, Check} - abstract
    assert all(list(saved) == attribute_names(kind) for kind, saved in ATTRIBUTES.items())
    [node] = compilation_of(sg.from_json(every_primitive().to_json(expanded=True))).declared.nodes
    assert {step.primitive for step in node.steps} == set(ATTRIBUTES)


def test_version_3_stays_readable():
    loaded = sg.from_json(EXPANDED_3.read_bytes(), backend="reference")
    as_version_3 = loaded.to_json().replace(', "reordering_type": "NONE"', "")
    assert as_version_3.replace('"version": 4', '"version": 3') == EXPANDED_3.read_text("utf-8")
    inputs = inputs_of_every_primitive()
    torch.testing.assert_close(loaded(**inputs), every_primitive()(**inputs))


def test_an_expanded_graph_holds_no_composite_and_no_virtual_tensor():
    document = json.loads(every_primitive().to_json(expanded=True))
    assert [node["kind"] for node in document["nodes"]] == ["expanded"]
    assert not any(tensor["is_virtual"] for tensor in document["tensors"])


def test_an_invalid_graph_has_no_expansion():
    graph, x, _ = doubling()
    x.set_dim((4, -8))
    with pytest.raises(sg.InvalidGraphError):
        graph.to_json(expanded=True)


def test_an_expanded_graph_can_be_extended_and_saved_again():
    graph = sg.from_json(doubling()[0].to_json(expanded=True))
    (graph.query_tensor_attributes_of_uid(7) + 1).set_output(True).set_name("z")
    x = torch.arange(32.0).view(4, 8)
    for expanded in (False, True):
        results = sg.from_json(graph.to_json(expanded=expanded), backend="interpreter")(x=x)
        assert torch.equal(results["y"], 2 * x)
        assert torch.equal(results["z"], 2 * x + 1)


def test_a_tensor_cannot_be_resized_under_its_steps():
    graph = sg.from_json(doubling()[0].to_json(expanded=True))
    graph.query_tensor_attributes_of_uid(0).set_dim((2, 8))
    assert "out_0 has dim (4, 8), but its step gives (2, 8)" in str(graph.check())


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("reshape", lambda _, n: {"operands": [n]}, "operands[0]: there is no step"),
        ("reshape", {"operands": [-1]}, "operands[0]: there is no step -1"),
        ("slice", {"ranges": [[0, 1, 0]]}, "ranges[0][2]: a step cannot be 0"),
        ("pointwise", {"op": "__import__"}, "op: expected one of ADD,"),
        ("constant", {"number": "1; x"}, "number: expected a number"),
    ],
)
def test_a_malformed_step_is_refused_with_its_place(kind, edit, message):
    text, number = edited(kind, edit)
    place = f"$.nodes[0].steps[{number}].{message}"
    with pytest.raises(sg.GraphFormatError, match=re.escape(place)):
        sg.from_json(text)


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("slice", lambda s, _: {"ranges": [[2, 4, 1], *s["ranges"][1:]]}, "lies within it"),
        ("slice", lambda s, _: {"ranges": [[-1, 1, 1], *s["ranges"][1:]]}, "lies within it"),
        ("reshape", {"dim": [4, 1, 1, 1]}, "as many elements"),
        ("reshape", {"dim": [-3, -1, 1, 1]}, "which no tensor may have"),
        ("broadcast", {"dim": [2**31, 1, 1, 1, 3]}, "which no tensor may have"),
        ("transpose", {"permutation": [0, 1, 2, 2]}, "each axis once"),
        ("repeat", {"axis": 4}, "one of its operand's axes"),
        ("index", {"axis": -1}, "an axis below"),
        ("reduce", {"size": 5}, "divides that axis"),
        ("amax", {"dim": [1, 1, 3, 1]}, "whole matrices"),
        ("gather", lambda s, _: {"operands": s["operands"][:1] * 2}, "INT32 or INT64 indices"),
        ("scatter", {"dim": [3, 1]}, "3 operands"),
        ("matmul", lambda s, _: {"operands": s["operands"][:1] * 2}, "can be multiplied"),
        ("matmul", lambda s, _: {"summation": s["summation"] | {"part_size": 0}}, "parts"),
        ("pointwise", {"type": "HALF"}, "each cast a step of its own"),
        ("pointwise", {"operands": []}, "operands are none"),
        ("constant", {"number": 0.5, "type": "INT32"}, "a number of its type"),
        ("parameter", {"number": 2**31, "type": "INT32"}, "a number of its type"),
    ],
)
def test_a_step_that_does_not_fit_its_operands_never_reaches_a_kernel(kind, edit, message):
    text, number = edited(kind, edit)
    with pytest.raises(sg.InvalidGraphError, match=rf"steps\[{number}\], .*{message}"):
        sg.from_json(text).explain()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda node: {"lengths": {}}, "no attention node gives the lengths"),
        (lambda node: {"lengths": node["lengths"] | {"in_0": []}}, "which is no ragged tensor"),
        (lambda node: {"lengths": {"in_2": [[2, 0]]}}, "is not INT32 with dim (2, 1, 1, 1)"),
        (lambda node: {"results": dict.fromkeys(node["results"], 0)}, "but its step gives"),
        (lambda node: {"results": {}}, "there is no port 'out_0'"),
        (lambda node: {"inputs": {}}, "port in_0 has no tensor"),
    ],
)
def test_ports_results_and_lengths_must_agree(edit, message):
    document = json.loads(EXPANDED_3.read_bytes())
    document["nodes"][0] |= edit(document["nodes"][0])
    assert message in str(sg.from_json(json.dumps(document)).check())


def test_a_product_of_steps_is_checked_against_the_target():
    graph = new_graph()
    narrow = graph.identity(graph.tensor((8, 8))).set_data_type(data_type.FP8_E4M3)
    graph.matmul(narrow, narrow).set_output(True)
    loaded = sg.from_json(graph.to_json(expanded=True))
    assert loaded.check("sm_90").ok
    assert "sm_80 has no FP8" in str(loaded.check("sm_80"))
