"""However long a mod is, no score reaches memory, and planning follows its length."""

import sys
import warnings
from itertools import count

import pytest
import torch

import sdpa_graph
from sdpa_graph.backends.triton.emit import emit
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.pytorch.tracing import callbacks, trace
from tests.pytorch.support import GPU, INTERPRETER, on
from tests.pytorch.tracing.support import assert_matches
from tests.support.sweeps import slow, sweep

HEADS, TOKENS = 16, 8192
GROUPS = torch.zeros(TOKENS, dtype=torch.int64)
TABLE = torch.zeros(HEADS, TOKENS)


def planned(score_mod=None, mask_mod=None, backward=True, target="sm_90"):
    """The forward and the backward, with the gradient of each captured float."""
    program, tensors, integers = trace(score_mod, mask_mod)
    graph = sdpa_graph.pygraph(
        io_data_type=torch.bfloat16,
        intermediate_data_type=torch.float32,
        target=target,
        backend="triton",
    )
    scalars = [graph.tensor_scalar(n, sdpa_graph.scalar_type.RUNTIME_PARAM) for n in integers]
    captured = {graph.tensor(x.shape, data_type=x.dtype): x for x in tensors}
    score_mod, mask_mod = callbacks(program, [*captured], scalars)
    mods = {"score_mod": score_mod, "mask_mod": mask_mod}
    q, k, v, d_o = (graph.tensor((1, HEADS, TOKENS, 64)) for _ in range(4))
    o, stats = graph.sdpa(q, k, v, generate_stats=True, **mods)
    floats = {port: x for port, x in captured.items() if x.is_floating_point()}
    wanted = {port: graph.tensor(x.shape, data_type=x.dtype) for port, x in floats.items()}
    results = [o, stats]
    if backward:
        results += graph.sdpa_backward(q, k, v, o, d_o, stats, captured_gradients=wanted, **mods)
    for result in results:
        result.set_output(True)
    plan = compilation_of(graph).plan
    assert plan.kernels.stages
    return plan


def chain(link, length):
    def score_mod(score, b, h, i, j):
        for n in range(length):
            score = link(score, n, h, i, j)
        return score

    return score_mod


def every_other_bit(x):
    return sum((x >> 2 * bit & 1) << bit for bit in range(15))


def morton_window(b, h, i, j):
    gaps = [abs(every_other_bit(i >> odd) - every_other_bit(j >> odd)) for odd in (0, 1)]
    return (gaps[0] <= 6) & (gaps[1] <= 6)


LINKS = {
    "residual": lambda s, n, h, i, j: s + s.tanh() * 0.01,
    "choices": lambda s, n, h, i, j: torch.where(i ^ j == n, s * 2.0, s),
    "lookups": lambda s, n, h, i, j: s + TABLE[h, j + n],
}
MODS = {
    "groups": {"mask_mod": lambda b, h, i, j: (GROUPS[i] & GROUPS[j]) != 0},
    "morton": {"mask_mod": morton_window},
    "ignores the score": {"score_mod": lambda s, b, h, i, j: TABLE[h, i - j]},
    "constant": {"score_mod": lambda s, b, h, i, j: 0.0},
    "residual": {"score_mod": chain(LINKS["residual"], 200)},
    "choices": {"score_mod": chain(LINKS["choices"], 100)},
    "lookups": {"score_mod": chain(LINKS["lookups"], 40)},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", sweep(MODS, quick=["choices", "lookups"]))
def test_no_score_reaches_memory(name):
    plan = planned(**MODS[name]).kernels
    assert plan.workspace_bytes < TOKENS**2
    assert {"fwd", "bwd_dot_do_o"} <= {stage.name for stage in plan.stages}


@pytest.mark.parametrize("index", [lambda i, j: j, lambda i, j: i - j], ids=["row", "distance"])
def test_a_longer_vector_takes_no_more_kernels(index):
    def stages_for(length):
        left, right = torch.zeros(2, TOKENS, length)
        plan = planned(lambda s, b, h, i, j: s + left[i] @ right[index(i, j)])
        return sum(stage.name == "sweep" for stage in plan.kernels.stages)

    assert stages_for(9) == stages_for(24) == 2


@pytest.mark.slow
def test_a_long_chain_of_lookups_is_emitted():
    def score_mod(score, b, h, i, j):
        return score + chain(lambda x, *_: GROUPS[x], 250)(j, b, h, i, j)

    plan = planned(score_mod, backward=False).kernels
    assert emit(plan.stages[-1]).text.count("tl.load") > 250


def test_a_plan_that_does_keep_scores_warns():
    def explain(features):
        graph = sdpa_graph.pygraph("by hand", torch.bfloat16, torch.float32, target="sm_90")
        q, k = graph.tensor((1, 1, TOKENS, features)), graph.tensor((1, 1, features, TOKENS))
        (graph.exp(q @ k) @ graph.tensor((1, 1, TOKENS, 64))).set_output(True)
        graph.explain()

    with pytest.warns(RuntimeWarning, match="kept in workspace"):
        explain(1024)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        explain(64)


@pytest.mark.slow
def test_each_further_op_takes_as_many_calls():
    def calls_for(length):
        calls = count()
        sys.setprofile(lambda *_: next(calls))
        try:
            planned(chain(LINKS["residual"], length))
        finally:
            sys.setprofile(None)
        return next(calls)

    assert calls_for(140) < 2.1 * calls_for(70)


def hashed(b, h, i, j):
    return chain(lambda x, *_: x * 31 ^ x >> 3, 110)(i + j, b, h, i, j) % 5 != 0


def wavy(score, b, h, i, j):
    return chain(lambda s, *_: s.sin().bfloat16().float() + s, 4)(score + TABLE[h, j], b, h, i, j)


@pytest.mark.offline
@pytest.mark.parametrize("target", ["sm_90", slow("gfx950")])
def test_a_long_run_of_ops_is_compiled_once_and_called(target):
    binaries = planned(wavy, hashed, target=target).compile()
    calling = [binary for binary in binaries if "map_elementwise" in binary.hook_source]
    assert len(calling) >= 3  # forward, backward and the table's gradient
    assert all("piece_0" in binary.assembly for binary in calling)


@on(INTERPRETER, GPU)
@pytest.mark.slow
def test_the_results_of_a_long_mod(backend, device):
    def score_mod(t, score, b, h, i, j):
        bent = chain(LINKS["residual"], 45)(score + t.table[h, i - j], b, h, i, j)
        return bent * t.slopes[h].sigmoid()

    def mask_mod(t, *at):
        return morton_window(*at) & hashed(*at)

    assert_matches(score_mod, mask_mod, backend, device, batch=1, keys=20)


@on(INTERPRETER, GPU)
def test_the_results_of_a_mod_that_ignores_the_score(backend, device):
    def score_mod(t, score, b, h, i, j):
        return t.table[h, i - j]

    assert_matches(score_mod, lambda t, b, h, i, j: i >= j, backend, device, batch=1)
