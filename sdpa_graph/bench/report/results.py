"""What a run finds. The JSON holds all of it, so the tables and the chart can come from it."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from sdpa_graph.bench.entrants import OURS, PEERS
from sdpa_graph.bench.rows.board import Board
from sdpa_graph.bench.rows.problem import Pass, Problem, Row

BEST_PEER = "the best peer"

_LONGEST_REASON = 300


def reason_of(error: Exception) -> str:
    return " ".join(str(error).split())[:_LONGEST_REASON] or type(error).__name__


@dataclass
class Result:
    """Of an entrant, in its fastest setting."""

    setting: str
    milliseconds: float | None = None  # None unless it was right, and timed
    errors: Mapping[str, float | None] = field(default_factory=dict)  # None for NaN
    fault: str | None = None
    peak_bytes: int | None = None
    kernels: str | None = None  # the family that sdpa_graph chose


@dataclass
class Outcome:
    row: Row
    results: dict[str, Result] = field(default_factory=dict)
    refusals: dict[str, dict[str, str]] = field(default_factory=dict)  # by entrant and setting
    wrong: dict[str, str] = field(default_factory=dict)  # by setting
    milliseconds_by_setting: dict[str, float] = field(default_factory=dict)
    copy_bytes_a_second: float | None = None  # read and written, timed among the entrants
    lost_milliseconds: float | None = None  # that the busy processors explain
    stage_microseconds: Mapping[str, float] | None = None

    @property
    def failure(self) -> str | None:
        """Only sdpa_graph can fail a row. A peer that is wrong is no yardstick, and that is all."""
        for name in filter(None, (OURS, self.row.baseline)):
            if name not in self.results:
                return f"{name} did not run"
            if fault := self.results[name].fault:
                return f"{name}'s {fault}"
        return None

    @property
    def best_peer(self) -> str | None:
        times = {peer: time for peer in PEERS if (time := self.milliseconds(peer))}
        return min(times, key=times.__getitem__, default=None)

    def result(self, entrant: str) -> Result:
        name = self.best_peer if entrant == BEST_PEER else entrant
        return self.results.get(name or "") or Result("")

    def milliseconds(self, entrant: str = OURS) -> float | None:
        return self.result(entrant).milliseconds

    def tflops(self, entrant: str = OURS) -> float | None:
        return ratio(self.row.flop / 1e9, self.milliseconds(entrant))

    def speedup(self, other: str = BEST_PEER) -> float | None:
        return ratio(self.milliseconds(other), self.milliseconds())

    def memory_ratio(self, other: str = BEST_PEER) -> float | None:
        return ratio(self.result(OURS).peak_bytes, self.result(other).peak_bytes)

    def share_of_copy(self) -> float | None:
        """How fast sdpa_graph reads the cache, over how fast a plain copy moves bytes."""
        copy_milliseconds = ratio(self.row.problem.cache_bytes * 1e3, self.copy_bytes_a_second)
        return ratio(copy_milliseconds, self.milliseconds())

    def unexplained_slowdown(self) -> float | None:
        """The time beside another stream, over the time alone and what the processors cost."""
        alone, lost = self.milliseconds("alone"), self.lost_milliseconds
        return ratio(self.milliseconds(), alone and lost and alone + lost)


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


@dataclass
class Report:
    board: Board
    seed: int | None = None  # None for a sweep, which has no targets
    machine: dict[str, str] = field(default_factory=dict)
    outcomes: dict[Row, Outcome] = field(default_factory=dict)
    overheads: dict[str, dict[str, float]] = field(default_factory=dict)  # by group
    failures: dict[str, str] = field(default_factory=dict)  # why a group has no overheads

    @property
    def card(self) -> str:
        return self.machine.get("card", "an unknown card")

    @property
    def is_right(self) -> bool:
        return not (self.failures or any(x.failure for x in self.outcomes.values()))

    def finished(self, rows: Sequence[Row]) -> list[Outcome]:
        return [self.outcomes[row] for row in rows if row in self.outcomes]

    def as_json(self) -> dict[str, object]:
        def entry(row: Row) -> dict[str, object]:
            if not (outcome := self.outcomes.get(row)):
                return {"title": str(row), "row": _row_json(row)}
            results = {name: asdict(result) for name, result in outcome.results.items()}
            return {"title": str(row), **vars(outcome), "row": _row_json(row), "results": results}

        facts = {x: getattr(self, x) for x in ("machine", "seed", "overheads", "failures")}
        return facts | {"groups": {name: [*map(entry, rows)] for name, rows in self.board.items()}}

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        report = cls({}, saved["seed"], saved["machine"], {}, saved["overheads"], saved["failures"])
        for group, entries in saved["groups"].items():
            report.board[group] = rows = [_row_of(entry["row"]) for entry in entries]
            for row, entry in zip(rows, entries, strict=True):
                if "results" in entry:
                    results = {name: Result(**x) for name, x in entry["results"].items()}
                    facts = {x: entry[x] for x in entry.keys() - {"title", "row", "results"}}
                    report.outcomes[row] = Outcome(row, results, **facts)
        return report

    def update(self, later: "Report") -> None:
        """Takes the groups of another run, in place of any that both have."""
        self.board |= later.board
        self.machine |= later.machine
        kept = self.board.keys() - later.board.keys()
        self.overheads = {x: self.overheads[x] for x in self.overheads if x in kept}
        self.overheads |= later.overheads
        self.failures = {x: self.failures[x] for x in self.failures if x in kept} | later.failures
        rows = {row for group in kept for row in self.board[group]}
        self.outcomes = {x: self.outcomes[x] for x in self.outcomes if x in rows} | later.outcomes


def _row_json(row: Row) -> dict[str, object]:
    """Without the options that are off."""
    return vars(row) | {"problem": {name: x for name, x in vars(row.problem).items() if x}}


def _row_of(saved: Mapping[str, Any]) -> Row:
    def frozen(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: tuple(x) if isinstance(x, list) else x for name, x in fields.items()}

    fields = frozen(saved)
    return Row(Problem(**frozen(fields.pop("problem"))), Pass(fields.pop("timed")), **fields)
