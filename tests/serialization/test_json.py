import dataclasses
import json
import math
import re
from pathlib import Path

import pytest
import torch

import sdpa_graph as sg
from sdpa_graph import data_type
from sdpa_graph.frontend.pygraph import builder_of, compilation_of
from sdpa_graph.nodes.expanded import ExpandedNode
from sdpa_graph.nodes.int8_attention import BLOCK_PORTS, ROW_PORTS, SdpaInt8, SdpaInt8Backward
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.tensor import Tensor
from sdpa_graph.serialization.keys import NODE_FIELDS, TENSOR_FIELDS
from tests.frontend.graphs import attention, attention_inputs, doubling, new_graph, required_ports

# Users have files like these. They must stay readable, so they are never written again.
VERSION_1 = Path(__file__).with_name("version_1.json")
VERSION_2 = VERSION_1.with_name("version_2.json")
VERSION_3 = VERSION_1.with_name("version_3.json")
VERSION_4 = VERSION_1.with_name("version_4_block_scales.json")


def of_version_1():
    """Every kind of node that it has, with each field away from its default somewhere."""
    graph = sg.pygraph("naïve", data_type.BFLOAT16, data_type.FLOAT, data_type.FLOAT)
    dim = (1, 2, 4, 16)
    x = graph.tensor(dim, (128, 16, 32, 1), name="x", uid=0).set_alignment(4)
    x8 = graph.tensor(dim, data_type=data_type.FP8_E5M2, name="x8")
    scale = graph.tensor([1], data_type=data_type.FLOAT, is_pass_by_value=True, name="scale")
    length = graph.tensor((1, 1, 1, 1), data_type=data_type.INT32, name="length")
    options = {"use_padding_mask": True, "seq_len_q": length, "seq_len_kv": length}
    options |= {"attn_scale": 0.1, "use_causal_mask": True}

    o, stats = graph.sdpa(x, x, x, generate_stats=True, **options)
    dq = graph.sdpa_backward(x, x, x, o, x, stats, **options)[0]
    o8 = graph.sdpa_fp8(x8, x8, x8, *[scale] * 6, is_inference=True)[0]
    scales = [scale] * (len(required_ports("sdpa_fp8_backward")) - 6)
    dq8 = graph.sdpa_fp8_backward(x8, x8, x8, o8, x8, stats, *scales)[0]

    product = dq @ graph.transpose(dq8, (0, 1, 3, 2))
    index = graph.gen_index(product, -1, compute_data_type=data_type.INT32)
    masked = graph.binary_select(product, -math.inf, index < 2**40)
    clipped = graph.relu(masked, lower_clip=-0.0, upper_clip=math.inf)
    clipped *= graph.tensor_scalar(2.0, sg.scalar_type.RUNTIME_PARAM)
    peak = graph.reduction(clipped, sg.reduction_mode.MAX).set_dim((1, 2, 4, 1))
    flat = graph.reshape(peak, reshape_mode=sg.reshape_mode.LOGICAL).set_dim([8])
    graph.slice(flat, [slice(None, 1, -2)]).set_output(True).set_name("y")
    return graph


def of_version_3():
    return attention(options={"implementation": sg.attention_implementation.UNIFIED})[0]


def with_block_scales():
    graph = new_graph(data_type.FP8_E4M3)
    x = graph.tensor((1, 1, 2, 8), data_type=data_type.HALF)
    by_row, by_column = (graph.block_scale_quantize(x, 32, *rest) for rest in ([], [2, True]))
    (rows, row_scales), (columns, column_scales) = by_row, by_column
    rows.set_data_type(data_type.FP8_E4M3)
    columns.set_data_type(data_type.FP8_E5M2)
    row_scales.set_reordering_type(sg.tensor_reordering.F8_128x4)
    o, stats, _ = graph.sdpa_mxfp8(
        rows, rows, columns, row_scales, row_scales, column_scales, generate_stats=True
    )
    dq, *_ = graph.sdpa_mxfp8_backward(
        *(rows, columns, rows, columns, rows, o, x, rows, columns, stats),
        *(row_scales, column_scales) * 2,
        *(row_scales, row_scales, column_scales),
    )
    graph.block_scale_dequantize(dq, graph.tensor((1, 1, 1, 2)), [2, 4], True).set_output(True)
    return graph


