import inspect

import pytest
import torch

import sdpa_graph as sg
from tests.frontend.graphs import METHODS, attention, attention_inputs, new_graph, required_ports

CUDNN_ORDER = {
    "sdpa": """q k v is_inference attn_scale bias block_mask use_alibi_mask use_padding_mask
        seq_len_q seq_len_kv use_causal_mask use_causal_mask_bottom_right sliding_window_length
        diagonal_alignment diagonal_band_left_bound diagonal_band_right_bound dropout rng_dump
        paged_attention_k_table paged_attention_v_table paged_attention_max_seq_len_kv
        compute_data_type name score_mod generate_stats implementation score_max score_sum_exp
        sink_token unfuse_fma""",
    "sdpa_backward": """q k v o dO stats attn_scale bias dBias use_alibi_mask use_padding_mask
        seq_len_q seq_len_kv max_total_seq_len_q max_total_seq_len_kv use_causal_mask
        use_causal_mask_bottom_right sliding_window_length diagonal_alignment
        diagonal_band_left_bound diagonal_band_right_bound dropout rng_dump
        use_deterministic_algorithm compute_data_type name score_mod score_mod_bprop sink_token
        dSink_token""",
    "sdpa_fp8": """q k v descale_q descale_k descale_v descale_s scale_s scale_o is_inference
        attn_scale bias use_alibi_mask use_padding_mask seq_len_q seq_len_kv use_causal_mask
        use_causal_mask_bottom_right sliding_window diagonal_alignment left_bound right_bound
        dropout rng_dump paged_attention_k_table paged_attention_v_table
        paged_attention_max_seq_len_kv compute_data_type name fn generate_stats score_max
        score_sum_exp sink_token""",
    "sdpa_fp8_backward": """q k v o dO stats descale_q descale_k descale_v descale_o descale_dO
        descale_s descale_dP scale_s scale_dQ scale_dK scale_dV scale_dP attn_scale
        use_padding_mask seq_len_q seq_len_kv use_causal_mask use_causal_mask_bottom_right
        diagonal_alignment left_bound right_bound use_deterministic_algorithm dropout
        compute_data_type name sink_token dSink_token""",
}
NOT_OPTIONS = ("self", "is_inference", "generate_stats")


def parameters(method):
    return inspect.signature(getattr(sg.pygraph, method)).parameters


def some_value(argument, tensor):
    if argument.startswith("use_") or argument in ("unfuse_fma", "stats_use_log2"):
        return True
    is_count = any(
        word in argument for word in ("bound", "window", "max_seq", "max_total", "split")
    )
    is_callback = argument in ("fn", "score_mod", "score_mod_bprop", "mask_mod")
    return {
        "diagonal_alignment": sg.diagonal_alignment.BOTTOM_RIGHT,
        "compute_data_type": sg.data_type.FLOAT,
        "name": "attention",
        "implementation": sg.attention_implementation.UNIFIED,
        "dropout": (0.1, tensor, tensor),
        "captured_gradients": {tensor: tensor},
    }.get(argument, 3 if is_count else (lambda graph, x, *_: x) if is_callback else tensor)


