"""Each rule, broken on purpose in a graph that is otherwise valid."""

import json
import math

import pytest

import sdpa_graph as sg
from sdpa_graph import data_type, reduction_mode
from tests.frontend.graphs import METHODS, attention, attention_inputs, doubling, new_graph
from tests.passes.validate.reports import INVALID, UNSUPPORTED, assert_reported


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "gfx942"])
def test_fp8_alone_depends_on_the_target(method, target):
    report = attention(method)[0].check(target)
    assert report.ok == ("fp8" not in method or target not in ("sm_80", "sm_86"))
    assert all(p.unsupported and "no FP8" in p.message for p in report.problems)


@pytest.mark.parametrize(
    ("change", "message", "unsupported"),
    [
        (lambda x, y: x.set_dim([]), "no dim", INVALID),
        (lambda x, y: x.set_dim([4, 0]), "size below 1", UNSUPPORTED),
        (lambda x, y: x.set_dim([4, -1]), "size below 1", INVALID),
        (lambda x, y: x.set_dim([2**31]), "limit of 1073741824", UNSUPPORTED),
        (lambda x, y: x.set_dim([1] * 9), "limit of 8", UNSUPPORTED),
        (lambda x, y: x.set_stride([1]), r"2 axes but stride \(1,\) has 1", INVALID),
        (lambda x, y: x.set_stride([8, -1]), "negative", UNSUPPORTED),
        (lambda x, y: x.set_stride([2**62, 1]), "span more than", INVALID),
        (lambda x, y: y.set_stride([4, 1]), "overwrite its own elements", INVALID),
        (lambda x, y: y.set_dim([4, 9]), r"the inputs give \(4, 8\)", INVALID),
        (lambda x, y: x.set_alignment(12), "no power of two", INVALID),
        (lambda x, y: x.set_alignment(2), "less than one FLOAT", UNSUPPORTED),
        (lambda x, y: x.set_data_type(data_type.DOUBLE), "type is DOUBLE", UNSUPPORTED),
        (lambda x, y: x.set_is_virtual(True), "no node computes it", INVALID),
        (lambda x, y: x.set_is_pass_by_value(True), "more than one element", INVALID),
        (lambda x, y: y.set_is_pass_by_value(True), "result cannot be passed by value", INVALID),
        (lambda x, y: y.set_uid(0), "uid 0 also belongs to tensor 'x'", INVALID),
        (lambda x, y: x + 2**63, "is no INT64", INVALID),
        (lambda x, y: x + 1e39, "beyond FLOAT's limit", INVALID),
    ],
)
def test_tensor_rules(change, message, unsupported):
    graph, x, y = doubling()
    change(x, y)
    assert_reported(graph, message, unsupported)


@pytest.mark.parametrize(
    ("build", "message", "unsupported"),
    [
        (lambda g, x: x + g.tensor([3, 8]), "do not broadcast", INVALID),
        (lambda g, x: g.relu(x, None, 2.0, 1.0), "2.0 is above upper_clip 1.0", INVALID),
        (lambda g, x: g.swish(x, math.nan), "swish_beta is nan", INVALID),
        (lambda g, x: g.exp(x, data_type.HALF), "is HALF, but must be FLOAT", UNSUPPORTED),
        (lambda g, x: g.div(x, x, data_type.INT32), "is INT32, but must be FLOAT", UNSUPPORTED),
        (lambda g, x: g.add(x, x, data_type.BOOLEAN), "is BOOLEAN", UNSUPPORTED),
        (lambda g, x: x @ x, "8 columns, but B .* 4 rows", INVALID),
        (lambda g, x: x @ g.tensor([8]), r"B has dim \(8,\)", INVALID),
        (lambda g, x: g.tensor([2, 4, 4]) @ g.tensor([3, 4, 4]), "batch axes", INVALID),
        (lambda g, x: (x > 0) @ g.tensor([8, 2]), "multiplies floats", UNSUPPORTED),
        (lambda g, x: g.reduction(x, reduction_mode.ADD), "result has no dim", INVALID),
        (lambda g, x: g.reduction(x, reduction_mode.ADD).set_dim([4, 3]), "reduced to", INVALID),
        (lambda g, x: g.reduction(x, reduction_mode.NOT_SET), "mode is NOT_SET", INVALID),
        (lambda g, x: g.gen_index(x, 2), "axis is 2", INVALID),
        (lambda g, x: g.transpose(x, [0, 0]), "not a permutation", INVALID),
        (lambda g, x: g.reshape(x), "result has no dim", INVALID),
        (lambda g, x: g.reshape(x).set_dim([33]), "32 elements", INVALID),
        (lambda g, x: g.reshape(x.set_stride([9, 1])).set_dim([32]), "not a view", INVALID),
        (lambda g, x: g.slice(x, [slice(1)] * 3), "3 slices", INVALID),
        (lambda g, x: g.slice(x, [slice(0, 4, 0)]), "step 0", INVALID),
        (lambda g, x: g.slice(x, [slice(4, None)]), "selects nothing", UNSUPPORTED),
        (lambda g, x: g.slice(x.set_dim([2**70]), []), "above the limit", UNSUPPORTED),
    ],
)
def test_operation_rules(build, message, unsupported):
    graph = new_graph()
    graph.exp(build(graph, graph.tensor([4, 8]))).set_output(True)
    assert_reported(graph, message, unsupported)


