"""MXFP8 attention gives what the float64 oracle does, and keeps no scores."""

from dataclasses import replace

import pytest
import torch

from sdpa_graph.nodes.sizes import is_traced
from sdpa_graph.nodes.targets import TARGETS
from sdpa_graph.passes import pipeline
from sdpa_graph.passes.expand import expand
from tests.block_scales import cases, oracle
from tests.block_scales.cases import E4M3, E5M2, E8M0, TILED, Case, Trial
from tests.fuzz.test_targets import assert_compiles
from tests.support.checks import assert_amax, assert_stats, assert_within_twice_plain
from tests.support.memory import DENSE
from tests.support.reports import outcome
from tests.support.runners import (
    FASTEST,
    GPU,
    INTERPRETER,
    MODELLED,
    NOT_HOPPER,
    PORTABLE,
    REFERENCE,
    cases_on,
    on,
)
from tests.support.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("error:.*kept in workspace")

_LENGTHS = (129, 0, 5, 20), (7, 9, 140, 128)
_LONG_RAGGED = Case((2, 2, 1), 130, 140, 136, 48, batch=4, lengths=_LENGTHS, is_ragged=True)
CASES = {
    "ragged": _LONG_RAGGED,
    "ragged_plain_scales": replace(_LONG_RAGGED, is_tiled=False, right=0, d=32),
    "odd": Case(heads=(4, 2, 1), dtype=E5M2, is_tiled=False, left=9, right=3, has_dropout=True),
    "padded": Case(right=0, is_bottom_right=True, lengths=((37, 20), (70, 11)), has_sink=True),
    "planes": Case(s_q=130, s_kv=161, d=192, d_v=144, batch=1, heads=(2, 2, 2), right=0),
    "plain": Case(s_q=200, s_kv=129, d=128, d_v=128, result_dtype=torch.bfloat16),
    "one_query": Case(s_q=1, s_kv=300, d=64, d_v=64, heads=(4, 1, 1), result_dtype=torch.float16),
}
RUNS = cases_on(
    ((REFERENCE, *GPU), CASES),
    ((INTERPRETER,), ["odd", "padded", "planes", "ragged"]),
    ((MODELLED,), ["padded", "ragged_plain_scales"]),
    slow=["ragged", "ragged_plain_scales"],
)
ONE_TILE = Case(heads=(1, 1, 1), s_q=128, s_kv=128, d=32, d_v=32, right=0)
DIRECTIONS = pytest.mark.parametrize("build", [cases.forward, cases.backward])


def assert_matches(got, exact, plain, dtype):
    for name, result in got.items():
        if name == "Stats":
            assert_stats(result, exact[name])
        elif name.startswith("amax_"):
            assert_amax(name, result, [exact[name.removeprefix("amax_")].abs().max()])
        else:
            assert_within_twice_plain(name, result, exact[name], plain[name].to(dtype).double())


@RUNS
@DIRECTIONS
def test_results_are_the_oracle_s(runner, case, build):
    trial, expected = build(CASES[case], runner)
    assert_matches(trial.run(), *expected, trial.case.result_dtype)


@DIRECTIONS
@pytest.mark.parametrize(("target", "case"), [("sm_80", "padded"), ("sm_86", "odd")])
def test_a_target_needs_no_fp8_units(target, case, build):
    trial, expected = build(CASES[case], INTERPRETER, target=target)
    assert_matches(trial.run(), *expected, trial.case.result_dtype)


@on(*GPU)
def test_backward_repeats_without_being_asked(runner):
    trial, _ = cases.backward(
        replace(CASES["plain"], s_kv=2000, result_dtype=torch.float32), runner
    )
    first, second = trial.run(), trial.run()
    assert all(torch.equal(first[name], second[name]) for name in first)


@on(*NOT_HOPPER)
def test_pages_bring_their_scales(runner):
    pools = Trial(Case(batch=3, heads=(2, 2, 2), s_kv=128, d=32, d_v=136), runner)
    rig, ports = pools.rig, pools.operands({"k": -1, "v": -2})
    pools.case = case = replace(pools.case, batch=2, s_q=3, s_kv=256, lengths=((3, 2), (150, 77)))
    table = torch.tensor([[2, 0], [1, 1]], dtype=torch.int32)
    for port in "kv":
        pools.exact[port] = pools.exact[port][table].transpose(1, 2).flatten(2, 3)
        ports[f"paged_attention_{port}_table"] = pools.give("table", table.view(2, 1, 2, 1))
    ports |= pools.operands({"q": -1}) | pools.options()
    o, *_ = rig.graph.sdpa_mxfp8(**ports, generate_stats=False)
    rig.output("O", o, case.dims["dO"])
    assert_matches(pools.run(), *pools.expected(oracle.forward), torch.float32)


