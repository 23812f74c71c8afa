"""`sdpa-graph bench` as a race and as the board. On the CPU, stand-ins are the peers."""

import json
from dataclasses import dataclass, replace
from xml.etree import ElementTree

import pytest
import torch
from markdown_it import MarkdownIt
from typer.testing import CliRunner

import sdpa_graph
from sdpa_graph.bench.entrants import OURS, PEERS, graph
from sdpa_graph.bench.measure import overheads, stages
from sdpa_graph.bench.measure.race import Race
from sdpa_graph.bench.report.results import Report
from sdpa_graph.bench.report.targets import standings
from sdpa_graph.bench.rows import board as rows
from sdpa_graph.cli import app
from sdpa_graph.harness.launch import Engine
from tests.bench import stand_ins
from tests.cli.running import cli, fresh_process
from tests.support.sweeps import slow

SMALL = "--length 48 --tokens 96 --heads 4 --kv-heads 2 --head-size 32 --rounds 2"


@dataclass(frozen=True)
class TimedOnTheCpu(Engine):
    is_timed = True


def read(path):
    return Report.from_json(json.loads(path.read_text()))


@pytest.fixture
def bench(monkeypatch, tmp_path):
    """Runs the command as if on a GPU, at small sizes."""
    board, path = rows.board, tmp_path / "results.json"
    monkeypatch.setattr(
        rows, "board", lambda names, seed, _, texts: board(names, seed, True, texts)
    )
    monkeypatch.setattr("sdpa_graph.cli.bench.chosen_backend", lambda *_: "triton")
    monkeypatch.setattr(Engine, "named", lambda _: TimedOnTheCpu("reference", "cpu"))
    stand_ins.use_clock(monkeypatch)

    def run(options, **libraries):
        stand_ins.install(monkeypatch, **libraries)
        return cli(f"bench {options} --json", path), read(path)

    return run


def test_every_pass_and_mask_is_raced_against_cudnn(bench):
    result, report = bench(SMALL)
    assert result.exit_code == 0, result.output
    assert [*report.board] == [*rows.PASSES]
    assert [x.problem.causal for each in report.board.values() for x in each] == [False, True] * 4
    for x in report.outcomes.values():
        assert x.results["cudnn"].errors.items() <= x.results[OURS].errors.items()
        assert (x.row.problem.batch, x.results[OURS].kernels) == (2, "reference")
    first = report.outcomes[report.board["bf16-fwd"][0]]
    assert (first.speedup(), first.tflops()) == (2.0, pytest.approx(4 * 2 * 4 * 48**2 * 32 / 1e9))
    assert "| fp8-bwd  | 2    | 0       | 2.00 " in result.stdout


def test_an_unwritten_result_of_ours_fails_the_run(bench, monkeypatch):
    monkeypatch.setattr(sdpa_graph.pygraph, "execute_plan_at_index", lambda *_: None)
    result, _ = bench(f"{SMALL} --pass fp8-bwd --mask causal --peer none")
    assert result.exit_code == 1
    title = "bwd b=2 h=4/2 s=48 d=32 bhsd causal fp8"
    assert f"FAILED {title}: sdpa_graph's dq has error nan" in result.stdout


def test_a_refusal_of_ours_fails_the_run_after_the_other_rows(bench, monkeypatch):
    def forward_only(problem, backend, heuristics, stats, is_backward, build=graph.build):
        if is_backward:
            raise sdpa_graph.cudnnGraphNotSupportedError("no backward")
        return build(problem, backend, heuristics, stats, is_backward)

    monkeypatch.setattr(graph, "build", forward_only)
    result, report = bench(f"{SMALL} --pass fp8-bwd --pass fp8-fwd --mask none")
    assert result.exit_code == 1
    assert [x.failure for x in report.outcomes.values()] == ["sdpa_graph did not run", None]


