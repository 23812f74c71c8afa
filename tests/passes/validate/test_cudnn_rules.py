import random
import re

import pytest

import sdpa_graph as sg
from sdpa_graph import data_type
from sdpa_graph.frontend.pygraph import builder_of
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.passes.validate import cudnn_rules
from tests.block_scales import cases as mxfp8
from tests.frontend.graphs import doubling, new_graph, required_ports
from tests.support.runners import REFERENCE

F, B, F8, B8 = "sdpa", "sdpa_backward", "sdpa_fp8", "sdpa_fp8_backward"
ALL = (F, B, F8, B8)
BATCH = 2
FLOAT, HALF, INT32, INT64 = data_type.FLOAT, data_type.HALF, data_type.INT32, data_type.INT64


def tensor(*dim, dtype=FLOAT):
    return lambda graph: graph.tensor(dim, data_type=dtype)


def random_dropout(p):
    return lambda graph: (p, *(tensor(1, 1, 1, 1, dtype=INT64)(graph) for _ in range(2)))


SCALAR, LENGTHS = tensor(1, 1, 1, 1), tensor(BATCH, 1, 1, 1, dtype=INT32)
SCORES, PREFIX_SUMS = tensor(1, 1, 128, 128), tensor(BATCH + 1, 1, 1, 1, dtype=INT32)
BOTH_LENGTHS = {"seq_len_q": LENGTHS, "seq_len_kv": LENGTHS}
PADDED = {"use_padding_mask": True, **BOTH_LENGTHS}
RAGGED = {"ragged": ["q"], **PADDED}
PAGED = {"paged_attention_k_table": LENGTHS}
CAUSAL, BOTTOM_RIGHT = {"right": 0}, {"use_causal_mask_bottom_right": True}
ALIBI = {"use_alibi_mask": True}
BIAS, D_BIAS = {"bias": SCORES}, {"bias": SCORES, "dBias": SCORES}
DROPOUT = {"dropout": random_dropout(0.1)}
DROPOUT_MASK = {"dropout": lambda graph: (SCORES(graph), SCALAR(graph))}
SINK = {"sink_token": tensor(1, 4, 1, 1)}
BLOCKS = {"block_mask": tensor(1, 1, 1, 1, dtype=data_type.UINT8)}
DETERMINISTIC = {"use_deterministic_algorithm": True}
SCORE_MOD = {"score_mod": lambda graph: lambda g, s: g.tanh(s)}
MAX_KEYS = "paged_attention_max_seq_len_kv"
TALL = {"s": (128, 64)}


def attention(
    method,
    h=(4, 4, 4),
    s=(128, 128),
    d=(128, 128),
    left=None,
    right=None,
    ragged=(),
    strided=(),
    types=(),
    dims=(),
    graph_types=(FLOAT, FLOAT),
    **options,
):
    """One node. An option that is a function is called with the graph, for its value."""
    graph = sg.pygraph("test", data_type.FP8_E4M3 if "fp8" in method else HALF, *graph_types)
    shapes = {"q": (BATCH, h[0], s[0], d[0]), "k": (BATCH, h[1], s[1], d[0])}
    shapes |= {"v": (BATCH, h[2], s[1], d[1]), "stats": (BATCH, h[0], s[0], 1)}
    shapes |= dict.fromkeys(("o", "dO"), (BATCH, h[0], s[0], d[1])) | dict(dims)
    tensors = {
        port: graph.tensor(shapes.get(port, (1, 1, 1, 1))) for port in required_ports(method)
    }
    types = {port: FLOAT for port in tensors if port == "stats" or "scale" in port} | dict(types)
    prefix = "" if "fp8" in method else "diagonal_band_"
    arguments = {f"{prefix}left_bound": left, f"{prefix}right_bound": right}
    arguments |= {} if "backward" in method else {"generate_stats": True}
    arguments |= {name: x(graph) if callable(x) else x for name, x in options.items()}
    for result in getattr(graph, method)(**tensors, **arguments):
        if result is not None:
            tensors[result.get_name().partition("::")[2]] = result.set_output(True)
    for port in tensors.keys() & types:
        tensors[port].set_data_type(types[port])
    for port in tensors.keys() & ragged:
        tensors[port].set_ragged_offset(PREFIX_SUMS(graph))
    for port in tensors.keys() & strided:
        tensors[port].set_stride([2 * step for step in tensors[port].get_stride()])
    return graph


