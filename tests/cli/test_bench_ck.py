"""`sdpa-graph bench` with CK's flags."""

import json
import re
from dataclasses import replace

import pytest
import torch

from sdpa_graph.bench.ck import graphs, runner
from sdpa_graph.bench.measure import timing
from sdpa_graph.harness.launch import Engine
from tests.cli.running import cli

SMALL = "-b=2 -h=2 -s=37 -d=16"
CASES = [
    "-h=6 -h_k=2 -s_k=50 -d_v=24 -scale=0.3 -iperm=0 -prec=bf16",
    "-mask=1 -bias=a -operm=0 -s_k=20 -init=tf",
    "-mask=b -bias=a:1 -s_k=20 -h=3 -prec=fp32",
    "-mask=t:5,3 -bias=a -s_k=60 -init=ui",
    "-mask=b:8,0 -bias=a -s_k=60 -deterministic=1",
    "-mask=xb:7 -bias=e -dbias=1",
    "-mask=xt:-1 -bias=e:1 -dbias=1 -p_drop=0.2 -drop_seed=18446744073709551615",
    "-mask=g:9,4 -bias=e:2 -p_drop=0.5 -drop_offset=7 -drop_prefs=1",
    "-mask=g:20,-3 -bias=2",
    "-mode=1 -b=4 -s=30,0,17 -s_k=9,12,0 -mask=b:6,2 -bias=a",
    "-mode=1 -b=3 -s_qpad=48,40 -s_kpad=64 -iperm=0 -h_k=1 -bias=e -dbias=1 -p_drop=0.1",
    "-mode=1 -s=0,0 -s_k=4,4",
    "--forward -mode=1 -s=5,30 -mask=2 -p_drop=0.3",
    "--splits 3 -s=2 -s_k=100 -h_k=1 -bias=a",
]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(flags, backend="reference"):
        result = cli(f"bench {SMALL} {flags} --backend {backend} -jsonfile=out.json")
        return result, json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.parametrize("flags", CASES)
def test_each_option_validates_on_the_cpu_with_no_speed(bench, flags):
    result, record = bench(flags)
    assert (result.exit_code, record["verification"]) == (0, "pass"), result.output
    assert "TFLOP" not in result.stdout
    assert record["perf"] == [{"time": None, "tflops": None, "gbytes": None}]


def test_the_generated_kernels_validate_in_a_padded_group(bench):
    result, _ = bench("-mode=1 -s=20,9 -s_qpad=24 -h_k=1 -mask=b:8,0 -bias=a", "interpreter")
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("direction", ["", "--forward"])
def test_a_window_that_is_one_key_too_wide_fails(bench, monkeypatch, direction):
    declared = graphs._mask_arguments
    monkeypatch.setattr(
        graphs, "_mask_arguments", lambda p: declared(replace(p, mask=p.mask._replace(left=5)))
    )
    result, record = bench(f"-mask=t:4,0 {direction}")
    assert (result.exit_code, record["verification"]) == (1, "fail")
    assert re.search(r"FAILED b=2 s=37 s_k=37: \d+ of O's 2368 elements", result.stdout)


@pytest.mark.parametrize("port", ["dQ", "dK", "dV", "dBias"])
def test_one_unwritten_element_of_any_gradient_fails(bench, monkeypatch, port):
    measure = runner.compared_blocks

    def spoiled(data, *at):
        data[port][-1, -1, -1, -1] = torch.nan
        return measure(data, *at)

    monkeypatch.setattr(runner, "compared_blocks", spoiled)
    result, _ = bench("-bias=e -dbias=1")
    assert result.exit_code == 1
    assert re.findall(r"FAILED .*: (\d+) of (\w+)'s", result.stdout) == [("1", port)]


def test_a_large_problem_is_validated_in_pieces(bench, monkeypatch):
    monkeypatch.setattr(runner, "_SCORES_AT_ONCE", 1000)
    result, _ = bench("-mode=1 -h=6 -h_k=3 -bias=a -p_drop=0.2")
    assert result.exit_code == 0
    assert "ran in 6 pieces" in result.stdout