@on(*NOT_HOPPER)
def test_one_graph_quantises_attends_and_quantises_again(runner):
    trial = Trial(Case(d_v=64), runner)
    rig, graph, ports = trial.rig, trial.rig.graph, {}
    for port, axis in cases.FORWARD_AXES.items():
        x = trial.random(*trial.case.dims[port]).half()
        trial.exact[port] = oracle.dequantize(*oracle.quantize(x, E4M3, axis), axis)
        y, scale = graph.block_scale_quantize(trial.give(port, x), 32, axis)
        ports[port] = y.set_data_type(E4M3)
        ports[f"descale_{port}"] = scale if port == "k" else scale.set_reordering_type(TILED)
    o, *_ = graph.sdpa_mxfp8(**ports, **trial.options(), generate_stats=False)
    dim = trial.case.dims["dO"]
    y, scale = graph.block_scale_quantize(rig.output("O", o, dim), 32)
    rig.output("Y", y, dim, E4M3)
    rig.output("scale", scale, (*dim[:3], 2), E8M0)
    got = trial.run()
    assert_matches({"O": got["O"]}, *trial.expected(oracle.forward), torch.float32)
    data, scales = oracle.quantize(got["O"], E4M3)
    assert torch.equal(got["Y"], data.double())
    assert torch.equal(got["scale"], oracle.scale_values(scales))


def test_a_nan_scale_spoils_only_the_rows_that_meet_it():
    trial, _ = cases.forward(Case(is_tiled=False, right=0), REFERENCE)
    trial.values["descale_k"].view(torch.uint8)[1, 0, 30, 1] = 255
    spoiled = trial.run()["O"].isnan()
    assert spoiled[1, :, 30:].all()
    assert spoiled.sum() == spoiled[1, :, 30:].numel()


@on(INTERPRETER, FASTEST)
def test_a_wrong_length_spoils_the_sequences_whose_tiles_it_misplaces(runner):
    trial, _ = cases.forward(cases.RAGGED, runner)
    trial.values["seq_len_kv"][0] = -1
    trial.rig.load(trial.values)
    assert "negative length" in outcome(trial.rig.launch)[1]
    assert trial.rig.results()["Stats"][1, :, : cases.RAGGED.lengths[0][1]].isnan().all()


def resized(trial, batch, tiles):
    """Overrides that turn a case of 128 queries and keys into one of `tiles` times as many."""
    trial.rig.graph.validate()
    tensors = [trial.rig.tensor(name) for name in trial.rig.names if "amax" not in name]
    dims = [(batch, h, s * tiles, d) for _, h, s, d in (x.get_dim() for x in tensors)]
    return {
        "override_uids": [x.get_uid() for x in tensors],
        "override_shapes": dims,
        "override_strides": list(map(DENSE.strides, dims)),
    }


@DIRECTIONS
@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_workspace_is_linear_in_the_length(build, target):
    trial, _ = build(ONE_TILE, replace(PORTABLE, device="cpu"), target=target)
    trial.rig.graph.create_execution_plans()
    short, long = (trial.rig.graph.get_workspace_size(**resized(trial, 2, n)) for n in (128, 256))
    assert 0 < long <= 2 * short
    assert short < (128 * 128) ** 2  # a byte for each score of one head


@on(INTERPRETER, FASTEST)
def test_other_shapes_share_a_plan(runner, monkeypatch):
    trial, _ = cases.forward(ONE_TILE, runner, sm_count=1)  # which splits the keys of no shape
    graph, expansions = trial.rig.graph, []
    runner.build(graph)
    monkeypatch.setattr(pipeline, "expand", lambda x: expansions.append(x) or expand(x))
    for batch, tiles in ((3, 2), (4, 3)):
        case = replace(ONE_TILE, batch=batch, s_q=128 * tiles, s_kv=128 * tiles)
        other, expected = cases.forward(case, runner)
        other.rig.load(other.values)
        overrides = resized(trial, batch, tiles)
        pack = {name: other.rig.buffer(name) for name in other.rig.names}
        size = graph.get_workspace_size(**overrides)
        graph.execute(pack, torch.empty(size, dtype=torch.uint8, device=runner.device), **overrides)
        got = {name: x.cpu() for name, x in other.rig.results().items()}
        assert_matches(got, *expected, torch.float32)
    assert sum(is_traced(x.tensors[0].dim[2]) for x in expansions) == 1


@pytest.mark.offline
@pytest.mark.filterwarnings("error:.*portable")
@pytest.mark.parametrize("target", sweep(TARGETS, quick=["sm_90"]))
@pytest.mark.parametrize(
    "build", [cases.forward, pytest.param(cases.backward, marks=pytest.mark.slow)]
)
def test_it_compiles(build, target):
    assert_compiles(build(CASES["padded"], REFERENCE)[0].rig.graph, target)


@pytest.mark.slow
@pytest.mark.offline
@pytest.mark.filterwarnings("error:.*portable")
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_it_compiles_with_ragged_tensors(target):
    assert_compiles(cases.backward(cases.RAGGED, REFERENCE)[0].rig.graph, target)
