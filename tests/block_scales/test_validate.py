"""What is wrong with block scales is named, by the native rules and by cuDNN's."""

import inspect

import pytest
import torch

import sdpa_graph as sg
from tests.block_scales import cases
from tests.block_scales.cases import E4M3, E5M2, E8M0, FP4, TILED, Case
from tests.frontend.graphs import attention, new_graph
from tests.passes.validate.reports import INVALID, UNSUPPORTED, assert_reported
from tests.support.runners import REFERENCE

# From the bindings of cuDNN frontend 1.23.
ARGUMENTS = {
    "block_scale_quantize": "input block_size axis transpose compute_data_type name",
    "block_scale_dequantize": "input descale block_size is_negative_scale compute_data_type name",
    "sdpa_mxfp8": """q k v descale_q descale_k descale_v attn_scale use_causal_mask
        use_causal_mask_bottom_right diagonal_alignment diagonal_band_left_bound
        diagonal_band_right_bound compute_data_type name generate_stats sink_token unfuse_fma""",
    "sdpa_mxfp8_backward": """q q_T k k_T v o_f16 dO_f16 dO dO_T stats descale_q descale_q_T
        descale_k descale_k_T descale_v descale_dO descale_dO_T attn_scale use_padding_mask
        seq_len_q seq_len_kv use_causal_mask use_causal_mask_bottom_right diagonal_alignment
        left_bound right_bound use_deterministic_algorithm dropout compute_data_type name
        sink_token dSink_token""",
}


@pytest.mark.parametrize("method", ARGUMENTS)
def test_the_arguments_are_cudnn_s(method):
    _, *parameters = inspect.signature(getattr(sg.pygraph, method)).parameters.values()
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == ARGUMENTS[method].split()


def test_forward_must_be_told_about_stats():
    with pytest.raises(RuntimeError, match="pass generate_stats"):
        new_graph().sdpa_mxfp8(*[None] * 6)


def laid_out(*dim):
    return lambda x: x.set_dim(dim).set_stride([])


@pytest.mark.parametrize(
    ("port", "change", "message", "unsupported"),
    [
        ("q", lambda x: x.set_data_type(torch.half), "q is HALF, but must be FP8", UNSUPPORTED),
        ("k", lambda x: x.set_data_type(FP4), "k is FP4_E2M1", UNSUPPORTED),
        ("o_f16", lambda x: x.set_data_type(E4M3), "o_f16 is FP8_E4M3", UNSUPPORTED),
        ("descale_q", lambda x: x.set_data_type(E4M3), "must be FP8_E8M0", UNSUPPORTED),
        ("descale_q", laid_out(2, 2, 37, 2), r"must be \(2, 2, 128, 4\)", INVALID),
        ("descale_k_T", laid_out(2, 1, 128, 4), r"must be \(2, 1, 4, 128\)", INVALID),
        ("descale_v", laid_out(512), "for dense matrices", INVALID),
        ("descale_q", lambda x: x.set_stride((512, 1024, 4, 1)), "follow one another", UNSUPPORTED),
        ("k_T", laid_out(2, 1, 48, 70), r"k_T has dim .* but k \(2, 1, 70, 48\)", INVALID),
        ("dO_f16", laid_out(2, 2, 37), "dO_f16 has dim", INVALID),
        ("q", lambda x: x.set_reordering_type(TILED), "only a block scale can have", UNSUPPORTED),
    ],
)
def test_a_wrong_tensor_of_attention(port, change, message, unsupported):
    rig = cases.backward(Case(), REFERENCE)[0].rig
    change(rig.tensor(port))
    assert_reported(rig.graph, message, unsupported)


def test_scales_take_no_ragged_offset():
    rig = cases.forward(Case(lengths=((1, 2), (3, 4))), REFERENCE)[0].rig
    rig.tensor("descale_q").set_ragged_offset(rig.input("starts", (3,), torch.int32))
    assert_reported(rig.graph, "descale_q is ragged", UNSUPPORTED)


def quantize(graph, *arguments, dim=(4, 4, 64), dtype=E4M3):
    y, scale = graph.block_scale_quantize(graph.tensor(dim), *arguments)
    return y.set_output(True).set_data_type(dtype), scale