def verdict(method, sm=90, **options):
    return attention(method, **options).check(f"sm_{sm}", rules="cudnn")


# The nodes, the problem, a graph that has it, and the change that takes it just inside the rule.
INVALID = [
    (ALL, "q has dim .* needs 4 axes", {"dims": {"q": (4, 128, 128)}}, {"dims": {}}),
    (ALL, "k has dim .* it must be", {"dims": {"k": (2, 4, 128, 64)}}, {"dims": {}}),
    (ALL, "no intermediate_data_type", {"graph_types": ()}, {"graph_types": [FLOAT]}),
    (ALL, "set without seq_len_q", PADDED | {"seq_len_q": None}, PADDED),
    (ALL, "would have no effect", BOTH_LENGTHS, PADDED),
    ((F, B, F8), "would have no effect", BOTH_LENGTHS, SCORE_MOD),
    (ALL, "seq_len_kv would have no effect in cuDNN", {"seq_len_kv": LENGTHS}, PADDED),
    (ALL, "probability is 1.0", {"dropout": random_dropout(1.0)}, DROPOUT),
    ((B, B8), "without sink_token", {"dSink_token": tensor()}, SINK),
    ((F, B), "right bound is -1", {"right": -1}, {"right": 0}),
    ((B,), "left bound is 0", {"left": 0}, {"left": 1}),
    ((F,), "block_mask and dropout and Stats", BLOCKS | DROPOUT, {"generate_stats": False}),
    ((F,), "block_mask and a dropout mask", BLOCKS | DROPOUT_MASK, {"block_mask": None}),
    ((F,), "block_mask and a compute", BLOCKS | {"graph_types": [FLOAT]}, {"block_mask": None}),
    ((F,), "and a compute", BLOCKS | {"compute_data_type": HALF}, {"compute_data_type": FLOAT}),
]
ENGINES = {engine.name: {"implementation": engine} for engine in sg.attention_implementation}
UNSUPPORTED = [
    ((F,), "COMPOSITE engine has no block_mask", BLOCKS | ENGINES["COMPOSITE"], ENGINES["UNIFIED"]),
    ((F,), "does not take dropout and Stats", DROPOUT | ENGINES["UNIFIED"], ENGINES["COMPOSITE"]),
    (ALL, r"k has stride \(.*, 2\)", {"strided": ["k"]}, {"strided": []}),
    (ALL, "(O|dV) has stride", {"strided": ["O", "dV"]}, {"strided": ["Stats"]}),
    (ALL, "4 query heads cannot share 3 key", {"h": (4, 3, 2)}, {"h": (4, 1, 2)}),
    (ALL, "and 3 value heads", {"h": (4, 2, 3)}, {"h": (4, 2, 4)}),
    ((F, B), "bias is BOOLEAN", {"bias": tensor(1, 1, 1, 1, dtype=data_type.BOOLEAN)}, BIAS),
    ((B,), "bias is BOOLEAN", D_BIAS | {"bias": tensor(1, dtype=data_type.BOOLEAN)}, BIAS),
    ((F8, B8), "(O|dK) is HALF", {"types": {"O": HALF, "dK": HALF}}, {"sm": 100}),
    ((F, B), r"\(60, 64\).* multiples of 8", {"d": (60, 64)}, {"d": (56, 64)}),
    ((F8, B8), "multiples of 16", {"sm": 100, "d": (64, 72)}, {"d": (64, 80)}),
    ((B, F8), "limit here is 256", {"d": (256, 272)}, {"d": (256, 256)}),
    *(
        ((B,), "limit here is 128", {"sm": sm, "d": (136, 128)}, {"d": (128, 128)})
        for sm in (80, 86, 89, 120)
    ),
    ((B,), "limit here is 128", {"sm": 120, "d": (192, 128)}, {"sm": 100}),
    ((B,), "above 128 cuDNN has only", {"sm": 100, "d": (192, 192)}, {"d": (256, 256)}),
    ((B,), "heads of 256 has no dBias", {"sm": 100, "d": (256, 256), **D_BIAS}, {"dBias": None}),
    ((F8, B8), r"only \(192, 128\)", {"sm": 100, "d": (144, 128)}, {"d": (192, 128)}),
    ((F8, B8), r"only \(192, 128\)", {"sm": 120, "d": (128, 144)}, {"d": (128, 128)}),
    ((B8,), r"only \(128, 128\)", {"d": (64, 64)}, {"sm": 100}),
    ((F, B, B8), r"left bound .* \(128\) than keys \(64\)", TALL | {"left": 8}, {"s": (64, 64)}),
    ((F, B, B8), "no left bound", TALL | {"left": 8}, PADDED),
    ((F, B, F8), "no bottom-right mask with more", {"sm": 100} | TALL | BOTTOM_RIGHT, PADDED),
    ((B8,), "128 queries and 64 keys", {"sm": 100} | TALL | BOTTOM_RIGHT | PADDED, {"s": (64, 64)}),
    ((B8,), "multiples of 64", {"sm": 100, "s": (32, 128)} | BOTTOM_RIGHT, {"s": (64, 128)}),
    ((B8,), "multiples of 64", {"sm": 100, "s": (64, 96)} | BOTTOM_RIGHT, {"s": (64, 128)}),
    ((F, B), "bottom-right mask with bias", BOTTOM_RIGHT | BIAS, {"bias": None}),
    ((F, B), "mask with use_alibi_mask", BOTTOM_RIGHT | ALIBI, {"use_alibi_mask": False}),
    (ALL, "mask with dropout", {"sm": 120} | BOTTOM_RIGHT | DROPOUT, {"dropout": None}),
    ((F, B, F8), "mask with dropout", {"sm": 120} | BOTTOM_RIGHT | DROPOUT_MASK, {"dropout": None}),
    ((F8, B8), "bottom-right mask only from sm_100", BOTTOM_RIGHT, {"sm": 100}),
    ((F, B), "is None, but cuDNN's ALiBi", ALIBI, CAUSAL),
    ((F, B), "is 1, but cuDNN's ALiBi", ALIBI | {"right": 1}, CAUSAL),
    ((F, B), "score_mod with right_bound", SCORE_MOD | CAUSAL, {"right": None}),
    ((F, B), "score_mod with left_bound", SCORE_MOD | {"left": 8}, {"left": None}),
    ((F, B), "score_mod with use_padding_mask", SCORE_MOD | PADDED, {"use_padding_mask": False}),
    ((F, B), "score_mod with use_alibi_mask", SCORE_MOD | ALIBI | CAUSAL, {"score_mod": None}),
    ((F, F8), r"ragged tensors \(v\) only with", {"ragged": ["v"]}, PADDED),
    ((F, F8), r"ragged tensors \(O\) only with", {"ragged": ["O"]}, SCORE_MOD),
    ((B,), "bound on ragged", {"ragged": ["o"], **CAUSAL}, PADDED),
    ((B,), "max_total_seq_len_kv only if", {"max_total_seq_len_kv": 0}, RAGGED),
    ((B,), "no dBias with ragged", {"sm": 100} | RAGGED | D_BIAS, {"sm": 90}),
    *(
        ((B,), message, {"sm": sm} | RAGGED | options, {"sm": 100})
        for sm in (86, 120)
        for message, options in (
            ("not deterministic with ragged", DETERMINISTIC),
            ("no ragged stats", {"ragged": ["q", "stats"]}),
        )
    ),
    ((F8,), "no ragged tensors", {"sm": 120} | RAGGED, {"sm": 100}),
    ((B8,), r"no ragged tensors \(dK\)", PADDED | {"ragged": ["dK"]}, {"sm": 100}),
    ((F,), "paged cache only with both", PAGED, PADDED),
    ((F,), "is 128, but nothing is paged", PADDED | {MAX_KEYS: 128}, PAGED),
    ((F,), "bias has dim .* is 128", PADDED | PAGED | {MAX_KEYS: 128, "bias": SCALAR}, BIAS),
    ((F,), "starts at sm_80", {"sm": 75}, {"sm": 80}),
    ((F8, B8), "starts at sm_90", {"sm": 89}, {"sm": 90}),
    ((F,), "sink_token with 1 query", {"s": (1, 128)} | SINK, {"s": (2, 128)}),
    ((F8,), "takes no bias", BIAS, {"bias": None}),
    ((B,), "1 query and 1 key", {"s": (1, 1)}, {"s": (1, 2)}),
    *(
        ((B,), "not deterministic with", {"sm": 100} | DETERMINISTIC | options, {"sm": 90})
        for options in (D_BIAS, DROPOUT, ALIBI | CAUSAL)
    ),
    ((B8,), "is 0.1, but .* no dropout", {"sm": 100} | DROPOUT, {"sm": 120}),
]
# The nodes, what the problem names, and options that the native rules accept.
ONLY_NATIVE = [
    (ALL, "mask_mod", {"mask_mod": lambda graph: lambda g, b, h, i, j: i >= j}),
    (ALL, "attn_mask", {"attn_mask": tensor(1, 1, 128, 128, dtype=data_type.BOOLEAN)}),
    (ALL, "alibi_slopes", {"alibi_slopes": SINK["sink_token"], **CAUSAL}),
    ((F, F8), "kv_splits", {"kv_splits": 2}),
    ((F, F8), "kv_split_size", {"kv_split_size": 64}),
    ((F, B), "descale_k", {"descale_k": SCALAR}),
    ((F, B), "descale_v", {"descale_v": SCALAR}),
    ((B, F8, B8), "block_mask", BLOCKS),
    (ALL, "stats_residual", {"stats_residual": tensor(BATCH, 4, 128, 1)}),
    ((B, B8), "dStats", {"dStats": tensor(BATCH, 4, 128, 1)}),
    *(
        (
            (B, B8),
            f"cu_seq_len_{x}",
            PADDED | {f"seq_len_{x}": None, f"cu_seq_len_{x}": PREFIX_SUMS},
        )
        for x in ("q", "kv")
    ),
    ((B, B8), "paged_attention_k_table", PAGED),
    ((B, B8), "paged_attention_v_table", {"paged_attention_v_table": LENGTHS}),
    ((B, B8), MAX_KEYS, PAGED | {MAX_KEYS: 128}),
    ((B8,), "bias", BIAS),
    ((B8,), "dBias", D_BIAS),
    ((B8,), "use_alibi_mask", ALIBI),
    ((B8,), "rng_dump", DROPOUT | {"rng_dump": tensor(BATCH, 4, 128, 128)}),
    ((B8,), "score_mod", SCORE_MOD),
    ((B8,), "score_mod_bprop", SCORE_MOD | {"score_mod_bprop": SCORE_MOD["score_mod"]}),
    ((F, B), "q is FLOAT", {"types": dict.fromkeys(("q", "k", "v", "dO"), FLOAT)}),
    ((F, B), "k is FP8_E4M3", {"types": {"k": data_type.FP8_E4M3}}),
    ((F8, B8), "q is HALF", {"types": {"q": HALF, "dO": HALF}}),
    ((F8, B8), "descale_q has dim", {"dims": {"descale_q": (1, 4, 1, 1)}}),
    (ALL, "attn_scale has dim", {"attn_scale": SINK["sink_token"]}),
]
ONLY_CUDNN = [
    ((F,), {"d": (640, 640)}),
    ((F, F8, B8), {"left": -1}),
    ((F8, B8), {"right": -1}),
    ((B,), {"ragged": ["q"]}),
    ((F, B, F8), {"rng_dump": tensor(BATCH, 4, 128, 128)}),
    (ALL, {"compute_data_type": HALF}),
]


