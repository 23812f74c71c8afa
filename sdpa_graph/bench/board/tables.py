"""The board as Markdown, which reads well in a terminal too, and as JSON."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from sdpa_graph.bench import report
from sdpa_graph.bench.board.rows import Group
from sdpa_graph.bench.board.targets import MEMORY_CEILING, ROW_FLOOR, Findings, Standing, standings
from sdpa_graph.bench.results import BEST_PEER, CUDNN, OURS, PEERS, Row
from sdpa_graph.terminal import ABSENT

_MIB = 2**20


def markdown(findings: Findings, is_timed: bool) -> str:
    """The summary comes last, where a terminal leaves it in sight."""
    sections = {
        f"{group}{_unit(group) if is_timed else ''}": _rows_table(group, rows, is_timed)
        for group in findings.board
        if (rows := findings.rows_of(group))
    }
    notes = [*report.notes([*findings.rows.values()]), *(f"FAILED {x}" for x in findings.failures)]
    entries = [entry for each in findings.board.values() for entry in each]
    for peer in PEERS if is_timed else ():
        if count := sum(peer not in entry.peers for entry in entries):
            notes.append(f"{peer} was left out of {count} cases.")
    sections["Notes"] = "\n".join(f"- {note}" for note in notes)
    if is_timed:
        sections[f"Rows under {ROW_FLOOR} x {BEST_PEER}"] = _lost_table(findings.lost_rows)
        sections[f"Rows over {MEMORY_CEILING} x cuDNN's memory"] = _heavy_table(findings.heavy_rows)
        sections["Targets"] = _targets_table(standings(findings))
    return "\n\n".join(f"### {title}\n\n{body or 'None.'}" for title, body in sections.items())


def as_json(machine: Mapping[str, str], findings: Findings) -> dict[str, object]:
    builds = findings.builds and dict(
        zip(("first", "cached"), map(asdict, findings.builds), strict=True)
    )
    return {
        "machine": machine,
        "targets": [
            {**asdict(each), "figure": each.figure, "verdict": each.verdict}
            for each in standings(findings)
        ],
        "rows_under_the_floor": [str(row.case) for row in findings.lost_rows],
        "execute_microseconds": findings.execute_microseconds,
        "build_seconds": builds,
        "failures": findings.failures,
        "rows": [
            {"group": group, **report.row_json(row)}
            for group in findings.board
            for row in findings.rows_of(group)
        ],
    }


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = headings, ["-" * width for width in widths], *rows
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _number(value: float | None, digits: int = 2) -> str:
    return ABSENT if value is None else f"{value:.{digits}f}"


def _unit(group: Group) -> str:
    return ", in µs" if group is Group.DECODE else ", in TFLOP/s"


def _speed(row: Row, entrant: str) -> str:
    if row.case.shape.is_decoding:
        milliseconds = row.milliseconds(entrant)
        return _number(milliseconds and milliseconds * 1e3, 1)
    return _number(row.tflops(entrant), 0)


def _rows_table(group: Group, rows: Sequence[Row], is_timed: bool) -> str:
    peers = [peer for peer in PEERS if any(peer in row.results for row in rows)]

    def cells(row: Row) -> Iterator[tuple[str, str]]:
        yield from {"row": str(row.case), "kernels": row.family or ABSENT}.items()
        if is_timed:
            yield from ((entrant, _speed(row, entrant)) for entrant in (OURS, *peers))
            yield "x best peer", _number(row.speedup(BEST_PEER))
            if group is Group.DECODE:
                yield "cache, MiB", _number(row.case.cache_bytes / _MIB, 0)
                yield "x copy", _number(row.share_of_copy)
            yield "memory x cuDNN", _number(row.memory_ratio)
        yield "error", _number(row.worst_error(OURS) if OURS in row.results else None, 4)
        yield "check", "FAILED" if row.failures else "ok"

    lines = [dict(cells(row)) for row in rows]
    return _table([*lines[0]], [[*line.values()] for line in lines])


def _lost_table(rows: Sequence[Row]) -> str:
    cells = [(str(x.case), x.best_peer or ABSENT, _number(x.speedup(BEST_PEER))) for x in rows]
    return _table(("row", "best peer", "ratio"), cells)


def _heavy_table(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        peaks = (_number((row.peak_bytes(name) or 0) / _MIB, 0) for name in (OURS, CUDNN))
        return [str(row.case), *peaks, _number(row.memory_ratio)]

    return _table(("row", f"{OURS}, MiB", f"{CUDNN}, MiB", "ratio"), [*map(cells, rows)])


def _targets_table(all_standings: Sequence[Standing]) -> str:
    def cells(each: Standing) -> list[str]:
        digits = 0 if each.target > 100 else 1 if each.target > 10 else 2
        count = f" of {len(each.samples)}" if len(each.samples) > 1 else ""
        return [
            each.title,
            f"{'≤' if each.is_ceiling else '≥'} {each.target:.{digits}f} {each.unit}",
            _number(each.figure, digits + (digits == 2)) + f" ({each.remark})" * bool(each.remark),
            each.summary + count,
            each.verdict,
        ]

    return _table(("group", "target", "measured", "as", "verdict"), [*map(cells, all_standings)])