def dequantize(graph, *arguments, dim=(4, 2), **options):
    descale = graph.tensor(dim, data_type=E8M0, **options)
    return graph.block_scale_dequantize(graph.tensor((4, 64)), descale, *arguments).set_output(True)


def wide_values(graph):
    dim = (2, 1, 8, 160)
    (q, descale_q), (v, descale_v) = (quantize(graph, 32, axis, dim=dim) for axis in (3, 2))
    scales = descale_q, descale_q, descale_v.set_reordering_type(TILED)
    graph.sdpa_mxfp8(q, q, v, *scales, generate_stats=False)[0].set_output(True)


@pytest.mark.parametrize(
    ("add", "message", "unsupported"),
    [
        (lambda g: quantize(g, 0), "block_size is 0", INVALID),
        (lambda g: quantize(g, 2**70), "the limit is", UNSUPPORTED),
        (lambda g: quantize(g, 32, 3), "axis is 3", INVALID),
        (lambda g: quantize(g, 16, dtype=torch.half), "Y is HALF", UNSUPPORTED),
        (lambda g: quantize(g, 16, dim=(4, 7), dtype=FP4), "lies in pairs", UNSUPPORTED),
        (lambda g: quantize(g, 16, dtype=FP4)[0].set_stride((260, 65, 1)), "pairs", UNSUPPORTED),
        (lambda g: quantize(g, 16, dtype=FP4)[0].set_stride((512, 128, 2)), "pairs", UNSUPPORTED),
        (lambda g: quantize(g, 16, dtype=FP4)[0] * 2.0, "only block-scaled data", UNSUPPORTED),
        (lambda g: quantize(g, 32)[1].set_data_type(E5M2), "scale is FP8_E5M2", UNSUPPORTED),
        (lambda g: quantize(g, 32)[0].set_dim((4, 64, 4)), "Y is declared with dim", INVALID),
        (lambda g: quantize(g, 32)[1].set_dim((4, 4, 4)), r"must be \(4, 4, 2\)", INVALID),
        (lambda g: quantize(g, 2, 0)[1].set_reordering_type(TILED), "two axes", UNSUPPORTED),
        (lambda g: quantize(g, 2, 1, True)[0].set_stride((256, 64, 1)), "contiguous", INVALID),
        (lambda g: quantize(g, 32)[1] * 2.0, "only a block scale can be", UNSUPPORTED),
        (lambda g: dequantize(g, []), r"block_size is \[\]", INVALID),
        (lambda g: dequantize(g, [1, 1, 32]), "block_size is", INVALID),
        (lambda g: dequantize(g, [1, 0]), "block_size is", INVALID),
        (lambda g: dequantize(g, [32, 1]), r"must be \(1, 64\)", INVALID),
        (lambda g: dequantize(g, [32], True), "has no sign", INVALID),
        (lambda g: dequantize(g, [2, 32], reordering_type=TILED), "two axes", UNSUPPORTED),
        (wide_values, "more than 128 features", UNSUPPORTED),
    ],
)
def test_a_wrong_node(add, message, unsupported):
    graph = new_graph()
    add(graph)
    assert_reported(graph, message, unsupported)


def test_scores_cannot_be_quantised_in_a_callback():
    def score_mod(graph, s):
        return graph.block_scale_quantize(s, 32)[0].set_data_type(E4M3)

    graph, _ = attention(options={"score_mod": score_mod})
    assert_reported(graph, "a block spans several scores", UNSUPPORTED)


@pytest.mark.parametrize("build", [cases.forward, cases.backward])
@pytest.mark.parametrize(
    ("target", "options", "codes"),
    [
        ("sm_100", {}, set()),
        ("sm_80", {}, {"target"}),
        ("sm_120", {}, {"target"}),
        ("sm_100", {"is_tiled": False}, {"stride"}),
        ("sm_100", {"d_v": 40}, {"head_size"}),
    ],
)
def test_cudnn_s_verdict(build, target, options, codes):
    graph = build(Case(**{"d_v": 48} | options), REFERENCE)[0].rig.graph
    assert graph.check(target).ok
    assert {problem.code for problem in graph.check(target, rules="cudnn").problems} == codes


def test_cudnn_never_stores_what_it_dequantises():
    graph = new_graph()
    dequantize(graph, [32])
    assert graph.check().ok
    assert "must be virtual" in str(graph.check("sm_100", rules="cudnn"))
