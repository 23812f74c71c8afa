"""`sdpa-graph bench`: a race against cuDNN, the board, or a stand-in for CK's runner."""

import re
from collections.abc import Iterator
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

import sdpa_graph
from sdpa_graph.bench.board.rows import Group, board
from sdpa_graph.bench.cases import Case, Mask, Pass
from sdpa_graph.bench.ck.flags import FLAGS, read_flags
from sdpa_graph.bench.ck.graphs import Declaration
from sdpa_graph.bench.ck.request import Request, make_request
from sdpa_graph.bench.graphs import declare
from sdpa_graph.bench.options import HEAD_SIZE, HEADS, ROUNDS, TOKENS, RaceOptions
from sdpa_graph.cli.exits import FAILED, UNUSABLE, reporting_failures, stop
from sdpa_graph.cli.options import BackendName, OneTarget, ProcessorCount, chosen_backend
from sdpa_graph.cli.outputs import claim_outputs, saving
from sdpa_graph.explain.tables import print_plan
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.pygraph import PyGraph, compilation_of
from sdpa_graph.terminal import say

CK_HELP = "**CK's flags**, with their defaults:\n\n" + "\n".join(
    f"- `-{name}={flag.default}`: {flag.meaning}" for name, flag in FLAGS.items()
)

_RACE, _BOARD, _CK = "The race against cuDNN", "The board", "CK's runner"


def _count(help: str, default: object) -> Any:
    return typer.Option(
        metavar="N", min=1, help=help, show_default=str(default), rich_help_panel=_RACE
    )


def _choices(option: str, kind: type[StrEnum], panel: str = _RACE) -> Any:
    help = f"One of {', '.join(kind)}. Repeatable."
    return typer.Option(
        option, metavar="NAME", help=help, show_default="all", rich_help_panel=panel
    )


