"""`sdpa-graph bench` as a race. On the CPU, the reference back end stands in for both entrants."""

import itertools
import json
import sys

import pytest
import torch
from typer.testing import CliRunner

import sdpa_graph
from sdpa_graph.bench import timing
from sdpa_graph.bench.graph_entrants import Cudnn
from sdpa_graph.bench.machine import find_cudnn
from sdpa_graph.bench.results import CUDNN, OURS, Refusal
from sdpa_graph.cli import app
from tests.bench.stand_ins import WritesNothing, library, timed_bench
from tests.cli.running import cli, fresh_process

SMALL = "--length 48 --tokens 96 --heads 4 --kv-heads 2 --head-size 32 --rounds 2"


class RefusesFp8Backward(sdpa_graph.pygraph):
    def sdpa_fp8_backward(self, **arguments):
        raise sdpa_graph.cudnnGraphNotSupportedError("[head size] must be 128")


@pytest.fixture
def bench(monkeypatch, tmp_path):
    def run(options="", ours=None, cudnn=None):
        entrants = {OURS: ours or library(), CUDNN: cudnn or library(kind=Cudnn)}
        return timed_bench(monkeypatch, tmp_path, f"{SMALL} {options}", entrants)

    return run


def test_every_pass_and_mask_is_raced_checked_and_reported(bench):
    result, saved = bench()
    assert result.exit_code == 0, result.output
    passes = ["bf16-fwd", "bf16-bwd", "fp8-fwd", "fp8-bwd"]
    assert [(row["mask"], row["pass"]) for row in saved["rows"]] == list(
        itertools.product(["none", "causal"], passes)
    )
    assert saved["geometric_means"] == pytest.approx(dict.fromkeys(passes, 2.0))
    for row in saved["rows"]:
        assert row["sdpa_graph"]["errors"] == row["cudnn"]["errors"]
        assert (row["batch"], row["kernels"], row["failures"]) == (2, "reference", [])
    assert saved["rows"][0]["sdpa_graph"]["tflops"] == pytest.approx(4 * 2 * 4 * 48**2 * 32 / 1e9)
    for text in ("Test card", "cuDNN: 9.8.7", "geometric mean, fp8-bwd: 2.000 x cuDNN"):
        assert text in result.stdout
    assert "…" not in result.stdout


@pytest.mark.parametrize(("argument", "name"), [("ours", "sdpa_graph"), ("cudnn", "cuDNN")])
def test_an_unwritten_result_fails_the_run(bench, argument, name):
    result, saved = bench("--pass fp8-bwd --mask causal", **{argument: library(WritesNothing)})
    assert result.exit_code == 1
    assert (
        f"FAILED fp8-bwd b=2 h=4/2 s=48 d=32 bhsd causal: {name}'s dQ has error nan"
        in result.stdout
    )
    assert saved["geometric_means"] == {}


def test_a_refusal_by_cudnn_is_stated(bench):
    result, saved = bench("--mask none", cudnn=library(RefusesFp8Backward))
    assert result.exit_code == 0
    assert (
        "cuDNN did not run fp8-bwd b=2 h=4/2 s=48 d=32 bhsd: [head size] must be 128"
        in result.stdout
    )
    assert list(saved["geometric_means"]) == ["bf16-fwd", "bf16-bwd", "fp8-fwd"]


def test_a_refusal_of_ours_fails_the_run_after_the_other_rows(bench):
    result, saved = bench("--pass fp8-bwd --pass fp8-fwd", ours=library(RefusesFp8Backward))
    assert result.exit_code == 1
    assert [row["failures"] for row in saved["rows"]] == [["sdpa_graph did not run"], []] * 2


