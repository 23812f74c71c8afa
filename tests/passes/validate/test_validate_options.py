"""What `validate` says about attention's options, callbacks, gathers and ragged tensors."""

import pytest

from sdpa_graph import data_type
from tests.frontend.graphs import DIM, attention_inputs, doubling
from tests.passes.validate.reports import INVALID, UNSUPPORTED, assert_reported

SCORES = (2, 4, 16, 16)


def ints(g, *dim, dtype=data_type.INT32):
    return g.tensor(dim, data_type=dtype)


def floats(g, *dim):
    return g.tensor(dim, data_type=data_type.FLOAT)


def padding(g):
    lengths = ints(g, 2, 1, 1, 1)
    return {"use_padding_mask": True, "seq_len_q": lengths, "seq_len_kv": lengths}


def residual(g):
    return {"stats_residual": floats(g, 2, 4, 16, 1)}


def finished(method, options):
    graph, arguments = attention_inputs(method)
    getattr(graph, method)(**arguments | options(graph))[0].set_output(True)
    return graph


@pytest.mark.parametrize("method", ["sdpa", "sdpa_backward"])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda g: {"bias": floats(g, 2, 3, 16, 16)}, r"broadcast to the scores' \(2, 4, 16, 16\)"),
        (lambda g: {"bias": ints(g, *SCORES)}, "bias is INT32"),
        (lambda g: {"attn_mask": floats(g, *SCORES)}, "attn_mask is FLOAT, but must be BOOLEAN"),
        (lambda g: {"alibi_slopes": floats(g, 4)}, r"broadcast to \(2, 4, 1, 1\)"),
        (lambda g: {"sink_token": floats(g, 1, 2, 1, 1)}, "sink_token has dim"),
        (lambda g: {"block_mask": ints(g, 2, 4, 1, 2, dtype=data_type.UINT8)}, r"\(2, 4, 1, 1\)"),
        (lambda g: {"diagonal_band_left_bound": -1}, "left bound is -1"),
        (lambda g: {"diagonal_band_right_bound": -1}, "right bound is -1"),
        (lambda g: {"dropout": (1.0, ints(g, 1), ints(g, 1))}, "probability is 1.0"),
        (lambda g: {"dropout": (0.5, floats(g, 1), ints(g, 1))}, "seed is FLOAT"),
        (lambda g: {"dropout": (0.5, ints(g, 2), ints(g, 1))}, r"seed has dim \(2,\)"),
        (lambda g: {"rng_dump": floats(g, *SCORES)}, "rng_dump is given without dropout"),
        (lambda g: {"max_total_seq_len_q": 9}, "must bound the sum of seq_len_q"),
        (lambda g: padding(g) | {"cu_seq_len_q": ints(g, 3)}, "give the same lengths"),
        (lambda g: {"cu_seq_len_kv": ints(g, 2)}, r"must be \(3, 1, 1, 1\)"),
        (lambda g: {"paged_attention_max_seq_len_kv": 9}, "nothing is paged"),
        (lambda g: {"paged_attention_k_table": ints(g, 3, 1, 1, 1)}, "pages of 16 need"),
        (lambda g: {"paged_attention_k_table": ints(g, 2)}, "needs 4 axes"),
        (lambda g: {"k": g.tensor(DIM[1:]), "score_mod": lambda g, s: s * 2}, "needs 4 axes"),
        (lambda g: {"score_mod": lambda g, s: floats(g, 5)}, "score_mod has dim"),
        (lambda g: {"descale_k": floats(g, 1, 3, 1, 1)}, "or per head"),
    ],
)
def test_options_of_both_directions(method, options, message):
    assert_reported(finished(method, options), message, INVALID)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sdpa", lambda g: {"kv_splits": 2, "kv_split_size": 8}, "both given"),
        ("sdpa", lambda g: {"kv_splits": 0}, "kv_splits is 0"),
        ("sdpa", lambda g: {"generate_stats": False, "stats_use_log2": True}, "no effect"),
        ("sdpa", lambda g: {"score_max": floats(g, 2, 4, 1, 1)}, "the inputs give"),
        ("sdpa", lambda g: residual(g) | {"generate_stats": False}, "without Stats"),
        ("sdpa", lambda g: residual(g) | {"stats_use_log2": True}, "both given"),
        ("sdpa_backward", lambda g: {"stats_residual": floats(g, 2, 4, 1, 1)}, "residual has dim"),
        (
            "sdpa_backward",
            lambda g: residual(g) | {"stats": g.tensor((2, 4, 16, 1), data_type=data_type.HALF)},
            "but Stats are HALF",
        ),
        ("sdpa_backward", lambda g: {"dSink_token": floats(g, 1, 4, 1, 1)}, "without sink_token"),
        ("sdpa_backward", lambda g: {"dBias": floats(g, 2, 2, 16, 16)}, "dBias has dim"),
        (
            "sdpa_backward",
            lambda g: {"bias": ints(g, 16, dtype=data_type.BOOLEAN), "dBias": floats(g, 16)},
            "has no gradient",
        ),
        (
            "sdpa_backward",
            lambda g: {"captured_gradients": {floats(g, 3): floats(g, 3)}},
            "reaches the scores through neither",
        ),
    ],
)
def test_options_of_one_direction(method, options, message):
    assert_reported(finished(method, options), message, INVALID)


def test_a_tensor_of_a_callback_stays_inside_it():
    graph, arguments = attention_inputs()
    leaked = []
    graph.sdpa(**arguments, score_mod=lambda g, s: leaked.append(s * 2) or s)[0].set_output(True)
    graph.sdpa(**arguments, bias=leaked[0])[0].set_output(True)
    leaked[0].set_output(True)
    assert [problem.message.rpartition(", ")[2] for problem in graph.check("sm_90").problems] == [
        "but not virtual",
        "which belongs to another callback",
    ]


@pytest.mark.parametrize(
    ("offsets", "options", "message", "unsupported"),
    [
        (lambda g: ints(g, 3), lambda g: {}, "no attention node gives the lengths", INVALID),
        (lambda g: ints(g, 2), padding, r"INT32 with dim \(2,\)", INVALID),
        (lambda g: floats(g, 3), padding, "ragged offset is FLOAT", INVALID),
        (lambda g: ints(g, 3) * 2, padding, "computed in the graph", UNSUPPORTED),
    ],
)
def test_ragged_tensors(offsets, options, message, unsupported):
    graph = finished("sdpa", lambda g: options(g) | {"q": g.tensor(DIM, ragged_offset=offsets(g))})
    assert_reported(graph, message, unsupported)


def test_without_attention_offsets_must_count_rows():
    graph = doubling()[0]
    x = graph.tensor(DIM, ragged_offset=ints(graph, DIM[0] + 1))
    graph.neg(x).set_output(True)
    (problem,) = graph.check("sm_90").problems
    assert "set ragged_offset_multiplier to the rows' stride" in problem.fix
    x.set_ragged_offset_multiplier(DIM[3])
    assert not graph.check("sm_90").problems


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, x: x[0], r"1 indices for dim \(4, 8\)"),
        (lambda g, x: x[0, x], "index_1 is FLOAT"),
        (lambda g, x: x[ints(g, 2), ints(g, 3)], "do not broadcast"),
        (lambda g, x: x.set_ragged_offset(ints(g, 5)), "only a tensor with 4 axes"),
        (lambda g, x: x.set_ragged_offset_multiplier(2), "multiplier is 2"),
    ],
)
def test_gathers_and_offsets_elsewhere(build, message):
    graph, x, _ = doubling()
    build(graph, x)
    assert_reported(graph, message, INVALID)