@pytest.mark.parametrize(
    ("cudnn", "note"),
    [
        (None, ": cudnn is not installed (pip install nvidia-cudnn-frontend)"),
        (stand_ins.cudnn(stand_ins.WritesNothing), "cudnn plan=0 was wrong on fwd b=2"),
    ],
)
def test_a_missing_or_wrong_peer_is_stated_and_is_no_yardstick(bench, cudnn, note):
    result, report = bench(f"{SMALL} --pass bf16-fwd", cudnn=cudnn)
    assert result.exit_code == 0
    assert note in result.stdout
    assert [x.speedup() for x in report.outcomes.values()] == [None, None]


def test_stages_are_reported_by_name(bench, monkeypatch):
    monkeypatch.setattr(stages, "stage_microseconds", lambda _, names: dict.fromkeys(names, 7.0))
    result, _ = bench(f"{SMALL} --pass bf16-bwd --mask none --stages")
    assert "bwd_dq_dk_dv 7.0" in result.stdout


def test_a_saved_board_gives_the_same_tables_and_a_chart(bench, tmp_path):
    result, report = bench(
        "--board --group chunked-prefill --row page_size=16 --peer cudnn --seed 2"
    )
    assert result.exit_code == 0, result.output
    assert [(x.target.measure.unit, round(x.figure, 1), x.verdict) for x in standings(report)] == [
        ("x ours, dense", 0.8, "missed"),
        ("x the best peer", 1.9, "met"),
    ] * 2
    assert MarkdownIt("js-default").render(result.stdout).count("<table>") == 3
    again = cli("bench --from", tmp_path / "results.json", "--chart", tmp_path / "board.svg")
    assert again.stdout == result.stdout
    words = {x.strip() for x in ElementTree.parse(tmp_path / "board.svg").getroot().itertext()}
    assert "0.80" in words


def test_saved_runs_merge_unless_their_seeds_differ(bench, tmp_path):
    paths = []
    for options in ("mixed", "skewed-decode", "packed --seed 1"):
        bench(f"--board --peer none --group {options}")
        paths += ["--from", (tmp_path / "results.json").rename(tmp_path / f"{len(paths)}.json")]
    assert cli("bench", *paths[:4], "--json", tmp_path / "both.json").exit_code == 0
    assert [*read(tmp_path / "both.json").board] == ["mixed", "skewed-decode"]
    assert "another seed" in cli("bench", *paths).stderr


def test_a_later_run_leaves_nothing_of_the_groups_that_it_replaces(bench, tmp_path):
    _, whole = bench("--board --peer none --group mixed")
    whole.board["build"], whole.overheads["build"] = [], {"first": 5.0, "stored": 0.2}
    cut = replace(whole, outcomes={}, overheads={}, failures={"build": "a new process failed"})
    paths = [tmp_path / "whole.json", tmp_path / "cut.json"]
    for path, report in zip(paths, (whole, cut), strict=True):
        path.write_text(json.dumps(report.as_json()))
    for earlier, later in (paths, paths[::-1]):
        merged, alone = cli("bench --from", earlier, "--from", later), cli("bench --from", later)
        assert (merged.exit_code, merged.stdout) == (alone.exit_code, alone.stdout)
    assert "FAILED build: a new process failed" in cli("bench --from", paths[1]).stdout
    assert "nothing to draw" in cli("bench --from", paths[1], "--chart", tmp_path / "x.svg").stderr


def test_the_name_of_a_card_stays_text_in_the_chart(bench, tmp_path):
    _, report = bench("--board --peer none --group mixed")
    report.machine["card"] = "$\\foo$ \x1b"
    (path := tmp_path / "saved.json").write_text(json.dumps(report.as_json()))
    assert cli("bench --from", path, "--chart", tmp_path / "board.svg").exit_code == 0
    assert r"$\foo$ \x1b" in "".join(ElementTree.parse(tmp_path / "board.svg").getroot().itertext())


@pytest.mark.parametrize("text", ["", "[]", '{"rows": []}'])
def test_a_file_that_is_no_saved_run_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    result = cli("bench --from", tmp_path / "other.json")
    assert (result.exit_code, "not a run" in result.stderr) == (2, True)