def with_int8():
    """No method makes these attention nodes."""
    graph, dim = new_graph(), (1, 1, 9, 8)
    x, row = graph.tensor(dim), graph.tensor((*dim[:3], 1))
    block = graph.pow2_ceil(graph.block_amax(row, 256, -2))
    ports = dict.fromkeys("qk", graph.identity(x).set_data_type(data_type.INT8))
    ports |= dict.fromkeys(("v", "dO"), graph.identity(x).set_data_type(data_type.FP8_E4M3))
    ports |= dict.fromkeys((*ROW_PORTS, "score_max"), row) | dict.fromkeys(BLOCK_PORTS, block)
    ports |= {"o": x, "key_mean": graph.tensor((1, 1, 1, 8))}
    for kind, fields in ((SdpaInt8, {}), (SdpaInt8Backward, {"is_partial": True})):
        inputs = {port: ports[port] for port in kind.INPUTS}
        for result in (
            builder_of(graph).add_attention(kind, inputs, {}, {}, False, **fields).values()
        ):
            result.set_output(True)
    return graph


def every_kind():
    graph = of_version_1()
    offsets, sums = (
        graph.tensor([3], data_type=data_type.INT64, name=n) for n in ("starts", "sums")
    )
    packed = graph.tensor((2, 2, 4, 16), ragged_offset=offsets, ragged_offset_multiplier=32)
    pages, table = (
        graph.tensor((3, 2, 2, 16)),
        graph.tensor((2, 1, 3, 1), data_type=data_type.INT32),
    )
    seed, weights = graph.tensor([1], data_type=data_type.INT64), graph.tensor([9], name="weights")
    options = {
        "use_padding_mask": True,
        "cu_seq_len_q": sums,
        "cu_seq_len_kv": sums,
        "max_total_seq_len_q": 7,
        "max_total_seq_len_kv": 8,
        "use_alibi_mask": True,
        "paged_attention_k_table": table,
        "paged_attention_v_table": table,
        "paged_attention_max_seq_len_kv": 5,
        "dropout": (0.25, seed, seed),
        "sliding_window_length": 3,
        "use_causal_mask_bottom_right": True,
        "score_mod": lambda g, s: s + weights[g.gen_index(s, 3) // 2],
        "mask_mod": lambda g, b, h, i, j: i + h < j,
    }
    operands = packed, pages, pages
    o, stats = graph.sdpa(*operands, generate_stats=True, kv_splits=2, unfuse_fma=True, **options)
    other, _ = graph.sdpa(*operands, False, stats_use_log2=True, kv_split_size=4, **options)
    graph.sdpa_backward(
        *(*operands, o, other.set_data_type(data_type.BFLOAT16), stats),
        use_deterministic_algorithm=True,
        captured_gradients={weights: graph.tensor([9])},
        score_mod_bprop=lambda g, ds: -ds,
        **options,
    )
    return graph


def contents(graph):
    """All fields but source lines, as text, which tells 1 from 1.0 and 0.0 from -0.0."""

    def fields(record):
        values = dataclasses.asdict(record) | {"source": "", "tensors": (), "nodes": ()}
        ordered = {k: sorted(v.items()) if isinstance(v, dict) else v for k, v in values.items()}
        return f"{type(record).__name__} {ordered}"

    declared = compilation_of(graph).declared
    return [fields(record) for record in (declared, *declared.tensors, *declared.nodes)]


def test_the_format_covers_every_kind_and_field():
    def leaves(kind):
        own = {kind} if "KIND" in vars(kind) else set()
        return own.union(*map(leaves, kind.__subclasses__()))

    builds = every_kind, with_block_scales, with_int8
    declared = [compilation_of(build()).declared for build in builds]
    assert (
        set(NODE_FIELDS)
        == leaves(Node)
        == {ExpandedNode, *(type(node) for x in declared for node in x.nodes)}
    )
    for kind, saved in {Tensor: TENSOR_FIELDS, **NODE_FIELDS}.items():
        assert {field.name for field in dataclasses.fields(kind)} == {*saved, "source"}


def test_a_round_trip_loses_nothing_and_validating_changes_nothing():
    graph = every_kind()
    text = graph.to_json()
    graph.validate()
    loaded = sg.from_json(text)
    assert contents(loaded) == contents(graph)
    assert loaded.to_json() == graph.to_json() == text


@pytest.mark.parametrize(
    ("path", "build"),
    [
        (VERSION_1, of_version_1),
        (VERSION_2, every_kind),
        (VERSION_3, of_version_3),
        (VERSION_4, with_block_scales),
        (VERSION_4.with_name("version_4_int8.json"), with_int8),
    ],
    ids=["1", "2", "3", "4", "4_int8"],
)
def test_each_version_stays_readable(path, build):
    loaded = sg.from_json(path.read_bytes())
    assert contents(loaded) == contents(build())
    assert loaded.check("sm_90").ok


@pytest.mark.parametrize("number", [math.inf, -math.inf, math.nan, -0.0, 0.1, 1.0, 1, 2**62 + 1])
def test_numbers_are_exact_in_strict_json(number):
    graph = sg.pygraph()
    graph.tensor_scalar(number)
    json.loads(graph.to_json(), parse_constant=pytest.fail)
    assert repr(compilation_of(sg.from_json(graph.to_json())).declared.tensors[0].value) == repr(
        number
    )


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True),
        lambda text: json.dumps(json.loads(text), ensure_ascii=False).encode(),
        lambda text: text.encode("utf-32"),
        lambda text: re.sub(r'(uid|version|alignment|in_0)": \d+', r"\g<0>.0", text),
        lambda text: json.dumps(json.loads(text, object_pairs_hook=lambda p: dict(reversed(p)))),
        lambda text: re.sub(r'(type|mode|alignment)": "\w+', lambda m: m[0].lower(), text),
        lambda text: re.sub(r'(?<="kind": ")\w+|-?inf(?=")', lambda m: m[0].title(), text),
    ],
)
def test_other_spellings_load_to_the_same_bytes(resave):
    text = every_kind().to_json()
    assert sg.from_json(resave(text)).to_json() == text


