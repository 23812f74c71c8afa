"""`sdpa-graph bench --board`. On the CPU, the reference back end stands in for the peers."""

import json
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt

from sdpa_graph.bench.board import overheads, targets
from sdpa_graph.bench.board.rows import Group, board, running_order
from sdpa_graph.bench.cases import Layout, Variant
from sdpa_graph.bench.race import Race
from sdpa_graph.bench.results import CUDNN, FLASH_3, FLEX, OURS, PEERS, Result, Row
from tests.bench.stand_ins import WritesNothing, library, timed_bench
from tests.cli.running import cli

FULL = board([*Group], is_small=False)


@pytest.fixture
def bench(monkeypatch, tmp_path):
    monkeypatch.setattr("sdpa_graph.cli.bench.board", lambda x, _: board(x, is_small=True))

    def run(options, **changes):
        entrants = {name: library() for name in (OURS, *PEERS)} | changes
        return timed_bench(monkeypatch, tmp_path, f"--board {options}", entrants)

    return run


def verdicts(saved):
    return {(x["title"], x["unit"]): (x["figure"], x["verdict"]) for x in saved["targets"]}


def test_without_a_gpu_every_kind_of_row_is_checked(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli("bench --board --json", tmp_path / "board.json")
    assert result.exit_code == 0, result.output
    assert "TFLOP" not in result.stdout
    saved = json.loads((tmp_path / "board.json").read_text())
    assert {row["group"] for row in saved["rows"]} == {*Group} - {Group.HOST, Group.BUILD}
    assert {row["variant"] for row in saved["rows"]} == {*Variant}
    for row in saved["rows"]:
        assert row["sdpa_graph"]["milliseconds"] is None
        assert 0 < max(row["sdpa_graph"]["errors"].values()) < 0.2
    assert {x["verdict"] for x in saved["targets"] if "memory" not in x["title"]} == {
        "not measured"
    }


def test_the_interpreter_runs_the_kernels_of_a_group():
    result = cli("bench --board --group decode --backend interpreter")
    assert result.exit_code == 0, result.output
    assert "| portable |" in result.stdout


def test_targets_lost_rows_tables_and_chart(bench, tmp_path):
    result, saved = bench(f"--group bf16-fwd --group portable --chart {tmp_path / 'board.svg'}")
    assert result.exit_code == 0, result.output
    assert verdicts(saved) == {
        ("bf16 forward", "x cuDNN"): (pytest.approx(2.0), "met"),
        ("bf16 forward", "x FlashAttention-3"): (pytest.approx(0.9), "missed"),
        ("portable kernels", "x FlexAttention"): (pytest.approx(1.5), "met"),
        ("every row but the portable ones", "x the best peer"): (0.9, "missed"),
        ("peak memory in 16-bit", "x cuDNN"): (1.0, "met"),
    }
    forward = [row["case"] for row in saved["rows"] if row["group"] == "bf16-fwd"]
    assert saved["rows_under_the_floor"] == forward
    assert saved["rows"][0]["flex"]["milliseconds"] == 1.5
    assert saved["rows"][-1]["cudnn"] == {"not_run": "left out"}
    assert "cuDNN was left out of 8 cases" in result.stdout
    assert MarkdownIt("js-default").render(result.stdout).count("<table>") == 4
    words = {
        text.strip() for text in ElementTree.parse(tmp_path / "board.svg").getroot().itertext()
    }
    assert {"against FlashAttention-3", "0.90\N{MULTIPLICATION SIGN}"} <= words


def test_a_wrong_peer_is_no_yardstick(bench):
    result, saved = bench("--group wide", **{FLASH_3: library(WritesNothing)})
    assert result.exit_code == 1
    assert "FlashAttention-3's o has error nan" in result.stdout
    assert {row["best_peer"] for row in saved["rows"]} == {FLEX}


def test_decoding_is_held_to_a_copy(bench):
    _, saved = bench("--group decode")
    row = saved["rows"][0]
    cache_bytes = 2 * row["batch"] * row["kv_heads"] * row["length"] * row["head_size"] * 2
    assert row["share_of_copy"] == pytest.approx((cache_bytes / 1.0) / (2**30 / 4.0))


def test_an_interrupted_run_leaves_the_rows_that_it_finished(bench, monkeypatch, tmp_path):
    run, path = Race.run, tmp_path / "results.json"

    def interrupted(*arguments):
        if len(json.loads(path.read_text())["rows"]) == 3:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Race, "run", interrupted)
    _, saved = bench("--group wide")
    assert len(saved["rows"]) == 3
    assert {x["verdict"] for x in saved["targets"]} == {"incomplete"}
    assert [*tmp_path.iterdir()] == [path]


