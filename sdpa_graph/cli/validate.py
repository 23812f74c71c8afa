"""`sdpa-graph validate`."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from sdpa_graph.cli import graph_file
from sdpa_graph.cli.exits import FAILED, UNUSABLE
from sdpa_graph.cli.options import GraphFile, ManyTargets, target_names
from sdpa_graph.nodes.errors import GraphFormatError, Problem, Report
from sdpa_graph.terminal import add_row, new_table, print_table, say, verdict


class Rules(StrEnum):
    NATIVE = auto()
    CUDNN = auto()


class Format(StrEnum):
    TEXT = auto()
    JSON = auto()


def validate(
    file: GraphFile,
    targets: ManyTargets = None,
    rules: Annotated[
        Rules, typer.Option(help="Whose verdict to give: this compiler's, or cuDNN's.")
    ] = Rules.NATIVE,
    output_format: Annotated[
        Format, typer.Option("--format", help="JSON is for scripts.")
    ] = Format.TEXT,
) -> None:
    """Say whether a graph will run on a GPU, and if not, why.

    Exits with 0 if it is valid on every target given, 1 if it is invalid or unsupported on any,
    and 2 if the file cannot be read.
    """
    names = target_names(targets)
    if output_format is Format.JSON:
        reports = _check_for_scripts(file, names, rules)
    else:
        graph = graph_file.load(file)
        reports = [graph.check(name, rules=rules.value) for name in names]
        _print_reports(file, reports, rules)
    if not all(reports):
        raise typer.Exit(FAILED)


def _verdict(problems: Sequence[Problem]) -> str:
    if not problems:
        return "valid"
    return "unsupported" if all(problem.unsupported for problem in problems) else "invalid"


def _check_for_scripts(file: Path, names: Sequence[str | None], rules: Rules) -> list[Report]:
    def answer(reports: Sequence[Report], losses: Sequence[str], error: str | None) -> None:
        targets = {
            report.target: {
                "verdict": _verdict(report.problems),
                "problems": [asdict(problem) for problem in report.problems],
            }
            for report in reports
        }
        document = {"file": str(file), "rules": rules, "ok": error is None and all(reports)}
        document |= {"error": error, "warnings": losses, "targets": targets}
        print(json.dumps(document, indent=2))

    try:
        loaded = graph_file.read(file)
    except GraphFormatError as error:
        answer([], [], str(error))
        raise typer.Exit(UNUSABLE) from None
    reports = [loaded.graph.check(name, rules=rules.value) for name in names]
    answer(reports, loaded.losses, None)
    return reports


def _print_reports(file: Path, reports: Sequence[Report], rules: Rules) -> None:
    """A problem that several targets share is listed once, under a number."""
    numbers: dict[Problem, int] = defaultdict(lambda: len(numbers) + 1)
    table = new_table(("target", "verdict", "problems"))
    for report in reports:
        listed = ", ".join(str(numbers[problem]) for problem in report.problems)
        add_row(table, report.target, verdict(_verdict(report.problems), report.ok), listed)

    by_whom = " under cuDNN's rules" * (rules is Rules.CUDNN)
    if len(reports) == 1:
        (report,) = reports
        summary = f"{file}: {_verdict(report.problems)} for {report.target}{by_whom}"
        say(summary, "green" if report.ok else "bold red")
    else:
        say(f"{file}: valid for {sum(map(bool, reports))} of {len(reports)} targets{by_whom}\n")
        print_table(table, wrap=True)
    for problem, number in numbers.items():
        say(f"\n{number}. " + str(problem).replace("\n", "\n "))