def test_a_loaded_graph_runs_and_can_be_extended():
    graph = sg.from_json(doubling()[0].to_json(), backend="reference")
    (graph.query_tensor_attributes_of_uid(7) + 1).set_output(True).set_name("z")
    graph.build()
    x, y, z = torch.arange(96.0).view(3, 32)
    graph.execute({"x": x, 7: y, "z": z}, None)
    assert torch.equal(y, 2 * x)
    assert torch.equal(z, 2 * x + 1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 4', '"version": 5, "more": 0', "$.version: version 5 is newer than 4"),
        ('"version": 4', '"version": 0', "$.version: there is no version 0"),
        ('"version": 4', '"version": "1"', '$.version: expected an integer, found "1"'),
        ('"sdpa_graph"', '"onnx"', '$.format: expected one of sdpa_graph, found "onnx"'),
        ('"format"', '"form"', "$: missing key 'format'"),
        ('"in_1": 1', '"in_1": 2', "$.nodes[0]: there is a cycle: 'mul.0' -> 'mul.0'"),
        ('"uid": 7', '"uid": 7, "colour": 1', "$.tensors[2]: unknown key 'colour'"),
        ('"uid": 7', '"uid": 7, "uid": 8', "$.tensors[2]: duplicate key 'uid'"),
        ('"uid": 7, ', "", "$.tensors[2]: missing key 'uid'"),
        ('"uid": 7', '"uid": true', "$.tensors[2].uid: expected an integer, found true"),
        ("[4, 8]", "[4, 8.5]", "$.tensors[0].dim[1]: expected an integer, found 8.5"),
        ("[4, 8]", "[4, 1e16]", "$.tensors[0].dim[1]: expected an integer, found 1e+16"),
        ("[4, 8]", "{}", "$.tensors[0].dim: expected an array, found an object"),
        ('"value": 2.0', '"value": NaN', "$.tensors[1].value: a number that is not finite"),
        ('"value": 2.0', '"value": "2"', "$.tensors[1].value: expected a number"),
        ('"pointwise"', '"conv"', "$.nodes[0].kind: expected one of sdpa,"),
        ('"MUL"', '["MUL"]', "$.nodes[0].mode: expected one of ADD,"),
        ('"in_1": 1', '"in_1": 3', "$.nodes[0].inputs.in_1: there is no tensor 3"),
        ('"in_1": 1', '"in_1": -1', "$.nodes[0].inputs.in_1: there is no tensor -1"),
        ('"in_1": 1', '"in_0": 1', "$.nodes[0].inputs: duplicate key 'in_0'"),
        ('"version": 4', '"version": 1', "$.tensors[0]: unknown key 'ragged_offset'"),
        ('"ragged_offset": null', '"ragged_offset": 9', "ragged_offset: there is no tensor 9"),
        ('"pointwise"', '"softmax"', "$.nodes[0].kind: expected one of sdpa,"),
        ('"in_1": 1', '"a\\n": 3', '$.nodes[0].inputs["a\\n"]: there is no tensor 3'),
        ('"name": "x"', '"name": "\\ud800"', "$.tensors[0].name: expected text with no lone"),
        ("]\n}", "]\n} {}", "line 16, column 3: not JSON: more text follows"),
        ('"version": 4,', '"version": 4', "line 4, column 3: not JSON"),
    ],
)
def test_a_malformed_file_is_refused_with_the_place(old, new, message):
    text = doubling()[0].to_json()
    assert old in text
    with pytest.raises(sg.GraphFormatError, match=re.escape(message)):
        sg.from_json(text.replace(old, new))


