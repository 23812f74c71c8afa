"""The files in cudnn_dumps/ are what cuDNN frontend 1.23.0 (1.0) and 1.35.1 (2.0) wrote."""

import json
import re
import warnings
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph import data_type
from sdpa_graph.frontend.pygraph import compilation_of
from tests.frontend.graphs import METHODS, attention, doubling, new_graph, required_ports

DUMPS = Path(__file__).with_name("cudnn_dumps")
Q, K, ONE = (2, 4, 8, 16), (2, 2, 24, 16), (1, 1, 1, 1)
NO_SCORE_MOD = "never records a score_mod"

both_versions = pytest.mark.parametrize("version", ["1.0", "2.0"])


def dump(version, name):
    return (DUMPS / version / f"{name}.json").read_text(encoding="utf-8")


def load(text, *losses):
    """Expects one warning for each of `losses`, and no other."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        graph = sg.from_json(text, backend="reference", target="sm_90")
    reported = [each for each in caught if each.category is sg.LossyDumpWarning]
    assert len(reported) == len(losses), [str(each.message) for each in reported]
    for warning, loss in zip(reported, losses, strict=True):
        assert loss in str(warning.message)
        assert warning.filename == __file__
    graph.validate()
    return graph


def meaning(graph):
    """Each node's options and the tensors on its ports, short of names and uids."""
    inferred = compilation_of(graph).inferred

    def tensor(position):
        x = inferred.tensors[position]
        offsets = None if x.ragged_offset is None else tensor(x.ragged_offset)
        return x.dim, x.stride, x.data_type, x.is_virtual, x.value, offsets

    def node(each):
        ports = {port: tensor(at) for port, at in (each.inputs | each.outputs).items()}
        ignored = dict.fromkeys(("name", "source", "inputs", "outputs", "compute_data_type"))
        return type(each), asdict(each) | ignored, ports

    return list(map(node, inferred.nodes))


def operands(graph, features=16):
    return [graph.tensor((*dim[:3], features)) for dim in (Q, K, K)]


def finished(graph, results):
    for result in results:
        result.set_output(True)
    return graph


def forward(make_options):
    graph = new_graph(data_type.BFLOAT16)
    return finished(
        graph, graph.sdpa(*operands(graph), False, attn_scale=0.25, **make_options(graph))
    )


def causal():
    return forward(lambda _: {"use_causal_mask": True})


def backward():
    graph = new_graph(data_type.BFLOAT16)
    bias, dbias = (graph.tensor((1, 4, 8, 24)) for _ in range(2))
    dropout = 0.25, *(graph.tensor(ONE, data_type=data_type.INT64) for _ in range(2))
    saved = graph.tensor(Q), graph.tensor(Q), graph.tensor((2, 4, 8, 1), data_type=data_type.FLOAT)
    results = graph.sdpa_backward(*operands(graph), *saved, 0.25, bias, dbias, dropout=dropout)
    return finished(graph, results)


def ragged():
    graph = new_graph(data_type.BFLOAT16)
    q, k, v = operands(graph)
    starts = graph.tensor((3, 1, 1, 1), data_type=data_type.INT64)
    o, _ = graph.sdpa(
        *(q.set_ragged_offset(starts), k, v, True),
        use_padding_mask=True,
        seq_len_q=graph.tensor((2, 1, 1, 1), data_type=data_type.INT32),
        seq_len_kv=graph.tensor((2, 1, 1, 1), data_type=data_type.INT32),
        use_causal_mask_bottom_right=True,
        sliding_window_length=4,
        sink_token=graph.tensor((1, 4, 1, 1), data_type=data_type.FLOAT),
    )
    return finished(graph, [o.set_ragged_offset(starts)])


@both_versions
def test_a_forward_dump_is_the_graph_that_was_dumped(version):
    assert meaning(load(dump(version, "causal"))) == meaning(causal())
    assert meaning(load(dump(version, "unified_built"))) == meaning(causal())


@both_versions
def test_a_backward_dump_is_the_graph_that_was_dumped(version):
    assert meaning(load(dump(version, "backward"), NO_SCORE_MOD)) == meaning(backward())


@both_versions
@pytest.mark.parametrize(
    ("name", "method", "losses"),
    [("fp8", "sdpa_fp8", [NO_SCORE_MOD]), ("fp8_backward", "sdpa_fp8_backward", [])],
)
def test_each_fp8_tensor_reaches_its_own_port(version, name, method, losses):
    graph = compilation_of(load(dump(version, name), *losses)).declared
    [node] = graph.nodes
    assert method == node.KIND
    names = {port: graph.tensors[at].name for port, at in node.inputs.items()}
    assert names == {port: port for port in required_ports(method)}
    for port, at in node.outputs.items():
        assert graph.tensors[at].name.lower() == f"{node.name}::{port}".lower()