@pytest.mark.parametrize(
    ("method", "port", "change", "message", "unsupported"),
    [
        ("sdpa", "q", [4, 16, 64], "needs 4 axes", INVALID),
        ("sdpa", "k", [2, 4, 16, 32], r"must be \(2, 4, 16, 64\)", INVALID),
        ("sdpa", "v", [2, 3, 16, 64], "4 query heads cannot share 3 value heads", INVALID),
        ("sdpa", "v", [2, 4, 16, 584], "584 features a head, and the limit is 576", UNSUPPORTED),
        ("sdpa", "O", [2, 16, 4, 64], "the inputs give", INVALID),
        ("sdpa", "k", data_type.HALF, "k is HALF, but must be BFLOAT16", UNSUPPORTED),
        ("sdpa", "q", data_type.FP8_E4M3, "must be HALF or BFLOAT16", UNSUPPORTED),
        ("sdpa", "Stats", data_type.INT32, "must be HALF or BFLOAT16 or FLOAT", INVALID),
        ("sdpa_backward", "stats", [2, 4, 16], r"must be \(2, 4, 16, 1\)", INVALID),
        ("sdpa_fp8", "descale_q", [2, 4, 16, 1], "per tensor, .* or per head", INVALID),
        ("sdpa_fp8_backward", "dO", data_type.HALF, "must be FP8_E4M3", UNSUPPORTED),
        ("sdpa_fp8_backward", "amax_dP", data_type.HALF, "must be FLOAT", INVALID),
    ],
)
def test_attention_tensor_rules(method, port, change, message, unsupported):
    graph, tensors = attention(method)
    (tensors[port].set_dim if isinstance(change, list) else tensors[port].set_data_type)(change)
    assert_reported(graph, message, unsupported)


def lengths(graph, batch=2):
    return graph.tensor([batch, 1, 1, 1], data_type=data_type.INT32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda g: {"use_padding_mask": True, "seq_len_q": lengths(g)}, "without seq_len_kv"),
        (lambda g: {"seq_len_q": lengths(g), "seq_len_kv": lengths(g)}, "no effect"),
        (lambda g: {"seq_len_kv": lengths(g, 3)}, r"must be \(2, 1, 1, 1\)"),
        (lambda g: {"attn_scale": math.nan}, "attn_scale is nan"),
        (lambda g: {"attn_scale": 1e39}, "attn_scale is 1e"),
    ],
)
def test_attention_option_rules(options, message):
    graph, arguments = attention_inputs()
    graph.sdpa(**arguments, **options(graph))[0].set_output(True)
    assert_reported(graph, message, INVALID)


@pytest.mark.parametrize(
    ("ports", "message"),
    [
        ({"inputs": {"in_0": 0}}, "port in_1 has no tensor"),
        ({"inputs": {"in_0": 0, "in_1": 0, "bias": 0}}, "no port 'bias'"),
        ({"outputs": {"output": 3}}, "result of 2 nodes"),
    ],
)
def test_wiring_that_only_a_file_can_get_wrong(ports, message):
    graph, _, y = doubling()
    graph.exp(y)
    document = json.loads(graph.to_json())
    document["nodes"][0] |= ports
    loaded = sg.from_json(json.dumps(document))
    with pytest.raises(sg.InvalidGraphError, match=message):
        loaded.validate()
    assert loaded.query_tensor_attributes_of_uid(7).get_dim() == []


def test_a_graph_needs_an_output_and_types():
    graph = sg.pygraph(compute_data_type=data_type.INT32)
    graph.abs(graph.tensor([4]))
    assert [problem.message for problem in graph.check("sm_90").problems] == [
        "it has no output",
        "it has no data type",
        "it has no data type",
        "the graph's compute_data_type is INT32, but must be FLOAT",
    ]


def test_all_problems_come_at_once_and_invalid_outweighs_unsupported():
    graph, tensors = attention(dim=(2, 4, 16, 640))
    with pytest.raises(sg.cudnnGraphNotSupportedError, match="2 problems"):
        graph.validate()
    tensors["k"].set_dim([2, 3, 16, 640])
    with pytest.raises(sg.InvalidGraphError, match="3 problems") as error:
        graph.validate()
    assert error.value.problems == graph.check().problems


def test_check_reports_an_unknown_target():
    (problem,) = doubling()[0].check("sm_20").problems
    assert problem.unsupported
    assert "sm_90" in problem.fix


def test_virtual_indices_and_masks_keep_exact_types():
    graph = sg.pygraph(io_data_type=data_type.HALF, intermediate_data_type=data_type.BFLOAT16)
    index = graph.gen_index(graph.tensor([4, 8]), 1)
    results = {
        data_type.INT32: graph.transpose(index - 1, [1, 0]),
        data_type.INT64: graph.mul(index, index, data_type.INT64),
        data_type.BOOLEAN: index > 2,
        data_type.BFLOAT16: index * 0.5,
        data_type.HALF: (index + 1).set_output(True),
    }
    graph.validate()
    assert [result.get_data_type() for result in results.values()] == list(results)
