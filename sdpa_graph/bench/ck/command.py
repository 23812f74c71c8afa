"""CK's runner from start to finish."""

from sdpa_graph.bench.ck import report
from sdpa_graph.bench.ck.request import Request
from sdpa_graph.bench.ck.runner import pieces_of, run_problem
from sdpa_graph.harness.launch import Engine
from sdpa_graph.terminal import print_table, progress, say


def run_request(request: Request, engine: Engine) -> tuple[bool, object]:
    """Prints the results. Returns whether all of them were right, and their JSON."""
    problems = request.problems
    steps = sum(len(pieces_of(problem, engine)) for problem in problems)
    with progress(steps, is_still=engine.is_timed) as start:
        outcomes = [run_problem(problem, request, engine, start) for problem in problems]

    say(problems[0].options, "bold")
    say(f"ran with {engine}" + "; speed needs a GPU" * (not engine.is_timed) + "\n")
    print_table(report.results_table(outcomes))
    for outcome in outcomes:
        for note in report.notes(outcome, request.names_kernels):
            say(note)
    records = [report.as_json(outcome) for outcome in outcomes]
    is_right = not any(outcome.failed for outcome in outcomes)
    return is_right, records if len(records) > 1 else records[0]