def for_each_node(rows):
    return [(method, *rest) for methods, *rest in rows for method in methods]


EDGES = [(*row, False) for row in for_each_node(INVALID)]
EDGES += [(*row, True) for row in for_each_node(UNSUPPORTED)]


@pytest.mark.parametrize(("method", "message", "outside", "change", "unsupported"), EDGES)
def test_both_sides_of_each_rule(method, message, outside, change, unsupported):
    (problem, *_) = problems = verdict(method, **outside).problems
    assert [p.unsupported for p in problems] == [unsupported], problems
    assert re.search(message, problem.message)
    assert "test_cudnn_rules.py" in problem.source
    assert verdict(method, **outside | change).problems == ()


@pytest.mark.parametrize(("method", "name", "options"), for_each_node(ONLY_NATIVE))
def test_our_own_options_are_not_in_cudnn(method, name, options):
    problems = verdict(method, **options).problems
    assert any(re.match(rf"{name}\b.* not in cuDNN", p.message) for p in problems), problems
    assert all(p.fix.endswith("the native rules accept the graph on sm_90") for p in problems)
    assert all(p.unsupported for p in problems)


@pytest.mark.parametrize("method", [B, B8])
def test_captured_gradients_are_not_in_cudnn(method):
    biases = []
    bias = {"bias": lambda graph: biases.append(SCORES(graph)) or biases[0]}
    report = verdict(method, **bias, captured_gradients=lambda graph: {biases[0]: SCORES(graph)})
    assert f"captured_gradients is not in cuDNN's {method}" in str(report)


