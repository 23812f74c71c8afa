"""A report as Markdown, which reads well in a terminal too."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from sdpa_graph.bench.entrants import OURS, PEERS, title_of
from sdpa_graph.bench.report.results import BEST_PEER, Outcome, Report, ratio
from sdpa_graph.bench.report.targets import ROW_FLOOR, Standing, standings
from sdpa_graph.terminal import ABSENT

_MIB = 2**20
_MOST_NAMED_ROWS = 2

Cells = Mapping[str, str | None]


def markdown(report: Report) -> str:
    """The summaries come last, where a terminal leaves them in sight."""
    groups = {name: report.finished(rows) for name, rows in report.board.items()}
    sections = {name: _table(map(_row_cells, outcomes)) for name, outcomes in groups.items()}
    sections["Notes"] = "\n".join(f"- {note}" for note in _notes(report))
    if any(x.milliseconds() for x in report.outcomes.values()) or report.overheads:
        lost = (x for x in report.outcomes.values() if (x.speedup() or 1) < ROW_FLOOR)
        cells = ({"row": str(x.row), "x best peer": _number(x.speedup())} for x in lost)
        sections[f"Rows under {ROW_FLOOR} x {BEST_PEER}"] = _table(cells)
        sections["Groups"] = _table(_group_cells(*each) for each in groups.items() if each[1])
        if report.seed is not None:
            sections["Targets"] = _table(map(_target_cells, standings(report)))
    facts = report.machine | ({"seed": str(report.seed)} if report.seed else {})
    heading = ", ".join(f"{name}: {value}" for name, value in facts.items())
    return "\n\n".join([heading, *(f"### {title}\n\n{x}" for title, x in sections.items() if x)])


def _table(rows: Iterable[Cells]) -> str:
    """A column with nothing in it is left out."""
    cells = [*rows]
    headings = [x for x in cells[0] if any(row[x] for row in cells)] if cells else []
    columns = [[heading, *(row[heading] or ABSENT for row in cells)] for heading in headings]
    for column in columns:
        width = max(map(len, column))
        column[:] = [cell.ljust(width) for cell in (column[0], "-" * width, *column[1:])]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def _number(value: float | None, digits: int = 2) -> str | None:
    return None if value is None else f"{value:.{digits}f}"


def _row_cells(x: Outcome) -> Cells:
    def microseconds(name: str) -> str | None:
        return "wrong" if x.result(name).fault else _number(ratio(x.milliseconds(name), 1e-3), 1)

    ours, baseline = x.result(OURS), [*filter(None, [x.row.baseline])]
    errors = [error for port, error in ours.errors.items() if not port.startswith("amax")]
    return {
        "row": str(x.row),
        "kernels": ours.kernels,
        **{f"{title_of(name)}, µs": microseconds(name) for name in (OURS, *baseline, *PEERS)},
        "TFLOP/s": _number(x.tflops(), 0),
        "x best peer": _number(x.speedup()),
        **{f"x {name}": _number(x.speedup(name)) for name in baseline},
        "x copy": _number(x.share_of_copy()),
        "MiB": _number(ratio(ours.peak_bytes, _MIB), 0),
        "best peer's": _number(ratio(x.result(BEST_PEER).peak_bytes, _MIB), 0),
        "error": None if None in errors else _number(max(filter(None, errors), default=None), 4),
        "check": "FAILED" if x.failure else "ok",
    }


def _group_cells(name: str, outcomes: Sequence[Outcome]) -> Cells:
    """Geometric means, over the rows that have the figure."""

    def mean(figures: Iterable[float | None], digits: int = 2) -> str | None:
        known = [*filter(None, figures)]
        return _number(statistics.geometric_mean(known), digits) if known else None

    winners = dict.fromkeys(title_of(x.best_peer) for x in outcomes if x.best_peer)
    return {
        "group": name,
        "rows": str(len(outcomes)),
        "TFLOP/s": mean((x.tflops() for x in outcomes), 0),
        "x best peer": mean(x.speedup() for x in outcomes),
        "worst row": _number(min(filter(None, (x.speedup() for x in outcomes)), default=None)),
        "x our baseline": mean(x.speedup(x.row.baseline) for x in outcomes if x.row.baseline),
        "memory x best peer": mean(x.memory_ratio() for x in outcomes),
        "best peers": ", ".join(winners),
    }


def _target_cells(standing: Standing) -> Cells:
    target, count = standing.target, len(standing.samples)
    digits, sign = 0 if target.goal > 100 else 2, "≤" if target.measure.is_ceiling else "≥"
    return {
        "work": target.title,
        "target": f"{sign} {target.goal:.{digits}f} {target.measure.unit}",
        "measured": _number(standing.figure, 3 if target.goal < 5 else 1),
        "as": f"{target.summary} of {count}" if count > 1 else None,
        "verdict": standing.verdict,
    }


def _notes(report: Report) -> Iterator[str]:
    remarks = defaultdict(list)
    for x in report.outcomes.values():
        if x.stage_microseconds is not None:
            stages = (f"{name} {time:.1f}" for name, time in x.stage_microseconds.items())
            yield f"{x.row}, in µs: {', '.join(stages) or 'no kernels seen'}"
        for label, reason in (pair for each in x.refusals.values() for pair in each.items()):
            remarks[f"{label} did not run", reason].append(str(x.row))
        for label, fault in x.wrong.items():
            remarks[f"{label} was wrong on", fault].append(str(x.row))
    for (what, reason), rows in sorted(remarks.items()):
        which = "; ".join(rows) if len(rows) <= _MOST_NAMED_ROWS else f"{len(rows)} rows"
        yield f"{what} {which}: {reason}"
    for name, peer in PEERS.items():
        lacks = [peer.lacks(row.features) for row in report.outcomes if name in row.peers]
        if features := ", ".join(sorted({x for each in lacks for x in each})):
            yield f"{name} is not raced with {features}: {sum(map(bool, lacks))} rows"
    for group, figures in report.overheads.items():
        yield f"{group}: " + ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
    yield from (f"FAILED {x.row}: {x.failure}" for x in report.outcomes.values() if x.failure)
    yield from (f"FAILED {group}: {reason}" for group, reason in report.failures.items())
