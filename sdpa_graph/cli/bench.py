"""`sdpa-graph bench`: a race against cuDNN, the board, or a stand-in for CK's runner."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import sdpa_graph
from sdpa_graph.bench.ck.flags import FLAGS, read_flags
from sdpa_graph.bench.ck.problem import CkProblem, problems_of
from sdpa_graph.bench.entrants import OUR_ENTRANTS, PEERS
from sdpa_graph.bench.entrants.declaration import Declaration, needs_stats
from sdpa_graph.bench.report.results import Report, reason_of
from sdpa_graph.bench.report.tables import markdown
from sdpa_graph.bench.rows import board as rows
from sdpa_graph.bench.rows.problem import Pass, Row
from sdpa_graph.cli.exits import FAILED, UNUSABLE, reporting_failures, stop
from sdpa_graph.cli.options import BackendName, OneTarget, ProcessorCount, chosen_backend
from sdpa_graph.cli.outputs import claim_outputs, saving
from sdpa_graph.explain.tables import print_plan
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.pygraph import PyGraph, compilation_of
from sdpa_graph.terminal import say

CK_HELP = "**CK's flags**, with their defaults:\n\n" + "\n".join(
    f"- `-{name}={flag['text']}`: {flag['help']}" for name, flag in FLAGS.items()
)

_RACE, _BOARD, _CK = "The race against cuDNN", "The board", "CK's runner"
_ROUNDS = 6


def _option(name: str, metavar: str, help: str, panel: str | None = None, **more: Any) -> Any:
    return typer.Option(name, metavar=metavar, help=help, rich_help_panel=panel, **more)


def _flag(name: str, help: str, panel: str | None = None) -> Any:
    return typer.Option(name, help=help, rich_help_panel=panel)


def _count(name: str, help: str, default: object) -> Any:
    return _option(name, "N", help, _RACE, min=1, show_default=str(default))


def _names(name: str, choices: Sequence[str], panel: str) -> Any:
    def check(words: list[str] | None) -> list[str] | None:
        if unknown := [word for word in words or () if word not in choices]:
            raise typer.BadParameter(f"{unknown[0]!r} is not one of {', '.join(choices)}")
        return words

    return _option(name, "NAME", f"One of {', '.join(choices)}. Repeatable.", panel, callback=check)


Words = list[str] | None


def bench(
    words: Annotated[
        Words, typer.Argument(metavar="-FLAG=VALUE", help="CK's flags, which are listed below.")
    ] = None,
    batches: Annotated[Words, _option("--batch", "N,...", "Batch sizes to sweep.")] = None,
    lengths: Annotated[Words, _option("--length", "N,...", "Lengths to sweep.")] = None,
    json_path: Annotated[Path | None, _option("--json", "OUT", "Also write the results.")] = None,
    backend: Annotated[
        BackendName | None,
        _option("--backend", "NAME", "triton, which alone is timed; interpreter; or reference."),
    ] = None,
    plan_only: Annotated[bool, _flag("--plan-only", "Only print the stages for --target.")] = False,
    target: OneTarget = None,
    sm_count: ProcessorCount = None,
    forward: Annotated[bool, _flag("--forward", "Run the forward pass.", _CK)] = False,
    splits: Annotated[
        int | None, _option("--splits", "N", "Run it with the keys in N parts.", _CK, min=1)
    ] = None,
    passes: Annotated[Words, _names("--pass", rows.PASSES, _RACE)] = None,
    masks: Annotated[Words, _names("--mask", rows.MASKS, _RACE)] = None,
    tokens: Annotated[int | None, _count("--tokens", "Batch times length.", rows.TOKENS)] = None,
    heads: Annotated[int | None, _count("--heads", "Query heads.", rows.HEADS)] = None,
    kv_heads: Annotated[int | None, _count("--kv-heads", "Key and value heads.", "--heads")] = None,
    head_size: Annotated[int | None, _count("--head-size", "Features.", rows.HEAD_SIZE)] = None,
    rounds: Annotated[int | None, _count("--rounds", "Readings in a median.", _ROUNDS)] = None,
    stages: Annotated[bool, _flag("--stages", "Also time each stage.", _RACE)] = False,
    peers: Annotated[Words, _names("--peer", [*PEERS, "none"], _RACE)] = None,
    is_board: Annotated[
        bool, _flag("--board", "Run the board. It takes --rounds, --stages and --peer.", _BOARD)
    ] = False,
    groups: Annotated[Words, _names("--group", [*rows.SETS, *rows.GROUPS], _BOARD)] = None,
    texts: Annotated[
        Words, _option("--row", "TEXT", "Only rows whose title has this. Repeatable.", _BOARD)
    ] = None,
    seed: Annotated[
        int | None, _option("--seed", "N", "Draw other shapes of the same kinds.", _BOARD, min=0)
    ] = None,
    chart_path: Annotated[Path | None, _option("--chart", "OUT", "Draw it as SVG.", _BOARD)] = None,
    saved: Annotated[
        list[Path] | None,
        _option("--from", "FILE", "Report a saved run, and run nothing. Repeatable.", _BOARD),
    ] = None,
) -> None:
    """Time attention, and check it against float64. With no GPU, only check.

    By default it races cuDNN, in bf16 and FP8. Given flags of Composable Kernel's (CK's) backward
    runner, such as `-b=2 -h=8 -s=512 -mask=b:128,0`, it runs that problem and reports as CK does.

    With `--board` it races every kind of attention against the peers that are installed.

    Exits with 1 if a result of sdpa_graph's is wrong.
    """
    sweep = _sizes("--batch", batches), _sizes("--length", lengths)
    sizes = {"tokens": tokens, "heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    shape = {name: x for name, x in {"pass": passes, "mask": masks, **sizes}.items() if x}
    of_shape = _given(**shape)
    of_timing = _given(rounds=rounds, stages=stages, peer=peers)
    of_board = _given(group=groups, row=texts, seed=seed is not None)
    is_forward = forward or splits is not None
    is_ck = bool(words or is_forward or (plan_only and not (of_shape or of_timing or is_board)))
    if chart_path and chart_path.suffix.lower() != ".svg":
        stop(f"--chart draws SVG, so {chart_path} needs to end in .svg", UNUSABLE)
    if chart_path and not find_spec("matplotlib"):
        stop("--chart needs matplotlib: pip install 'sdpa_graph[bench]'", FAILED)
    if (target or sm_count) and not plan_only:
        stop("--target and --sm-count need --plan-only: a run uses the GPU present", UNUSABLE)
    if saved:
        if any((is_ck, is_board, *sweep, of_shape, of_timing, of_board, backend, plan_only)):
            stop("--from runs nothing, so it takes only --chart and --json", UNUSABLE)
        _report_saved(saved, json_path, chart_path)
        return
    if (of_board or chart_path) and not is_board:
        stop(f"{[*of_board, '--chart'][0]} needs --board", UNUSABLE)
    if is_board and (is_ck or any(sweep) or of_shape):
        stop("--board has rows of its own: choose among them with --group", UNUSABLE)
    if is_ck and (of_race := of_shape + of_timing):
        stop(f"{of_race[0]} belongs to the race, and does not go with CK's runner", UNUSABLE)

    is_timed = not plan_only and chosen_backend(backend, "reference") == "triton"
    is_small = not (is_timed or plan_only)
    try:
        if is_ck:
            flags = read_flags(words or ())
            problems, json_path = problems_of(flags, *sweep, is_forward, splits, json_path)
        elif is_board:
            board = rows.board(groups or (), seed or 0, is_small, texts or ())
        else:
            board = rows.sweep(is_small, *sweep, shape)
    except ValueError as error:
        stop(str(error), UNUSABLE)

    if plan_only:
        if json_path or chart_path or backend or of_timing:
            stop("--plan-only runs nothing, so it has no back end, timings or JSON", UNUSABLE)
        aim = {"target": target and str(target), "sm_count": sm_count, "backend": "triton"}
        with reporting_failures("bench"):
            _print_plans(_ck_graphs(problems, aim) if is_ck else _board_graphs(board, aim))
        return
    needs_timing = stages or chart_path or peers or {*rows.OVERHEADS} & {*(groups or ())}
    if not is_timed and (needs_timing or (is_ck and not problems[0].v)):
        stop("only the triton back end, on a GPU, can be timed: try --plan-only", FAILED)
    claim_outputs([json_path, chart_path])

    from sdpa_graph.bench.ck.runner import run_problems
    from sdpa_graph.bench.command import run
    from sdpa_graph.harness.launch import Engine

    engine = Engine.named(chosen_backend(backend, "reference"))
    with reporting_failures("bench"), saving(json_path) as save:
        if is_ck:
            is_right, results = run_problems(problems, engine)
            save(results)
        else:
            if not is_board:
                for row in (row for each in board.values() for row in each):
                    engine.check_room(compilation_of(_graphs_of(row)[-1]).inferred)
            if peers:
                named = tuple(name for name in PEERS if name in peers)
                board = {x: [replace(row, peers=named) for row in board[x]] for x in board}
            report = Report(board, (seed or 0) if is_board else None)
            run(report, engine, rounds or _ROUNDS, stages, save)
            _show(report, chart_path)
            is_right = report.is_right
            if not is_timed:
                say(f"\nChecked on the CPU{', at small sizes' * is_board}. Speed needs a GPU.")
    if not is_right:
        raise typer.Exit(FAILED)


def _given(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name, value in options.items() if value]


def _sizes(option: str, lists: Words) -> list[int]:
    words = [word for each in lists or () for word in each.split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,6}", word) for word in words):
        stop(f"{option} takes sizes from 1 to 9999999, with commas between them", UNUSABLE)
    return [*map(int, words)]


def _show(report: Report, chart_path: Path | None) -> None:
    say(markdown(report))
    if chart_path:
        from sdpa_graph.bench.report.chart import draw

        draw(report, chart_path)


def _report_saved(paths: Sequence[Path], json_path: Path | None, chart_path: Path | None) -> None:
    for path in paths:
        claim_outputs([json_path, chart_path], other_input=path)
    report, *others = map(_read_saved, paths)
    for path, later in zip(paths[1:], others, strict=True):
        if (later.card, later.seed) != (report.card, report.seed):
            stop(f"{path} is of another card or another seed than {paths[0]}", UNUSABLE)
        report.update(later)
    if chart_path and not any(x.milliseconds() for x in report.outcomes.values()):
        stop("--chart has nothing to draw: no row of the run was timed", UNUSABLE)
    with reporting_failures("bench"), saving(json_path) as save:
        save(report.as_json())
        _show(report, chart_path)
    if not report.is_right:
        raise typer.Exit(FAILED)


def _read_saved(path: Path) -> Report:
    try:
        report = Report.from_json(json.loads(path.read_bytes()))
        markdown(report)  # which reads every figure
    except OSError as error:
        stop(f"{path}: {error.strerror or error}", UNUSABLE)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        cause = f"it has no key {error}" if isinstance(error, KeyError) else reason_of(error)
        stop(
            f"{path}: not a run that can be reported here ({cause}). --from takes what --json "
            "writes for a race or a board in this release, and not CK's records",
            UNUSABLE,
        )
    return report


def _graphs_of(row: Row, **aim: Any) -> list[PyGraph]:
    directions = {Pass.FORWARD: [False], Pass.BACKWARD: [True], Pass.STEP: [False, True]}
    stats = needs_stats(row.problem, row.timed)
    return [
        Declaration(sdpa_graph, row.problem, x, stats, **aim).graph for x in directions[row.timed]
    ]


def _ck_graphs(
    problems: list[CkProblem], aim: dict[str, Any]
) -> Iterator[tuple[str, list[PyGraph]]]:
    from sdpa_graph.bench.ck.graphs import CkGraph

    for problem in problems:
        yield f"{problem.options}\n{problem}", [CkGraph(problem, problem.is_forward, **aim).graph]


def _board_graphs(board: rows.Board, aim: dict[str, Any]) -> Iterator[tuple[str, list[PyGraph]]]:
    for row in (row for each in board.values() for row in each):
        if lacking := OUR_ENTRANTS["graph"].lacks(row.features):
            yield f"{row}\nnot planned: only the PyTorch layer is given {', '.join(lacking)}", []
            continue
        graphs = _graphs_of(row, **aim)
        for graph in graphs:
            graph.create_execution_plans([HeurMode["FALLBACK" if row.ours == "portable" else "A"]])
        yield str(row), graphs


def _print_plans(plans: Iterator[tuple[str, list[PyGraph]]]) -> None:
    for number, (title, graphs) in enumerate(plans):
        say("\n" * bool(number) + title)
        for graph in graphs:
            print_plan(compilation_of(graph).plan.kernels)