def test_the_cases_above_break_every_rule():
    said = [verdict(method, **outside) for method, _, outside, *_ in EDGES]
    said += [verdict(method, **options) for method, _, options in for_each_node(ONLY_NATIVE)]
    plain_scales = mxfp8.forward(mxfp8.Case(is_tiled=False), REFERENCE)[0].rig
    plain_scales.tensor("descale_q").set_stride((148, 74, 1, 37))
    said.append(plain_scales.graph.check("sm_90", rules="cudnn"))
    messages = {problem.message for report in said for problem in report.problems}
    for rule in cudnn_rules.RULES:
        pattern = ".+".join(map(re.escape, re.split(r"\{.*?\}", rule.message)))
        assert any(re.fullmatch(pattern, message) for message in messages), rule.message


@pytest.mark.parametrize(("method", "options"), for_each_node(ONLY_CUDNN))
def test_what_only_the_native_rules_refuse_is_ok(method, options):
    assert verdict(method, **options).ok
    assert not attention(method, **options).check("sm_90").ok


@pytest.mark.parametrize("method", [F, F8])
def test_the_arguments_of_later_releases_are_cudnn_s(method):
    lengths = {"use_padding_mask": True, "cu_seq_len_q": PREFIX_SUMS, "cu_seq_len_kv": PREFIX_SUMS}
    assert verdict(method, **lengths, **PAGED, stats_use_log2=True, max_total_seq_len_q=99).ok


