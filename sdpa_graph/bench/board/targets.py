"""The targets, and how the board's figures stand against them."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from sdpa_graph.bench.board.overheads import BuildTime
from sdpa_graph.bench.board.rows import LONG_LENGTH, USUAL_LENGTH, Board, Group
from sdpa_graph.bench.cases import Case, Shape
from sdpa_graph.bench.results import BEST_PEER, CUDNN, FLASH_3, FLEX, OURS, Row

ROW_FLOOR, MEMORY_CEILING = 0.95, 1.1
_LARGE_CACHE_BYTES = 256e6


@dataclass
class Findings:
    """All that has been measured so far."""

    board: Board
    rows: dict[Case, Row] = field(default_factory=dict)
    execute_microseconds: Mapping[str, float] = field(default_factory=dict)
    builds: tuple[BuildTime, BuildTime] | None = None
    failures: list[str] = field(default_factory=list)  # of what is no row

    def cases(self, *groups: Group) -> list[Case]:
        return [entry.case for group in groups for entry in self.board.get(group, ())]

    def rows_of(self, *groups: Group) -> list[Row]:
        return [self.rows[case] for case in self.cases(*groups) if case in self.rows]

    @property
    def floored_rows(self) -> list[Row]:
        return self.rows_of(*(group for group in self.board if group is not Group.PORTABLE))

    @property
    def lost_rows(self) -> list[Row]:
        behind = [row for row in self.floored_rows if (row.speedup(BEST_PEER) or 1) < ROW_FLOOR]
        return sorted(behind, key=lambda row: row.speedup(BEST_PEER) or 1)

    @property
    def heavy_rows(self) -> list[Row]:
        rows = (row for row in self.floored_rows if not row.case.kind.is_fp8)
        return [row for row in rows if (row.memory_ratio or 1) > MEMORY_CEILING]


@dataclass(frozen=True)
class Standing:
    title: str
    unit: str
    target: float
    samples: Sequence[float]  # one for each row that could be measured
    summary: str = "geometric mean"
    is_ceiling: bool = False
    is_whole: bool = True  # False while one of its rows is missing or wrong
    peer: str | None = None  # where it is a speed-up
    remark: str = ""

    @property
    def figure(self) -> float | None:
        if not self.samples:
            return None
        if self.summary == "worst":
            return max(self.samples) if self.is_ceiling else min(self.samples)
        return statistics.geometric_mean(self.samples)

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        if not self.is_whole:
            return "incomplete"
        is_met = self.figure <= self.target if self.is_ceiling else self.figure >= self.target
        return "met" if is_met else "missed"


def standings(findings: Findings) -> list[Standing]:
    by_group = (each for group in findings.board for each in _standings_of(group, findings))
    return [*by_group, *_overall(findings)]


def _over(
    findings: Findings,
    cases: Sequence[Case],
    measure: Callable[[Sequence[Row]], Sequence[float | None]],
    blank: Standing,
) -> Standing:
    rows = [findings.rows[case] for case in cases if case in findings.rows]
    is_whole = len(rows) == len(cases) and all(row.milliseconds(OURS) for row in rows)
    return replace(blank, samples=[*filter(None, measure(rows))], is_whole=is_whole)


def _standings_of(group: Group, findings: Findings) -> Iterator[Standing]:
    cases = findings.cases(group)

    def speedup(title: str, peer: str, target: float, among: Sequence[Case] = cases) -> Standing:
        blank = Standing(title, f"x {peer}", target, (), peer=peer)
        return _over(findings, among, lambda rows: [row.speedup(peer) for row in rows], blank)

    match group:
        case Group.BF16_FORWARD:
            yield speedup("bf16 forward", CUDNN, 1.10)
            yield speedup("bf16 forward", FLASH_3, 1.00)
        case Group.BF16_BACKWARD:
            yield speedup("bf16 backward", CUDNN, 1.08)
        case Group.FP8_FORWARD:
            yield speedup("FP8 forward", CUDNN, 1.05)
        case Group.FP8_BACKWARD:
            causal = [case for case in cases if case.shape.causal]
            yield speedup("FP8 backward, plain", CUDNN, 1.35, [x for x in cases if x not in causal])
            yield speedup("FP8 backward, causal", CUDNN, 1.80, causal)
            at_16k = [case for case in cases if case.shape.length == USUAL_LENGTH]
            blank = Standing("FP8 backward at 16k", "TFLOP/s", 900, ())
            yield _over(findings, at_16k, lambda rows: [row.tflops(OURS) for row in rows], blank)
        case Group.WIDE:
            yield speedup("head sizes 256 and 192/128", CUDNN, 1.00)
        case Group.OPTIONS:
            title = "window, ALiBi, bias, dropout, padded, packed, deterministic"
            yield speedup(title, CUDNN, 1.15)
        case Group.MODS:
            title = "softcap, documents, prefix-LM, relative bias: forward plus backward"
            blank = Standing(title, f"x {FLEX}", 1.40, (), peer=FLEX)
            yield _over(findings, cases, _speedups_of_both_passes, blank)
        case Group.DECODE:
            yield speedup("decoding and split-KV", BEST_PEER, 1.00)
            large = [case for case in cases if case.cache_bytes >= _LARGE_CACHE_BYTES]
            blank = Standing("decoding from 256 MB of cache up", "x copy bandwidth", 0.90, ())
            yield _over(findings, large, lambda rows: [row.share_of_copy for row in rows], blank)
        case Group.PORTABLE:
            yield speedup("portable kernels", FLEX, 1.00)
        case Group.LONG:
            for title, cost in ("time a FLOP", _time_a_flop), ("memory a token", _memory):
                blank = Standing(f"{title} at 128k", "x that at 16k", 1.1, (), "worst", True)
                yield _over(findings, cases, _growth(cost), blank)
        case Group.HOST:
            times = findings.execute_microseconds
            samples = [times[OURS]] if OURS in times else []
            remark = f"{CUDNN}: {times[CUDNN]:.1f}" if CUDNN in times else ""
            title = "host time of a warm `execute`"
            yield Standing(title, "µs", 15, samples, "median", is_ceiling=True, remark=remark)
        case Group.BUILD:
            goals = ("first build of forward and backward", 6), ("the same from the cache", 0.3)
            for (title, target), took in zip(goals, findings.builds or (None, None), strict=True):
                samples = [took.seconds] if took else []
                remark = f"{took.with_start_up:.2f} from Python's start" if took else ""
                yield Standing(title, "s", target, samples, "once", is_ceiling=True, remark=remark)


def _overall(findings: Findings) -> Iterator[Standing]:
    cases = findings.cases(*(group for group in findings.board if group is not Group.PORTABLE))
    if not cases:
        return
    blank = Standing("every row but the portable ones", f"x {BEST_PEER}", ROW_FLOOR, (), "worst")
    yield _over(findings, cases, lambda rows: [row.speedup(BEST_PEER) for row in rows], blank)
    blank = Standing("peak memory in 16-bit", f"x {CUDNN}", MEMORY_CEILING, (), "worst", True)
    in_16_bits = [case for case in cases if not case.kind.is_fp8]
    yield _over(findings, in_16_bits, lambda rows: [row.memory_ratio for row in rows], blank)


def _speedups_of_both_passes(rows: Sequence[Row]) -> list[float]:
    passes: dict[Shape, list[tuple[float, float]]] = defaultdict(list)
    for row in rows:
        if (ours := row.milliseconds(OURS)) and (theirs := row.milliseconds(FLEX)):
            passes[row.case.shape].append((ours, theirs))
    pairs = (times for times in passes.values() if len(times) == 2)
    return [(forward[1] + backward[1]) / (forward[0] + backward[0]) for forward, backward in pairs]


def _time_a_flop(row: Row) -> float | None:
    tflops = row.tflops(OURS)
    return tflops and 1 / tflops


def _memory(row: Row) -> float | None:
    peak = row.peak_bytes(OURS)
    return peak and peak / (row.case.shape.batch * row.case.shape.length)


def _growth(cost: Callable[[Row], float | None]) -> Callable[[Sequence[Row]], list[float]]:
    def measure(rows: Sequence[Row]) -> list[float]:
        costs = {(x.case.kind, x.case.shape.variant, x.case.shape.length): cost(x) for x in rows}
        return [
            long / usual
            for (kind, variant, length), long in costs.items()
            if length == LONG_LENGTH
            and long
            and (usual := costs.get((kind, variant, USUAL_LENGTH)))
        ]

    return measure