@pytest.mark.parametrize(
    "text", ["", "[]", "null", "{}", b'{"\xff": 1}', "[" * 100_000, "1" * 5000], ids=lambda t: t[:8]
)
def test_other_text_is_refused(text):
    with pytest.raises(sg.GraphFormatError):
        sg.from_json(text)


def test_a_problem_of_a_loaded_graph_has_its_place_in_the_file():
    text = (
        doubling()[0]
        .to_json()
        .replace("[4, 8]", "[4, -8]")
        .replace('"parameters": {', '"parameters": {"a": 1')
    )
    [problem] = sg.from_json(text).check().problems
    assert problem.source == "$.tensors[0]"
    [problem] = sg.from_json(text.replace("-8", "8")).check().problems
    assert problem.source == "$.nodes[0]"


def test_a_graph_with_a_cycle_is_neither_valid_nor_saved():
    graph, arguments = attention_inputs("sdpa_backward")
    gradient = graph.tensor((1, 1, 16, 16))
    graph.sdpa_backward(**arguments, bias=graph.exp(gradient), dBias=gradient, name="bwd")
    with pytest.raises(sg.InvalidGraphError, match=r"'exp.0' -> 'bwd' -> 'exp.0'"):
        graph.validate()
    with pytest.raises(sg.GraphFormatError, match=r"not be loaded again: \$.nodes\[0\]: .* cycle"):
        graph.to_json()


def test_a_path_is_not_mistaken_for_contents():
    with pytest.raises(TypeError, match="the file's contents"):
        sg.from_json(VERSION_1)
