"""`sdpa-graph bench` as a race. On the CPU, the reference back end stands in for both entrants."""

import itertools
import json
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

import sdpa_graph
from sdpa_graph.bench import command, entrants, timing
from sdpa_graph.bench.entrants import Entrant, Refusal
from sdpa_graph.cli import app
from tests.cli.running import cli, fresh_process

SMALL = "--length 48 --tokens 96 --heads 4 --kv-heads 2 --head-size 32 --rounds 2"


def library(pygraph=sdpa_graph.pygraph):
    """An entrant that offers what the benchmark asks of the `cudnn` module, and nothing more."""
    shared = (
        "data_type",
        "heur_mode",
        "create_handle",
        "set_stream",
        "cudnnGraphNotSupportedError",
    )
    api = SimpleNamespace(
        **{name: getattr(sdpa_graph, name) for name in shared},
        pygraph=pygraph,
        __version__="1.2.3",
        backend_version_string=lambda: "9.8.7",
    )
    return Entrant(api, backend="reference")


class WritesNothing(sdpa_graph.pygraph):
    def execute(self, *args, **kwargs):
        pass


class RefusesFp8Backward(sdpa_graph.pygraph):
    def sdpa_fp8_backward(self, **arguments):
        raise sdpa_graph.cudnnGraphNotSupportedError("[head size] must be 128")


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command with a clock on which the first entrant takes 1 ms and the second 2 ms."""

    def run(options="", ours=None, cudnn=None):
        machine = command.Machine("cpu", "Test card", ours or library(), cudnn or library())
        readings = itertools.cycle([1.0, 2.0])
        monkeypatch.setattr("sdpa_graph.cli.bench.chosen_backend", lambda *_: "triton")
        monkeypatch.setattr(command, "find_machine", lambda _: machine)
        monkeypatch.setattr(timing, "cuda_graph_stopwatch", lambda _: next(readings).__float__)
        path = tmp_path / "results.json"
        arguments = ["bench", *f"{SMALL} {options}".split(), "--json", str(path)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return result, json.loads(path.read_text())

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
    assert f"FAILED fp8-bwd s=48 causal: {name}'s dQ has error nan" in result.stdout
    assert saved["geometric_means"] == {}


def test_a_refusal_by_cudnn_is_stated(bench):
    result, saved = bench("--mask none", cudnn=library(RefusesFp8Backward))
    assert result.exit_code == 0
    assert "cuDNN did not run fp8-bwd s=48: [head size] must be 128" in result.stdout
    assert list(saved["geometric_means"]) == ["bf16-fwd", "bf16-bwd", "fp8-fwd"]


def test_a_refusal_of_ours_fails_the_run_after_the_other_rows(bench):
    result, saved = bench("--pass fp8-bwd --pass fp8-fwd", ours=library(RefusesFp8Backward))
    assert result.exit_code == 1
    assert [row["failures"] for row in saved["rows"]] == [["sdpa_graph did not run"], []] * 2


def test_a_missing_cudnn_is_stated(bench, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setitem(sys.modules, "cudnn", None)
        cudnn = entrants.find_cudnn()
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


@pytest.mark.parametrize("options", ["--stages", "--backend triton", "-v=0"])
def test_what_only_a_gpu_can_do_is_refused_without_one(monkeypatch, options):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli(f"bench {options}")
    assert result.exit_code == 1
    assert "GPU" in result.stderr


def test_the_race_s_plans_are_printed_for_another_target():
    result = cli("bench --pass fp8-bwd --mask none --length 512 --plan-only --target gfx950")
    assert result.exit_code == 0
    assert "fp8-bwd s=512 b=32\nportable plan for gfx950" in result.stdout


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
        ("--json missing/results.json", "not a folder"),
    ],
)
def test_bad_options_are_named(options, cause):
    result = CliRunner().invoke(app, ["bench", *options.split()])
    assert result.exit_code == 2
    assert cause in result.stderr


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
