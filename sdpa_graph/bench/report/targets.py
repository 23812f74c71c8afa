"""The targets, and how a run's figures stand against them."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from sdpa_graph.bench.entrants import OURS, title_of
from sdpa_graph.bench.report.results import BEST_PEER, Outcome, Report, ratio
from sdpa_graph.bench.rows import kernels
from sdpa_graph.bench.rows.problem import Pass, Row

ROW_FLOOR = 0.95


@dataclass(frozen=True)
class Measure:
    unit: str
    of: Callable[[Outcome, Sequence[Outcome]], float | None]  # a row, among those of its target
    is_ceiling: bool = False
    is_speedup: bool = False


@dataclass(frozen=True)
class Target:
    title: str
    groups: str
    goal: float
    measure: Measure
    where: Callable[[Row], object] = lambda _: True
    summary: Literal["geometric mean", "worst", "once"] = "geometric mean"


def _over(other: str) -> Measure:
    name = other if other == BEST_PEER else title_of(other)
    return Measure(f"x {name}", lambda x, _: x.speedup(other), is_speedup=True)


def _both_passes(backward: Outcome, others: Sequence[Outcome]) -> float | None:
    pair = [x for x in others if x.row.problem == backward.row.problem]
    ours, flex = ([*filter(None, (x.milliseconds(name) for x in pair))] for name in (OURS, "flex"))
    is_whole = backward.row.timed == Pass.BACKWARD and len(ours) == len(flex) == 2
    return sum(flex) / sum(ours) if is_whole else None


def _growth(cost: Callable[[Outcome], float | None]) -> Measure:
    def of(long: Outcome, others: Sequence[Outcome]) -> float | None:
        p, length = long.row.problem, kernels.USUAL_LENGTH
        usual = replace(p, batch=kernels.LONG_LENGTH // length, queries=length, keys=length)
        twins = (x for x in others if x is not long and x.row == replace(long.row, problem=usual))
        return next((ratio(cost(long), cost(twin)) for twin in twins), None)

    return Measure("x that at 16k", of, is_ceiling=True)


def _is(timed: Pass, least: int = 0, most: float = float("inf")) -> Callable[[Row], bool]:
    """A pass, over a range of lengths."""
    return lambda row: row.timed == timed and least <= max(row.problem.query_lengths) < most


def _prefill(fp8: bool, of_one: bool, row: Row) -> bool:
    p = row.problem
    return (p.fp8, p.page_size == 1) == (fp8, of_one) and not p.fp8_cache


_BEST, _CUDNN, _FLEX = _over(BEST_PEER), _over("cudnn"), _over("flex")
_DENSE, _BF16 = _over("dense"), _over("bf16")
_TFLOPS = Measure("TFLOP/s", lambda x, _: x.tflops())
_COPY = Measure("x copy bandwidth", lambda x, _: x.share_of_copy())
_SLOWDOWN = Measure("x what they explain", lambda x, _: x.unexplained_slowdown(), is_ceiling=True)
_MEMORY = Measure("x cuDNN", lambda x, _: x.memory_ratio("cudnn"), is_ceiling=True)
_FORWARD, _BACKWARD, _STEP = map(_is, Pass)
_TUNED = " ".join(group for group in kernels.GROUPS if group != "portable")
_LENGTHS = {"2k": (0, 4096), "8k": (4096, 16384), "32k": (16384, 65536)}

# fmt: off
TARGETS = [
    Target("Llama, forward", "llama", 1.00, _BEST, _FORWARD),
    Target("heads of 256 and 192/128", "large-heads", 1.00, _BEST),
    Target("video, forward", "video", 1.00, _BEST, _FORWARD),
    Target("Llama and video, step", "llama video", 1.10, _BEST, _STEP),
    Target("sinks and a window of 128, forward", "sinks", 1.10, _BEST, lambda x: _FORWARD(x) and x.problem.window),
    Target("sinks, step", "sinks", 1.00, _BEST, _STEP),
    Target("packed, forward", "packed", 1.05, _BEST, _FORWARD),
    Target("packed, step", "packed", 1.15, _BEST, _STEP),
    Target("packed and short, forward", "packed-short", 1.30, _BEST, _FORWARD),
    Target("vision, about 200 tokens, forward", "vision", 1.10, _BEST, _is(Pass.FORWARD, 0, 300)),
    Target("small windows, step", "windows", 1.50, _BEST, _STEP),
    Target("pair bias", "pair-bias", 1.00, _BEST),
    Target("block-sparse and documents, step", "block-sparse documents", 1.50, _FLEX, _STEP),
    Target("neighbourhood", "neighbourhood", 1.40, _FLEX),
    *(
        Target(f"{name} prefill, pages of {pages}", "chunked-prefill", goal, measure, partial(_prefill, name == "FP8", pages == "1"))
        for name in ("bf16", "FP8")
        for pages, goal, measure in (("16 up", 0.95, _DENSE), ("16 up", 1.05, _BEST), ("1", 0.85, _DENSE))
    ),
    Target("a prefill among decodes", "mixed", 1.15, _BEST),
    Target("skewed decoding", "skewed-decode", 1.00, _BEST),
    Target("skewed decoding", "skewed-decode", 0.80, _COPY),
    Target("even decoding", "even-decode", 1.00, _BEST, lambda x: not x.problem.fp8_cache),
    Target("even decoding, FP8 cache", "even-decode", 0.85, _COPY, lambda x: x.problem.fp8_cache),
    Target("latent decoding, 128 heads", "latent-decode", 1.10, _BEST, lambda x: x.problem.heads == 128),
    Target("latent decoding, 16 heads", "latent-decode", 1.00, _BEST, lambda x: x.problem.heads == 16),
    Target("latent decoding, 16 heads", "latent-decode", 0.90, _COPY, lambda x: x.problem.heads == 16),
    Target("top 2,048 keys, forward", "top-k", 1.05, _BEST, _FORWARD),
    Target("top 2,048 keys, backward", "top-k", 430, _TFLOPS, _BACKWARD),
    Target("heads of 512, forward", "head-512", 500, _TFLOPS, _FORWARD),
    Target("heads of 512, backward", "head-512", 300, _TFLOPS, _BACKWARD),
    Target("time with some processors held", "shared-gpu", 1.05, _SLOWDOWN, summary="worst"),
    *(
        Target(f"`Fp8Attention` at {name}, {timed}", "fp8-module", goal, _BF16, _is(timed, *lengths), "worst")
        for timed, goals in ((Pass.FORWARD, (1.00, 1.25, 1.40)), (Pass.STEP, (1.10, 1.35, 1.50)))
        for (name, lengths), goal in zip(_LENGTHS.items(), goals, strict=True)
    ),
    Target("bf16 forward", "bf16-fwd", 1.10, _CUDNN),
    Target("bf16 forward", "bf16-fwd", 1.00, _over("fa3")),
    Target("bf16 backward", "bf16-bwd", 1.08, _CUDNN),
    Target("FP8 forward", "fp8-fwd", 1.05, _CUDNN),
    Target("FP8 forward without Stats", "fp8-inference", 1.15, _CUDNN),
    Target("FP8 backward, plain", "fp8-bwd", 1.35, _CUDNN, lambda x: not x.problem.causal),
    Target("FP8 backward, causal", "fp8-bwd", 1.80, _CUDNN, lambda x: x.problem.causal),
    Target("FP8 backward at 16k", "fp8-bwd", 900, _TFLOPS, _is(Pass.BACKWARD, 12000, 24000)),
    Target("head sizes 256 and 192/128", "wide", 1.00, _CUDNN),
    Target("options", "options", 1.15, _CUDNN),
    Target("mods, forward plus backward", "mods", 1.40, replace(_FLEX, of=_both_passes)),
    Target("decoding and split-KV", "decode", 1.00, _BEST),
    Target("decoding from 256 MB of cache up", "decode", 0.90, _COPY, lambda x: x.problem.cache_bytes >= 256e6),
    Target("portable kernels", "portable", 1.00, _FLEX),
    Target("time a FLOP at 128k", "long", 1.10, _growth(lambda x: ratio(1, x.tflops())), summary="worst"),
    Target("memory a token at 128k", "long", 1.10, _growth(lambda x: x.result(OURS).peak_bytes), summary="worst"),
    Target("every graph row but the portable ones", _TUNED, ROW_FLOOR, _BEST, summary="worst"),
    Target("peak memory of graph rows in 16 bits", _TUNED, 1.10, _MEMORY, lambda x: not x.problem.fp8, "worst"),
]
# fmt: on
# Group, figure, title, goal and unit.
_OVERHEADS = [
    ("host", OURS, "host time of a warm `execute`", 15, "µs"),
    ("build", "first", "first build of forward and backward", 6, "s"),
    ("build", "stored", "the same from the kernel store", 0.3, "s"),
]


@dataclass(frozen=True)
class Standing:
    target: Target
    samples: Sequence[float]  # one for each row that could be measured
    is_whole: bool = True  # False while one of its rows is missing or wrong

    @property
    def figure(self) -> float | None:
        if self.target.summary == "worst":
            return (max if self.target.measure.is_ceiling else min)(self.samples, default=None)
        return statistics.geometric_mean(self.samples) if self.samples else None

    @property
    def verdict(self) -> str:
        if self.figure is None:
            return "not measured"
        if not self.is_whole:
            return "incomplete"
        margin = self.figure - self.target.goal
        return "met" if (-margin if self.target.measure.is_ceiling else margin) >= 0 else "missed"


def standings(report: Report) -> Iterator[Standing]:
    for target in TARGETS:
        in_groups = (row for group in target.groups.split() for row in report.board.get(group, ()))
        if rows := [*filter(target.where, in_groups)]:
            outcomes = report.finished(rows)
            samples = [*filter(None, (target.measure.of(x, outcomes) for x in outcomes))]
            yield Standing(target, samples, sum(not x.failure for x in outcomes) == len(rows))
    for group, name, title, goal, unit in _OVERHEADS:
        if figure := report.overheads.get(group, {}).get(name):
            measure = Measure(unit, lambda *_: None, is_ceiling=True)
            yield Standing(Target(title, group, goal, measure, summary="once"), [figure])