def test_a_missing_cudnn_is_stated(bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cudnn", None)
        cudnn = find_cudnn()
    assert isinstance(cudnn, Refusal)
    result, saved = bench("--pass bf16-fwd", cudnn=cudnn)
    assert result.exit_code == 0
    assert "cuDNN did not run any case: not installed" in result.stdout
    assert [row["ratio"] for row in saved["rows"]] == [None, None]


def test_stages_are_reported_by_name(bench, monkeypatch):
    monkeypatch.setattr(timing, "stage_microseconds", lambda _, stages: dict.fromkeys(stages, 7.0))
    result, saved = bench("--pass bf16-bwd --mask none --stages")
    assert "bwd_dq_dk_dv 7.0" in result.stdout
    assert saved["rows"][0]["stage_microseconds"]["bwd_dot_do_o"] == 7.0


def test_without_a_gpu_it_sweeps_and_checks_but_gives_no_speed(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = tmp_path / "results.json"
    result = cli("bench --heads 1 --mask causal --batch 1,3 --length 16 --length 40 --json", path)
    assert result.exit_code == 0, result.output
    assert "TFLOP" not in result.stdout
    rows = json.loads(path.read_text())["rows"]
    assert {(row["batch"], row["length"]) for row in rows} == {(1, 16), (3, 16), (1, 40), (3, 40)}
    for row in rows:
        assert row["sdpa_graph"]["tflops"] is None
        assert 0 < max(row["sdpa_graph"]["errors"].values()) < 0.2


@pytest.mark.parametrize(
    "options",
    ["--stages", "--backend triton", "-v=0", "--board --chart board.svg", "--board --group host"],
)
def test_what_only_a_gpu_can_do_is_refused_without_one(monkeypatch, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli(f"bench {options}")
    assert result.exit_code == 1
    assert "GPU" in result.stderr


def test_the_race_s_plans_are_printed_for_another_target():
    result = cli("bench --pass fp8-bwd --mask none --length 512 --plan-only --target gfx950")
    assert result.exit_code == 0
    assert "fp8-bwd b=32 h=16 s=512 d=128 bhsd\nportable plan for gfx950" in result.stdout


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--kv-heads 3", "cannot share"),
        ("--pass fp4-fwd", "fp4-fwd"),
        ("--length 0", "--length"),
        ("--batch 1,x", "--batch"),
        ("--batch 2 --tokens 64", "give only one"),
        ("--target gfx950", "need --plan-only"),
        ("--plan-only --json results.json", "runs nothing"),
        ("--group decode", "--group needs --board"),
        ("--chart board.svg", "--chart needs --board"),
        ("--board --chart board.png", "end in .svg"),
        ("--board --group fp4", "fp4"),
        ("--board --length 512", "rows of its own"),
        ("--board --heads 2", "rows of its own"),
        ("--board -b=2", "rows of its own"),
        ("--board --plan-only --chart board.svg", "runs nothing"),
        ("--json missing/results.json", "not a folder"),
    ],
)
def test_bad_options_are_named(options, cause):
    result = CliRunner().invoke(app, ["bench", *options.split()])
    assert result.exit_code == 2
    assert cause in result.stderr


def test_json_goes_through_a_link_and_leaves_it_a_link(tmp_path):
    link = tmp_path / "link.json"
    link.symlink_to(tmp_path / "results.json")
    result = cli("bench --backend reference --pass bf16-fwd --heads 1 --length 16 --json", link)
    assert result.exit_code == 0, result.output
    assert link.is_symlink()
    assert len(json.loads(link.read_text())["rows"]) == 2


def test_the_module_runs_and_helps_without_torch():
    result, imported = fresh_process("bench", "--help")
    assert "cuDNN" in result.stdout
    assert "-s_qpad=-1" in result.stdout
    assert "torch" not in imported


@pytest.mark.gpu
def test_the_generated_kernels_are_raced_on_a_gpu(tmp_path):
    path = tmp_path / "results.json"
    options = "bench --pass bf16-fwd --mask causal --length 1024 --tokens 2048 --rounds 1 --json"
    result = CliRunner().invoke(app, [*options.split(), str(path)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    (row,) = json.loads(path.read_text())["rows"]
    is_hopper = torch.version.cuda and torch.cuda.get_device_capability() == (9, 0)
    assert row["kernels"] == ("hopper" if is_hopper else "portable")