@pytest.mark.parametrize("method", METHODS)
def test_positional_arguments_are_in_cudnn_order(method):
    positional = [p.name for p in parameters(method).values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["self", *CUDNN_ORDER[method].split()]


@pytest.mark.parametrize(
    ("method", "argument"),
    [
        (method, argument)
        for method in METHODS
        for argument in parameters(method)
        if argument not in (*NOT_OPTIONS, *required_ports(method))
    ],
)
def test_each_argument_leaves_its_mark_on_the_graph(method, argument):
    keys = []
    for is_given in (False, True):
        graph, arguments = attention_inputs(method)
        option = {argument: some_value(argument, arguments["q"])} if is_given else {}
        getattr(graph, method)(**arguments, **option)
        keys.append(graph.key())
    assert keys[0] != keys[1]


def test_all_four_methods_take_the_same_options():
    spellings = {"left_bound", "right_bound", "sliding_window", "fn"}
    for wide, narrow in (("sdpa", "sdpa_fp8"), ("sdpa_backward", "sdpa_fp8_backward")):
        difference = parameters(wide).keys() ^ parameters(narrow).keys()
        assert all(
            any(word in name for word in spellings) or name in required_ports(narrow)
            for name in difference
        )


@pytest.mark.parametrize(
    "callback",
    [lambda g, s: g.exp(s) + None, lambda g, s: "s", 7],
    ids=["raises", "text", "no function"],
)
def test_a_callback_that_fails_adds_nothing(callback):
    graph, arguments = attention_inputs()
    before = graph.to_json()
    with pytest.raises(TypeError, match=r"score_mod|operand"):
        graph.sdpa(**arguments, score_mod=callback)
    assert graph.to_json() == before


def test_a_callback_sees_the_shape_of_the_scores():
    seen = []
    attention(options={"score_mod": lambda g, s: seen.append(s.get_dim()) or s})
    assert seen == [[2, 4, 16, 16]]


def test_in_sdpa_backward_the_later_of_two_bounds_wins():
    late, both = (
        attention("sdpa_backward", options={"diagonal_band_left_bound": 5} | more)[0].to_json()
        for more in ({}, {"sliding_window_length": 9})
    )
    assert late == both


@pytest.mark.parametrize("method", METHODS)
def test_right_bound_zero_is_the_causal_mask(method):
    bound = "right_bound" if "fp8" in method else "diagonal_band_right_bound"
    by_bound, by_flag, unmasked = (
        attention(method, options=options)[0].to_json()
        for options in ({bound: 0}, {"use_causal_mask": True}, {"use_causal_mask": None})
    )
    assert by_bound == by_flag != unmasked


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"generate_stats": None}, "exactly one of"),
        ({"is_inference": False}, "exactly one of"),
        ({"attn_scale": 1}, "attn_scale must be a float"),
        ({"diagonal_band_right_bound": 0.0}, "must be an integer"),
        ({"use_causal_mask": True, "diagonal_band_right_bound": 0}, "same edge"),
        ({"use_causal_mask": True, "use_causal_mask_bottom_right": True}, "same edge"),
        ({"sliding_window_length": 4, "diagonal_band_left_bound": 4}, "same edge"),
        (
            {"use_causal_mask": True, "diagonal_alignment": sg.diagonal_alignment.BOTTOM_RIGHT},
            "top left",
        ),
        ({"dropout": 0.1}, "dropout must be"),
        ({"dropout": (0.1, 7, 0)}, "dropout must be"),
    ],
)
def test_malformed_options_raise_as_in_cudnn(options, message):
    with pytest.raises(RuntimeError, match=message):
        attention(options=options)


@pytest.mark.parametrize(
    "options",
    [{"dropout_p": 0.1}, {"use_causal_mask": "no"}, {"implementation": "AUTO"}, {"q": None}],
    ids=str,
)
def test_unknown_and_mistyped_arguments_are_type_errors(options):
    with pytest.raises(TypeError, match=rf"\b{next(iter(options))}\b"):
        attention(options=options)


@pytest.mark.parametrize("options", [{"is_inference": True}, {"generate_stats": False}], ids=str)
def test_inference_has_no_stats(options):
    graph, arguments = attention_inputs("sdpa_fp8")
    del arguments["generate_stats"]
    results = graph.sdpa_fp8(**arguments, **options, name="n")
    names = [None if result is None else result.get_name() for result in results]
    assert names == ["n::O", None, "n::amax_s", "n::amax_o"]


def test_results_come_in_cudnn_order():
    graph, arguments = attention_inputs("sdpa_fp8_backward")
    ports = ["dQ", "dK", "dV", "amax_dQ", "amax_dK", "amax_dV", "amax_dP"]
    names = [result.get_name() for result in graph.sdpa_fp8_backward(**arguments)]
    assert names == [f"sdpa_fp8_backward.0::{port}" for port in ports]


def test_the_long_names_are_aliases():
    assert sg.pygraph.scaled_dot_product_flash_attention is sg.pygraph.sdpa
    assert sg.pygraph.scaled_dot_product_flash_attention_backward is sg.pygraph.sdpa_backward


@pytest.mark.parametrize("backend", ["reference", "interpreter"])
@pytest.mark.parametrize("side", ["q", "kv"])
def test_the_lengths_of_one_side_need_no_flag(side, backend):
    q, k, v = torch.randn(3, 2, 2, 16, 16, generator=torch.Generator().manual_seed(0))
    lengths = torch.tensor([5, 11], dtype=torch.int32).view(2, 1, 1, 1)
    graph = new_graph(backend=backend)
    given = {f"seq_len_{side}": graph.tensor_like(lengths, "lengths")}
    o, _ = graph.sdpa(*map(graph.tensor_like, (q, k, v)), generate_stats=False, **given)
    o.set_output(True).set_name("o")

    is_live = torch.arange(16) < lengths
    mask = is_live if side == "kv" else None
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=1.0)
    if side == "q":
        expected *= is_live.mT
    for loaded in (graph, sg.from_json(repr(graph), backend=backend)):
        torch.testing.assert_close(loaded(q=q, k=k, v=v, lengths=lengths)["o"], expected)
