"""A race's rows as a table and as JSON."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from rich.table import Table

from sdpa_graph.bench.cases import Pass
from sdpa_graph.bench.results import BEST_PEER, CUDNN, FLASH, FLASH_3, FLEX, OURS, Row
from sdpa_graph.terminal import ABSENT, add_row, new_table, verdict

_MIB = 2**20
_MOST_NAMED_CASES = 3
_JSON_NAMES = {OURS: "sdpa_graph", CUDNN: "cudnn", FLASH_3: "fa3", FLEX: "flex", FLASH: "flash"}


def machine_line(facts: Mapping[str, str]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in facts.items())


def geometric_means(rows: Sequence[Row]) -> dict[Pass, float]:
    """The speed-up of each pass whose rows were all compared and right."""
    means = {}
    for kind in Pass:
        of_kind = [row for row in rows if row.case.kind is kind]
        speedups = [speedup for row in of_kind if (speedup := row.speedup(CUDNN))]
        if speedups and len(speedups) == len(of_kind):
            means[kind] = statistics.geometric_mean(speedups)
    return means


def _figures(row: Row, entrant: str) -> tuple[str, str, str]:
    """TFLOP/s, error and workspace."""
    if entrant not in row.results:
        return "not run", ABSENT, ABSENT
    workspace = (row.results[entrant].workspace_bytes or 0) / _MIB
    tflops = row.tflops(entrant)
    return (
        f"{tflops:.0f}" if tflops else ABSENT,
        f"{row.worst_error(entrant):.4f}",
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
            f"{speedup:.2f}" if (speedup := row.speedup(CUDNN)) else ABSENT,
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
    """The lines under the table: refusals and failures."""
    refused = defaultdict(list)
    for row in rows:
        for entrant, refusal in row.refusals.items():
            refused[entrant, refusal.reason].append(str(row.case))
    for (entrant, reason), cases in sorted(refused.items()):
        which = "; ".join(cases) if len(cases) <= _MOST_NAMED_CASES else f"{len(cases)} cases"
        yield f"{entrant} did not run {'any case' if len(cases) == len(rows) else which}: {reason}"
    for row in rows:
        for failure in row.failures:
            yield f"FAILED {row.case}: {failure}"


def stages_lines(rows: Sequence[Row]) -> Iterator[str]:
    yield "microseconds by stage:"
    for row in rows:
        stages = (f"{name} {time:.1f}" for name, time in (row.stage_microseconds or {}).items())
        yield f"{row.case}: {', '.join(stages) or 'no kernels seen'}"


def as_json(machine: Mapping[str, str], rows: Sequence[Row]) -> dict[str, object]:
    means = geometric_means(rows)
    return {"machine": machine, "geometric_means": means, "rows": [*map(row_json, rows)]}


def row_json(row: Row) -> dict[str, object]:
    def entrant(name: str) -> dict[str, object]:
        if name not in row.results:
            return {"not_run": row.refusals[name].reason if name in row.refusals else "left out"}
        result = row.results[name]
        # JSON has no NaN.
        errors = {port: e if math.isfinite(e) else None for port, e in result.errors.items()}
        return {**vars(result), "tflops": row.tflops(name), "errors": errors}

    return {
        "case": str(row.case),
        "pass": row.case.kind,
        **vars(row.case.shape),
        "kernels": row.family,
        **{key: entrant(name) for name, key in _JSON_NAMES.items()},
        "ratio": row.speedup(CUDNN),
        "best_peer": row.best_peer,
        "ratio_to_best_peer": row.speedup(BEST_PEER),
        "memory_ratio": row.memory_ratio,
        "copy_bytes_a_second": row.copy_bytes_a_second,
        "share_of_copy": row.share_of_copy,
        "failures": row.failures,
        "stage_microseconds": row.stage_microseconds,
    }