def test_an_interrupted_run_leaves_the_rows_that_it_finished(bench, monkeypatch, tmp_path):
    run, path = Race.__call__, tmp_path / "results.json"

    def interrupted(*arguments):
        if len(read(path).outcomes) == 3:
            raise KeyboardInterrupt
        return run(*arguments)

    monkeypatch.setattr(Race, "__call__", interrupted)
    _, report = bench("--board --group wide --peer cudnn")
    assert len(report.outcomes) == 3
    assert [*tmp_path.iterdir()] == [path]


@pytest.mark.slow
def test_host_and_build_times_are_reported(bench, monkeypatch):
    monkeypatch.setattr(overheads, "_CALLS", 2)
    result, report = bench("--board --group host --group build")
    assert result.exit_code == 0, result.output
    assert report.overheads["host"].keys() == {OURS, "cudnn"}
    seconds = report.overheads["build"]
    assert 0 < seconds["stored"] < seconds["stored from Python's start"]
    assert "first build of forward and backward" in result.stdout


def test_a_failed_build_does_not_cost_the_rows(bench, monkeypatch):
    monkeypatch.setattr("sys.executable", "false")
    result, report = bench("--board --group build --group mixed --peer none")
    assert result.exit_code == 1
    assert "FAILED build: a new process failed" in result.stdout
    assert len(report.outcomes) == 2


def test_without_a_gpu_it_sweeps_and_checks_but_gives_no_speed(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    path = tmp_path / "results.json"
    result = cli("bench --heads 1 --mask causal --batch 1,3 --length 16 --length 40 --json", path)
    assert result.exit_code == 0, result.output
    assert "TFLOP" not in result.stdout
    sizes = {(row.problem.batch, row.problem.keys) for row in read(path).outcomes}
    assert sizes == {(1, 16), (3, 16), (1, 40), (3, 40)}


@pytest.mark.parametrize("kinds", ["models", slow("kernels")])
def test_without_a_gpu_every_kind_of_row_is_checked(kinds, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = cli(f"bench --board --group {kinds} --json", tmp_path / "board.json")
    assert result.exit_code == 0, result.output
    report = read(tmp_path / "board.json")
    assert {x for x, each in report.board.items() if each} == {*rows.SETS[kinds]}
    for outcome in report.outcomes.values():
        assert outcome.milliseconds() is None
        assert 0 < max(outcome.results[OURS].errors.values()) < 0.2


def test_the_interpreter_runs_the_kernels_of_a_row():
    result = cli("bench --board --group even-decode --row fp8_cache --backend interpreter")
    assert result.exit_code == 0, result.output
    assert "| portable |" in result.stdout


def test_the_full_rows_are_planned_without_a_gpu():
    result = cli("bench --board --row s=131072 --row top_k --plan-only --target sm_90")
    assert result.exit_code == 0, result.output
    assert "s=131072 d=128 bshd causal\nhopper plan" in result.stdout
    assert "not planned: only the PyTorch layer is given latent, top_k" in result.stdout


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
    assert "bwd b=32 h=16 s=512 d=128 bhsd fp8\nportable plan for gfx950" in result.stdout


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
        ("--seed 0", "--seed needs --board"),
        ("--board --row nothing", "no row's title has 'nothing'"),
        ("--board --peer fa9", "fa9"),
        ("--peer cudnn -b=2", "does not go with CK's"),
        ("--from board.json --seed 1", "runs nothing"),
        ("--from board.json --board", "runs nothing"),
        ("--from missing.json", "No such file"),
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
    assert len(read(link).outcomes) == 2


def test_the_module_runs_and_helps_without_torch():
    result, imported = fresh_process("bench", "--help")
    assert "cuDNN" in result.stdout
    assert "-s_qpad=-1" in result.stdout
    assert "torch" not in imported


@pytest.mark.gpu
def test_each_peer_that_is_installed_agrees_on_a_gpu(tmp_path):
    result = cli("bench --board --group packed --rounds 1 --json", tmp_path / "board.json")
    assert result.exit_code == 0, result.output
    for outcome in read(tmp_path / "board.json").outcomes.values():
        assert outcome.results[OURS].peak_bytes > outcome.row.problem.cache_bytes
        assert all(outcome.milliseconds(name) for name in outcome.results)
        assert outcome.results.keys() | outcome.refusals.keys() <= {OURS, *PEERS}
