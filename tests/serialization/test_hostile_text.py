"""No text from a file becomes code."""

import ast
import json
import re

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.frontend.pygraph import compilation_of
from tests.frontend.graphs import new_graph

HOSTILE = [
    "x = 0\n    raise SystemExit\n    y",
    '"""; raise SystemExit #',
    "x\rraise SystemExit\x00\\",
    "{0.__class__}{dtype}%s",
    "tl",
    "args",
    "lambda",
    "9",
    "\uff52aise\u202e",
    "",
]


def saved(expanded):
    """Has each thing that is named in a kernel: a buffer, workspace, and scalars of both kinds."""
    graph = new_graph()
    x, scale = graph.tensor((1, 1, 16, 16), uid=1), graph.tensor([1], uid=2, is_pass_by_value=True)
    factor = graph.tensor_scalar(0.5, sg.scalar_type.RUNTIME_PARAM)
    o, _ = graph.sdpa(x, x, x, True, attn_scale=scale, score_mod=lambda g, s: s * factor)
    (o @ x).set_output(True).set_uid(3)
    return graph.to_json(expanded=expanded)


def renamed(text, name):
    return re.sub(r'"(name|origin)": "[^"]*"', lambda m: f'"{m[1]}": {json.dumps(name)}', text)


def code_of(graph):
    """The kernels' syntax trees, with each variable that a hook assigns known only by number."""
    plan = compilation_of(graph).plan.kernels
    trees = [ast.parse(emit(stage).text) for stage in plan.stages]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Name):
            node.id = re.sub(r"\w*_(?=\d+$)", "", node.id)
    return list(map(ast.dump, trees))


def result_of(graph):
    x, result = torch.arange(256.0).sin(), torch.empty(256)
    graph.build()
    workspace = torch.empty(graph.get_workspace_size(), dtype=torch.uint8)
    graph.execute({1: x, 2: torch.tensor([0.25]), 3: result}, workspace)
    return result


@pytest.mark.parametrize("expanded", [False, True])
def test_a_name_changes_neither_the_code_nor_the_result(expanded):
    def load(name):
        return sg.from_json(renamed(saved(expanded), name), backend="interpreter", target="sm_90")

    plain = load("plain")
    code, result = code_of(plain), result_of(plain)
    for name in HOSTILE:
        assert code_of(load(name)) == code
    assert torch.equal(result_of(load("".join(HOSTILE))), result)