@pytest.mark.parametrize(
    ("version", "name", "losses"),
    [("1.0", "operations", ["strides"]), ("2.0", "operations", []), ("2.0", "constant", [])],
)
def test_the_other_operations_compute_what_they_say(version, name, losses):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(dim, generator=generator) for dim in ((2, 8, 16), (2, 16, 4)))
    results = load(dump(version, name), *losses)(a=a, b=b)
    halved = a @ b * 0.5
    chosen = torch.where(torch.arange(4) >= halved, halved, 0.5)
    total = torch.nn.functional.leaky_relu(chosen, 0.125).mT.sum(-1, keepdim=True)
    torch.testing.assert_close(results["total::Y"], total)
    assert torch.equal(results["cut::Y"], a[:, 1:6:2, :8])
    assert torch.equal(results["flat::Y"], a.view(2, 128, 1))


@both_versions
def test_axes_that_a_build_has_swapped_are_put_back(version):
    assert meaning(load(dump(version, "composite_built"), "axes of K")) == meaning(causal())
    graph = load(dump(version, "backward_built"), NO_SCORE_MOD, "axes of K", "axes of V")
    assert meaning(graph) == meaning(backward())


def test_swapped_axes_of_equal_size_are_told_by_their_strides():
    text = dump("2.0", "composite_built").replace(",24", ",16")
    k = load(text, "axes of K").query_tensor_attributes_of_uid(2)
    assert (k.get_name(), k.get_stride()) == ("k", [768, 384, 16, 1])


@pytest.mark.parametrize(("version", "losses"), [("1.0", ["taken to be INT64"]), ("2.0", [])])
def test_ragged_offsets_are_found_or_declared(version, losses):
    graph = load(dump(version, "ragged"), *losses)
    assert meaning(graph) == meaning(ragged())
    assert graph.query_tensor_attributes_of_uid(20).get_name() == "starts"
    assert graph.query_tensor_attributes_of_uid(0).get_name() == "q"


def test_offsets_with_neither_name_nor_uid_are_not_shared():
    text = dump("1.0", "ragged").replace('"starts"', '""').replace('_uid":20', '_uid":0')
    graph = compilation_of(load(text, *["this tensor alone"] * 2)).declared
    assert len({tensor.ragged_offset for tensor in graph.tensors if tensor.is_ragged}) == 2


@pytest.mark.parametrize(
    ("version", "port", "losses"),
    [("1.0", "blocks", ["one port"]), ("1.0", "q", ["one port"]), ("2.0", "", [])],
)
def test_a_block_mask_and_q_are_told_apart(version, port, losses):
    text = dump(version, "block_mask").replace('"Q":"blocks"', f'"Q":"{port}"')
    expected = forward(lambda g: {"block_mask": g.tensor((2, 4, 1, 1), data_type=data_type.UINT8)})
    assert meaning(load(text, *losses, NO_SCORE_MOD)) == meaning(expected)


@pytest.mark.parametrize(
    ("version", "name", "old", "new", "message"),
    [
        ("1.0", "unnamed", "", "", '$.tensors[""]: version 1.0 has collapsed the tensors with no'),
        ("1.0", "causal", '"Stats":"sdpa::Stats"', '"Stats":"sdpa::O"', "named 'sdpa::O'"),
        ("1.0", "block_mask", '"K":"k"', '"K":"q","Bias":"k"', "one is lost"),
        ("1.0", "score_mod", "", "", "$.nodes[0]: it has lengths but no padding mask"),
        ("2.0", "score_mod", "", "", "so it had a score_mod"),
        ("1.0", "causal", '"K":"k"', '"K":"j"', "$.nodes[0].inputs.K: there is no tensor 'j'"),
        ("2.0", "causal", '"uid":2', '"uid":1', "$.tensors[1].uid: uid 1 also belongs to"),
        ("2.0", "causal", '"K":', '"Key":', "$.nodes[0].inputs: unknown key 'Key'"),
        ("2.0", "causal", '"right_bound":0,', "", "$.nodes[0]: missing key 'right_bound'"),
        ("2.0", "causal", '"gid"', '"gid":0,"gid"', "$: duplicate key 'gid'"),
        ("2.0", "causal", '"2.0"', '"3.0"', "$.json_version: cuDNN's version '3.0' is neither"),
        ("2.0", "causal", '"SDPA"', '"CONV_FPROP"', "$.nodes[0].tag: expected one of SDPA,"),
        ("2.0", "causal", '"3E800000"', "0.25", "attn_scale_value: expected the 8 hexadecimal"),
        ("2.0", "causal", '"NONE"', '"F16x16"', "$.tensors[0].reordering_type: expected one of"),
        ("2.0", "fp8", '"is_mxfp8":false', '"is_mxfp8":true', "is_mxfp8: expected false"),
        ("2.0", "ragged", '_uid":20', '_uid":21', "ragged_offset_uid: there is no tensor 21"),
        ("2.0", "operations", '"elu_alpha":null', '"elu_alpha":"40000000"', "expected null or 1"),
        ("2.0", "operations", '"IN_0":3', '"IN_0":8', "$.nodes[1]: there is a cycle"),
    ],
)
def test_what_cannot_be_recovered_is_refused_with_its_place(version, name, old, new, message):
    text = dump(version, name)
    assert old in text
    with pytest.raises(sg.GraphFormatError, match=re.escape(message)):
        sg.from_json(text.replace(old, new))