def test_host_and_build_times_are_reported(bench, monkeypatch):
    monkeypatch.setattr(overheads, "_CALLS", 2)
    result, saved = bench("--group host --group build")
    assert result.exit_code == 0, result.output
    assert saved["execute_microseconds"].keys() == {OURS, CUDNN}
    for build in saved["build_seconds"].values():
        assert 0 < build["seconds"] < build["with_start_up"]


def test_a_failed_build_does_not_cost_the_rows(bench, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    result, saved = bench("--group build --group portable")
    assert result.exit_code == 1
    assert "FAILED build: a build in a new process failed" in result.stdout
    assert saved["rows"]


def standings(group, results):
    findings = targets.Findings({group: FULL[group]})
    findings.rows = {case: Row(case, results(case), {}) for case in findings.cases(group)}
    return targets.standings(findings)


def test_forward_plus_backward_adds_the_times():
    def results(case):
        ours, theirs = (3.0, 3.0) if case.kind.is_backward else (1.0, 5.0)
        return {OURS: Result(ours, {}), FLEX: Result(theirs, {})}

    both = standings(Group.MODS, results)[0]
    assert (both.samples, both.verdict) == ([2.0] * 8, "met")


def test_long_rows_show_what_grows_faster_than_the_work():
    def results(case):
        scores = case.shape.batch * case.shape.length**2
        return {OURS: Result(case.flop / 1e12, {}, peak_bytes=scores)}

    time, memory, *_ = standings(Group.LONG, results)
    assert (time.samples, time.verdict) == (pytest.approx([1.0] * 4), "met")
    assert (memory.samples, memory.verdict) == (pytest.approx([8.0] * 4), "missed")


def test_plain_rows_meet_every_combination_in_both_layouts():
    shapes = [entry.case.shape for entry in FULL[Group.BF16_FORWARD]]
    combinations = Counter((x.head_size, x.mask, x.kv_heads) for x in shapes)
    assert [*combinations.values()] == [3] * 8
    assert len({(x.head_size, x.mask, x.kv_heads, x.layout) for x in shapes}) == 8 * len(Layout)
    lengths = {shape.length for shape in shapes}
    assert (min(lengths), max(lengths)) == (1000, 32768)


def test_every_row_runs_once_and_every_group_starts_early():
    order = running_order(FULL)
    assert Counter(order) == Counter(entry for entries in FULL.values() for entry in entries)
    assert all({*entries} & {*order[:24]} for entries in FULL.values() if entries)


def test_the_full_rows_are_planned_without_a_gpu():
    result = cli("bench --board --group portable --group long --plan-only --target sm_90")
    assert result.exit_code == 0, result.output
    assert "s=4096 d=128 bhsd portable\nportable plan" in result.stdout
    assert "s=131072 d=128 bshd causal\nhopper plan" in result.stdout


@pytest.mark.gpu
def test_each_peer_that_is_installed_agrees_on_a_gpu(monkeypatch, tmp_path):
    window = [replace(x, peers=PEERS) for x in FULL[Group.OPTIONS] if x.case.shape.window][:2]
    monkeypatch.setattr("sdpa_graph.cli.bench.board", lambda *_: {Group.OPTIONS: window})
    result = cli("bench --board --rounds 1 --json", tmp_path / "board.json")
    assert result.exit_code == 0, result.output
    for row in json.loads((tmp_path / "board.json").read_text())["rows"]:
        assert all(row[name]["tflops"] for name in ("sdpa_graph", "flex", "flash"))