def bench(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="-FLAG=VALUE", help="CK's flags, which are listed below."),
    ] = None,
    batches: Annotated[
        list[str] | None,
        typer.Option("--batch", metavar="N,...", help="Batch sizes to sweep. Repeatable."),
    ] = None,
    lengths: Annotated[
        list[str] | None,
        typer.Option("--length", metavar="N,...", help="Lengths to sweep. Repeatable."),
    ] = None,
    json_path: Annotated[
        Path | None, typer.Option("--json", metavar="OUT", help="Also write the results here.")
    ] = None,
    backend: Annotated[
        BackendName | None,
        typer.Option(
            metavar="NAME",
            help="triton, interpreter or reference. Only triton is timed.",
            show_default="triton on a GPU, else reference",
        ),
    ] = None,
    plan_only: Annotated[
        bool, typer.Option("--plan-only", help="Print the stages for --target, and run nothing.")
    ] = False,
    target: OneTarget = None,
    sm_count: ProcessorCount = None,
    forward: Annotated[
        bool, typer.Option("--forward", help="Run the forward pass.", rich_help_panel=_CK)
    ] = False,
    splits: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Run it with the keys in this many parts.", rich_help_panel=_CK
        ),
    ] = None,
    passes: Annotated[list[Pass] | None, _choices("--pass", Pass)] = None,
    masks: Annotated[list[Mask] | None, _choices("--mask", Mask)] = None,
    tokens: Annotated[
        int | None,
        _count("The batch is this over the length.", TOKENS),
    ] = None,
    heads: Annotated[int | None, _count("Query heads.", HEADS)] = None,
    kv_heads: Annotated[int | None, _count("Key and value heads.", "--heads")] = None,
    head_size: Annotated[int | None, _count("Features in a head.", HEAD_SIZE)] = None,
    rounds: Annotated[int | None, _count("Readings behind each median.", ROUNDS)] = None,
    stages: Annotated[
        bool, typer.Option("--stages", help="Also time each stage.", rich_help_panel=_RACE)
    ] = False,
    is_board: Annotated[
        bool,
        typer.Option(
            "--board",
            help="Run the board. It also takes --rounds and --stages.",
            rich_help_panel=_BOARD,
        ),
    ] = False,
    groups: Annotated[list[Group] | None, _choices("--group", Group, _BOARD)] = None,
    chart_path: Annotated[
        Path | None,
        typer.Option(
            "--chart", metavar="OUT", help="Draw it here, as SVG.", rich_help_panel=_BOARD
        ),
    ] = None,
) -> None:
    """Time attention, and check it against float64. With no GPU, only check.

    By default it races cuDNN, in bf16 and FP8. Given flags of Composable Kernel's (CK's) backward
    runner, such as `-b=2 -h=8 -s=512 -mask=b:128,0`, it runs that problem and reports as CK does.

    With `--board` it races every kind of attention against the peers that are installed.

    Exits with 1 if a result is wrong.
    """
    race = RaceOptions(passes, masks, tokens, heads, kv_heads, head_size, rounds, stages)
    sweep = _sizes("--batch", batches), _sizes("--length", lengths)
    is_forward = forward or splits is not None
    is_ck = bool(words or is_forward or (plan_only and not (race.given or is_board)))
    is_timed = not plan_only and chosen_backend(backend, "reference") == "triton"
    if (groups or chart_path) and not is_board:
        stop(f"{'--group' if groups else '--chart'} needs --board", UNUSABLE)
    if chart_path and chart_path.suffix.lower() != ".svg":
        stop(f"--chart draws SVG, so {chart_path} needs to end in .svg", UNUSABLE)
    if is_board and (is_ck or any(sweep) or set(race.given) - {"--rounds", "--stages"}):
        stop("--board has rows of its own: choose among them with --group", UNUSABLE)
    if is_ck and race.given:
        stop(f"{race.given[0]} belongs to the race, and does not go with CK's runner", UNUSABLE)
    if (target or sm_count) and not plan_only:
        stop("--target and --sm-count need --plan-only: a run uses the GPU present", UNUSABLE)
    is_small = not (is_timed or plan_only)
    try:
        if is_ck:
            request = make_request(read_flags(words or ()), *sweep, is_forward, splits, json_path)
            json_path = request.json_path
        elif is_board:
            rows = board(groups or [*Group], is_small)
            cases = [entry.case for entries in rows.values() for entry in entries]
        else:
            cases = race.cases(*sweep, is_small)
    except ValueError as error:
        stop(str(error), UNUSABLE)

    if plan_only:
        if json_path or chart_path or backend or rounds or stages:
            stop("--plan-only runs nothing, so it has no back end, timings or JSON", UNUSABLE)
        aim = {"target": target and str(target), "sm_count": sm_count, "backend": "triton"}
        with reporting_failures("bench"):
            _print_plans(_ck_graphs(request, aim) if is_ck else _race_graphs(cases, aim))
        return
    needs_timing = stages or chart_path or {Group.HOST, Group.BUILD} & {*(groups or ())}
    if not is_timed and (needs_timing or (is_ck and not request.validates)):
        stop("only the triton back end, on a GPU, can be timed: try --plan-only", FAILED)
    if chart_path and not find_spec("matplotlib"):
        stop("--chart needs matplotlib: pip install 'sdpa_graph[bench]'", FAILED)
    claim_outputs([json_path, chart_path])

    from sdpa_graph.bench.board.command import run_board
    from sdpa_graph.bench.ck.command import run_request
    from sdpa_graph.bench.command import run_race
    from sdpa_graph.harness.launch import Engine

    engine = Engine.named(chosen_backend(backend, "reference"))
    with reporting_failures("bench"), saving(json_path) as save:
        if is_ck:
            is_right, results = run_request(request, engine)
            save(results)
        elif is_board:
            is_right = run_board(engine, rows, rounds or ROUNDS, stages, save, chart_path)
        else:
            for case in cases:
                engine.check_room(compilation_of(declare(sdpa_graph, case)[0]).inferred)
            is_right = run_race(engine, cases, rounds or ROUNDS, stages, save)
    if not is_right:
        raise typer.Exit(FAILED)


def _sizes(option: str, lists: list[str] | None) -> list[int]:
    words = [word for each in lists or () for word in each.split(",")]
    if not all(re.fullmatch(r"[1-9][0-9]{0,6}", word) for word in words):
        stop(f"{option} takes sizes from 1 to 9999999, with commas between them", UNUSABLE)
    return [*map(int, words)]


def _ck_graphs(request: Request, aim: dict[str, Any]) -> Iterator[tuple[str, PyGraph]]:
    for problem in request.problems:
        yield f"{problem.options}\n{problem}", Declaration(problem, **aim).measured().graph


def _race_graphs(cases: list[Case], aim: dict[str, Any]) -> Iterator[tuple[str, PyGraph]]:
    for case in cases:
        graph, _ = declare(sdpa_graph, case, **aim)
        graph.create_execution_plans([HeurMode.FALLBACK if case.is_portable else HeurMode.A])
        yield str(case), graph


def _print_plans(graphs: Iterator[tuple[str, PyGraph]]) -> None:
    for number, (title, graph) in enumerate(graphs):
        say("\n" * bool(number) + title)
        print_plan(compilation_of(graph).plan.kernels)