@both_versions
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: f'12:00:01 {{rank 0}} [cudnn_frontend] "graph: {text}',
        lambda text: f"[cudnn_frontend] INFO: a\r\n{text}=====\n{text}[cudnn_frontend] INFO: b\n",
        lambda text: json.dumps(json.loads(text, parse_int=float)),
        lambda text: text + re.sub(r'"gid":\d+', '"gid":99', text),
        lambda text: f"graph:\n{json.dumps(json.loads(text), indent=4)}\ndone".encode("utf-16"),
        lambda text: json.dumps(dict(reversed(json.loads(text).items()))).encode("utf-8-sig"),
        lambda text: re.sub(r'"(BFLOAT16|SDPA|TOP_LEFT|3E800000)"', lambda m: m[0].lower(), text),
    ],
)
def test_a_log_or_another_spelling_loads_the_same(version, resave):
    text = dump(version, "causal")
    assert load(resave(text)).to_json() == load(text).to_json()


def test_a_log_of_several_graphs_is_not_guessed_at():
    log = f"INFO\n{dump('2.0', 'causal')}INFO\n{dump('2.0', 'backward')}"
    with pytest.raises(sg.GraphFormatError, match=r"line 4, column 1: .* the one on line 2"):
        sg.from_json(log)


@pytest.mark.parametrize(
    "name", ["causal", "backward", "fp8", "fp8_backward", "ragged", "operations", "constant"]
)
def test_repr_says_what_cudnn_said(name):
    theirs = json.loads(dump("2.0", name))
    with warnings.catch_warnings(action="ignore", category=sg.LossyDumpWarning):
        graph = sg.from_json(json.dumps(theirs))
    ours = json.loads(repr(graph))
    for our_node, their_node in zip(ours["nodes"], theirs["nodes"], strict=True):
        assert our_node == their_node
    for our_tensor, their_tensor in zip(ours["tensors"], theirs["tensors"], strict=True):
        assert our_tensor == their_tensor | {
            "data_type": their_tensor["data_type"] or theirs["context"]["io_data_type"]
        }


@pytest.mark.parametrize("method", METHODS)
def test_repr_is_one_line_that_reads_back_with_no_loss(method):
    graph, tensors = attention(method, options={"attn_scale": 0.1})
    tensors["k"].set_stride((4096, 1024, 1, 16)).set_alignment(4)
    assert "\n" not in repr(graph)
    assert meaning(load(repr(graph))) == meaning(graph)
    assert repr(load(repr(graph))) == repr(graph)


@pytest.mark.parametrize(
    ("method", "options", "omission"),
    [
        ("sdpa", {"score_mod": lambda g, s: s * 2}, "score_mod of sdpa node"),
        ("sdpa", {"mask_mod": lambda g, b, h, i, j: i > j}, "mask_mod of"),
        ("sdpa", {"kv_splits": 2}, "kv_splits of"),
        ("sdpa_fp8_backward", {"use_alibi_mask": True}, "use_alibi_mask of"),
    ],
)
def test_an_option_that_repr_omits_is_named_on_reading(method, options, omission):
    text = repr(attention(method, options=options)[0])
    assert json.loads(text)["nodes"][0]["tag"].startswith("SDPA")
    with pytest.raises(sg.GraphFormatError, match=omission):
        sg.from_json(text)


@pytest.mark.parametrize(
    "extend",
    [
        lambda graph, x: x // 2,
        lambda graph, x: x[0, 0],
        lambda graph, x: graph.slice(x, [slice(None, None, -1)]),
        lambda graph, x: graph.tensor_scalar(0.5).set_data_type(data_type.INT32),
    ],
)
def test_an_operation_that_repr_omits_is_refused_on_reading(extend):
    graph, x, _ = doubling()
    extend(graph, x)
    with pytest.raises(sg.GraphFormatError, match="save this graph with to_json"):
        sg.from_json(repr(graph))
