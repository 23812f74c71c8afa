"""Scripts for cuDNN frontend catch the classes that it raises, and declare what it accepts."""

import re
from pathlib import Path

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph.nodes.errors import Code
from tests.frontend.graphs import DIM, attention, attention_inputs, doubling
from tests.support.runners import CPU, FASTEST, on

CLASSES = sg.cudnnGraphNotSupportedError, RuntimeError


@pytest.mark.parametrize(
    ("options", "change", "also"),
    [
        ({}, lambda t: t["k"].set_dim((2, 3, 16, 64)), {sg.cudnnGraphNotSupportedError}),
        ({"paged_attention_max_seq_len_kv": 99}, None, {sg.cudnnGraphNotSupportedError}),
        ({}, lambda t: [t[port].set_uid(0) for port in "qk"], {RuntimeError}),
        ({"diagonal_band_right_bound": -1}, None, {RuntimeError}),
        ({"use_padding_mask": True}, None, set()),
    ],
    ids=["heads", "unpaged", "uid", "bound", "lengths"],
)
def test_an_invalid_graph_also_raises_the_class_that_cudnn_does(options, change, also):
    graph, tensors = attention(options=options)
    if change:
        change(tensors)
    with pytest.raises(sg.InvalidGraphError) as caught:
        graph.validate()
    assert {kind for kind in CLASSES if isinstance(caught.value, kind)} == also
    assert caught.value.problems == graph.check().problems


def test_a_problem_in_the_wrapper_points_at_the_line_of_the_user():
    q = torch.zeros(DIM, dtype=torch.float16)
    with pytest.raises(sg.InvalidGraphError, match=r"test_verdicts.py:\d+: g.sdpa"):  # noqa: SIM117
        with sg.Graph(backend="reference") as g:
            g.sdpa(q, q[:, :3], q, generate_stats=False)[0].set_output(True)


@on(*CPU, FASTEST)
def test_stats_may_have_16_bits(runner):
    generator = torch.Generator().manual_seed(0)
    q, k, v, dO = torch.randn(4, *DIM, generator=generator).bfloat16().to(runner.device)
    forward, tensors = attention(options={"attn_scale": 0.125}, backend=runner.backend)
    o, wide = forward(q=q, k=k, v=v).values()
    tensors["Stats"].set_data_type(torch.float16)
    _, narrow = forward(q=q, k=k, v=v).values()
    assert torch.equal(narrow, wide.half())

    gradients = []
    for stats in (narrow, narrow.float()):
        graph, ports = attention_inputs("sdpa_backward", backend=runner.backend)
        ports["stats"].set_data_type(stats.dtype)
        graph.sdpa_backward(**ports, attn_scale=0.125)[2].set_output(True)
        gradients += graph(q=q, k=k, v=v, o=o, dO=dO, stats=stats).values()
    assert torch.equal(*gradients)


@on(*CPU, FASTEST)
def test_an_axis_of_size_1_may_have_any_stride(runner):
    graph, x, y = doubling((1, 8), backend=runner.backend)
    x.set_stride((-3, 1))
    y.set_stride((99990001, 1))
    source = torch.arange(8.0, device=runner.device)[None]
    assert torch.equal(graph(x=source)["y"], 2 * source)


@pytest.mark.parametrize("method", ["sdpa", "sdpa_fp8"])
@pytest.mark.parametrize("engine", sg.attention_implementation)
def test_an_engine_of_cudnn_has_alibi_only_under_a_causal_mask(method, engine):
    options = {"use_alibi_mask": True, "implementation": engine}
    assert attention(method, options=options | {"use_causal_mask": True})[0].check().ok
    problems = attention(method, options=options)[0].check().problems
    assert [problem.unsupported for problem in problems] == [True] * (engine.name != "AUTO")


def scores(graph):
    return graph.tensor((2, 4, 16, 16), data_type=sg.data_type.FLOAT)


def mask(graph):
    return scores(graph).set_data_type(sg.data_type.BOOLEAN)


def ragged_q(graph):
    offsets = graph.tensor((3, 1, 1, 1), data_type=sg.data_type.INT32)
    return {"q": graph.tensor(DIM, ragged_offset=offsets)}


@pytest.mark.parametrize(
    ("options", "code", "in_cudnn"),
    [
        (lambda g: {"k": g.tensor((2, 3, 16, 64))}, "head_groups", "unsupported"),
        (lambda g: {"diagonal_band_right_bound": -1}, "bound", "invalid"),
        (lambda g: {"bias": mask(g), "dBias": scores(g)}, "boolean_bias", "unsupported"),
        (lambda g: {"max_total_seq_len_q": 9}, "max_total_unused", "unsupported"),
        (lambda g: {"rng_dump": scores(g)}, "rng_dump_unused", None),
        (ragged_q, "ragged_lengths", None),
        (lambda g: {"attn_scale": float("nan")}, "option_value", "invalid"),
        (lambda g: {"bias": g.tensor((2, 3, 16, 16))}, "shape_mismatch", "invalid"),
    ],
)
def test_a_fault_has_one_code_under_both_sets_of_rules(options, code, in_cudnn):
    graph, arguments = attention_inputs("sdpa_backward")
    graph.sdpa_backward(**arguments | options(graph))[0].set_output(True)

    def found(rules):
        problems = graph.check("sm_90", rules).problems
        return [(p.code, "unsupported" if p.unsupported else "invalid") for p in problems]

    assert found("native") == [(code, "invalid")]
    assert found("cudnn") == ([(code, in_cudnn)] if in_cudnn else [])


def test_the_manual_lists_every_code():
    page = (Path(__file__).parents[3] / "docs/validation.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?`) \|", page.partition("### Codes")[2].partition("\n#")[0], re.M)
    assert sorted(re.findall(r"\w+", " ".join(rows))) == sorted(Code)


@pytest.mark.parametrize("option", ["max_total_seq_len_q", "paged_attention_max_seq_len_kv"])
def test_a_negative_maximum_is_invalid_in_cudnn_too(option):
    graph, _ = attention("sdpa_fp8", options={option: -7})
    (problem,) = graph.check("sm_90", "cudnn").problems
    assert (problem.code, problem.unsupported) == ("option_value", False)