@pytest.mark.parametrize("timer", ["gpu", "cpu"])
def test_speeds_follow_ck_s_formulas(bench, monkeypatch, timer):
    readings = []
    clock = {"gpu": "gpu_milliseconds", "cpu": "host_milliseconds"}[timer]
    monkeypatch.setattr(Engine, "is_timed", True)
    monkeypatch.setattr(timing, "Captured", lambda launch: launch)
    monkeypatch.setattr(timing, clock, lambda _, *counts: readings.append(counts) or 1e-4)
    result, record = bench(f"-s_k=50 -d_v=24 -mask=1 -timer={timer} -warmup=3 -repeat=9")
    flop, size = 2 * 2 * 37 * 50 * (6 * 16 + 4 * 24), 2 * 2 * (2 * 2 * 87 * 40 + 4 * 37)
    assert readings == [(3, 9)]
    assert record["perf"] == [
        pytest.approx({"time": 1e-4, "tflops": flop / 1e5, "gbytes": size / 100})
    ]
    assert re.search(r"ms +TFLOP/s +GB/s.* 14\.21 +562\.72 ", result.stdout, re.DOTALL)


def test_the_json_has_ck_s_keys_in_ck_s_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "-h_k=1 -s_k=50 -d_v=8 -mask=b:12,0 -bias=a -mode=1 -operm=0 -p_drop=0.25 -json=1"
    assert cli(f"bench {SMALL} {flags} --backend reference").exit_code == 0
    record = json.loads((tmp_path / "fmha_bwd.json").read_text())
    del record["perf"]
    assert record == {
        "name": "fmha_bwd",
        "prec": "fp16",
        "mode": "group",
        "i_perm": "true",
        "o_perm": "false",
        "batch": 2,
        "nhead": 2,
        "nhead_k": 1,
        "seqlen_q": 37,
        "seqlen_k": 50,
        "hdim_q": 16,
        "hdim_v": 8,
        "scale": 0.25,
        "bias": "alibi",
        "use_dbias": False,
        "p_drop": 0.25,
        "s_randval": True,
        "deterministic": False,
        "mask": "mask_bottom_right",
        "mask_left": 12,
        "mask_right": 0,
        "workspace_size": 0,
        "verification": "pass",
    }


def test_a_sweep_has_a_row_for_each_batch_and_length(tmp_path):
    path = tmp_path / "sweep.json"
    result = cli("bench -h=1 -d=8 --batch 1,2 --length 8,24 --backend reference --json", path)
    assert result.exit_code == 0
    sizes = [(record["batch"], record["seqlen_q"]) for record in json.loads(path.read_text())]
    assert sizes == [(1, 8), (1, 24), (2, 8), (2, 24)]


def test_kname_names_the_stages(bench):
    assert "bwd_dk_dv (hopper backward_kernel)" in bench("-kname=1 -deterministic=1")[0].stdout


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ("", ["clear", "bwd_dot_do_o", "bwd_dq_dk_dv", "bwd_convert_dq"]),
        ("--splits 4", ["fwd_splitkv", "fwd_splitkv_combine"]),
    ],
)
def test_plan_only_prints_the_stages_for_any_target(flags, stages):
    result = cli(f"bench {flags} --plan-only --target gfx950")
    assert "b=2 s=3328 s_k=3328\nportable plan for gfx950" in result.stdout
    assert re.findall(r"^\d +(\w+) +portable", result.stdout, re.MULTILINE) == stages


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("-sink_grad=1", 2, "no option '-sink_grad=1'"),
        ("--lenght 5", 2, "no option '--lenght'"),
        ("-b=2 --heads 4", 2, "--heads belongs to the race"),
        ("-b=1 -h=1 -d=8 -s=9000000 --backend reference", 1, "needs over 1 PB for the scores"),
        ("--length 9000000 --heads 1 --backend reference", 1, "needs over 1 PB for the scores"),
        ("-d=600 -s=8", 1, "the limit is 576"),
    ],
)
def test_what_cannot_be_honoured_is_refused(flags, status, cause):
    result = cli(f"bench {flags}")
    assert result.exit_code == status
    assert cause in result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        "-h=8 -h_k=2 -s=512 -mask=b:128,0 -bias=a -mode=1 -s_qpad=640,520",
        "-s=300 -prec=bf16 -bias=e -dbias=1 -p_drop=0.2 -iperm=0 -timer=cpu",
        "--splits 4 -s=64 -s_k=2048",
    ],
)
def test_a_gpu_is_timed_and_validated(bench, flags):
    result, record = bench(f"-d=128 {flags}", "triton")
    assert (result.exit_code, record["verification"]) == (0, "pass"), result.output
    assert min(record["perf"][0].values()) > 0