def test_the_fp8_forward_takes_a_maximum_without_pages():
    assert verdict(F8, **{MAX_KEYS: 128}).ok


def test_a_fix_says_where_each_set_of_rules_accepts_the_graph():
    (problem,) = verdict(B8, sm=80, d=(64, 64)).problems[-1:]
    assert problem.fix == (
        "use 16-bit attention; cuDNN accepts the node on sm_100, sm_120; "
        "the native rules accept the graph on sm_89, sm_90, sm_100, sm_120, gfx942, gfx950"
    )
    (problem,) = verdict(B, d=(640, 640)).problems
    assert problem.fix == "use narrower heads"


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "sm_", "{found}"])
def test_only_nvidia_s_targets_are_cudnn_s(target):
    report = attention(F).check(target, rules="cudnn")
    (problem,) = report.problems
    assert (report.target, problem.unsupported) == (target, True)
    assert f"{target!r} is not one" in problem.message


def test_other_nodes_pass_unless_cudnn_lacks_them():
    graph, x, _ = doubling()
    assert graph.check("sm_80", rules="cudnn").ok
    x[0, graph.gen_index(x, 1) // 2].set_output(True)
    messages = [problem.message for problem in graph.check("sm_80", rules="cudnn").problems]
    assert messages == ["floor_div is not in cuDNN", "gather is not in cuDNN"]


def test_an_empty_tensor_or_graph_is_not_ok():
    assert "q has dim (2, 4, 0, 128), but cuDNN has no empty" in str(verdict(F, s=(0, 128)))
    assert "it has no output" in str(new_graph().check("sm_90", rules="cudnn"))


def test_a_broken_structure_comes_alone():
    graph = attention(B, d=(60, 60), dBias=lambda graph: graph.exp(SCORES(graph)))
    assert graph.check("sm_90", rules="cudnn") == graph.check("sm_90")


def test_the_verdict_changes_nothing_and_unknown_rules_are_refused():
    graph = attention(F, d=(60, 60))
    assert not graph.check(rules="cudnn").ok
    graph.validate()
    with pytest.raises(ValueError, match='"native" or "cudnn"'):
        graph.check(rules="ck")


def test_no_misshapen_graph_makes_it_raise():
    draw = random.Random(0)
    for method, _, outside, *_ in EDGES * 3:
        graph = attention(method, **{key: x for key, x in outside.items() if key != "sm"})
        for view in draw.sample(builder_of(graph).views, 2):
            sizes = draw.choices([-1, 0, 1, 1, 2, 3, 128, 128], k=draw.choice([0, 1, 3, 4, 4, 5]))
            draw.choice([view.set_dim, view.set_dim, view.set_stride])(sizes)
        target = draw.choice(list(TARGETS))
        assert graph.check(target, rules="cudnn").target == target
