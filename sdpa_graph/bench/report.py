"""A race's rows as a table and as JSON."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from rich.table import Table

from sdpa_graph.bench.cases import Case, Pass
from sdpa_graph.bench.race import CUDNN, OURS, Row
from sdpa_graph.terminal import ABSENT, add_row, new_table, verdict

_MIB = 2**20


def geometric_means(rows: Sequence[Row]) -> dict[Pass, float]:
    """The speed-up of each pass whose rows were all compared and right."""
    means = {}
    for kind in Pass:
        of_kind = [row for row in rows if row.case.kind is kind]
        speedups = [row.speedup for row in of_kind if row.speedup and not row.failures]
        if speedups and len(speedups) == len(of_kind):
            means[kind] = statistics.geometric_mean(speedups)
    return means


def _worst_error(row: Row, entrant: str) -> float:
    errors = [row.results[entrant].errors[port] for port in row.case.kind.results]
    return math.nan if any(map(math.isnan, errors)) else max(errors)


def _figures(row: Row, entrant: str) -> tuple[str, str, str]:
    """TFLOP/s, error and workspace."""
    if entrant in row.refusals:
        return "not run", ABSENT, ABSENT
    workspace = row.results[entrant].workspace_bytes / _MIB
    tflops = row.tflops(entrant)
    return (
        f"{tflops:.0f}" if tflops else ABSENT,
        f"{_worst_error(row, entrant):.4f}",
        f"{workspace:.1f}",
    )


def results_table(rows: Sequence[Row]) -> Table:
    table = new_table(
        ("pass", "mask", "kernels"),
        (
            *("batch", "length", "TFLOP/s\nours", "TFLOP/s\ncuDNN", "ratio"),
            *("error\nours", "error\ncuDNN", "workspace\nMiB, ours", "workspace\nMiB, cuDNN"),
            "check",
        ),
    )
    for row in sorted(rows, key=lambda row: list(Pass).index(row.case.kind)):
        shape = row.case.shape
        speeds, errors, workspaces = zip(_figures(row, OURS), _figures(row, CUDNN), strict=True)
        add_row(
            table,
            *(row.case.kind, shape.mask, row.family or ABSENT, shape.batch, shape.length),
            *speeds,
            f"{row.speedup:.2f}" if row.speedup else ABSENT,
            *errors,
            *workspaces,
            verdict("FAILED" if row.failures else "ok", not row.failures),
        )
    return table


def untimed_table(rows: Sequence[Row]) -> Table:
    table = new_table(("pass", "mask", "kernels"), ("batch", "length", "error", "check"))
    for row in rows:
        case, check = row.case, verdict("FAILED" if row.failures else "ok", not row.failures)
        labels = case.kind, case.shape.mask, row.family or ABSENT
        add_row(table, *labels, case.shape.batch, case.shape.length, _figures(row, OURS)[1], check)
    return table


def notes(rows: Sequence[Row]) -> Iterator[str]:
    """The lines under the table: means, refusals and failures."""
    for kind, mean in geometric_means(rows).items():
        yield f"geometric mean, {kind}: {mean:.3f} x cuDNN"
    refused = defaultdict(list)
    for row in rows:
        for entrant, refusal in row.refusals.items():
            refused[entrant, refusal.reason].append(str(row.case))
    for (entrant, reason), cases in refused.items():
        which = "any case" if len(cases) == len(rows) else ", ".join(cases)
        yield f"{entrant} did not run {which}: {reason}"
    for row in rows:
        for failure in row.failures:
            yield f"FAILED {row.case}: {failure}"


def stages_line(case: Case, microseconds: Mapping[str, float]) -> str:
    stages = ", ".join(f"{name} {time:.1f}" for name, time in microseconds.items())
    return f"{case}: {stages or 'no kernels seen'}"


def as_json(
    machine: Mapping[str, str], rows: Sequence[Row], stages: Mapping[Case, Mapping[str, float]]
) -> dict[str, object]:
    def entrant(row: Row, name: str) -> dict[str, object]:
        if name in row.refusals:
            return {"not_run": row.refusals[name].reason}
        result = row.results[name]
        # JSON has no NaN.
        errors = {port: e if math.isfinite(e) else None for port, e in result.errors.items()}
        return {**asdict(result), "tflops": row.tflops(name), "errors": errors}

    return {
        "machine": machine,
        "geometric_means": geometric_means(rows),
        "rows": [
            {
                "pass": row.case.kind,
                **asdict(row.case.shape),
                "kernels": row.family,
                "sdpa_graph": entrant(row, OURS),
                "cudnn": entrant(row, CUDNN),
                "ratio": row.speedup,
                "failures": row.failures,
                "stage_microseconds": stages.get(row.case),
            }
            for row in rows
        ],
    }
