"""Runs, times and validates problems, and reports them as CK does."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import product

from sdpa_graph.bench.ck.graphs import Buffers, CkGraph
from sdpa_graph.bench.ck.oracle import compared_blocks
from sdpa_graph.bench.ck.problem import CkProblem
from sdpa_graph.bench.measure import timing
from sdpa_graph.bench.rows.problem import span
from sdpa_graph.frontend.pygraph import compilation_of
from sdpa_graph.harness.launch import Engine
from sdpa_graph.terminal import add_row, new_table, print_table, progress, say

# The reference back end holds several tensors of all the scores at once.
_SCORES_AT_ONCE = 2**25
_MASKS = {"n": "no_mask", "t": "mask_top_left", "b": "mask_bottom_right", "g": "window_generic"}
_BIASES = {"n": "no_bias", "e": "elementwise_bias", "a": "alibi"}


def run_problems(problems: Sequence[CkProblem], engine: Engine) -> tuple[bool, object]:
    """Prints the results. Returns whether all of them were right, and their JSON."""
    runs = [_Run(problem, engine) for problem in problems]
    with progress(sum(len(run.pieces) for run in runs), is_still=engine.is_timed) as start:
        for run in runs:
            for piece in run.pieces:
                start(str(run.problem))
                run.measure(piece)
    say(problems[0].options, "bold")
    say(f"ran with {engine}" + "; speed needs a GPU" * (not engine.is_timed) + "\n")
    rows = [run.cells() for run in runs]
    table = new_table((), headings := [*max(rows, key=len)])
    for cells in rows:
        add_row(table, *(cells.get(heading, "") for heading in headings))
    print_table(table)
    for run in runs:
        for note in run.notes():
            say(note)
    records = [run.as_json() for run in runs]
    return not any(run.wrong.total() for run in runs), records if len(runs) > 1 else records[0]


class _Run:
    def __init__(self, p: CkProblem, engine: Engine) -> None:
        self.problem, self._engine, self.pieces = p, engine, [p]
        whole = CkGraph(p, p.is_forward, backend=engine.backend).graph
        whole.validate()
        self._plan = compilation_of(whole).plan.kernels
        if engine.backend == "reference" and p.b * p.h * max(p.s) * max(p.s_k) > _SCORES_AT_ONCE:
            self.pieces = [p.piece(*at) for at in product(range(p.b), range(p.h_k))]
        self._speed: dict[str, float | None] = dict.fromkeys(("time", "tflops", "gbytes"))
        # By result. An element is wrong past `tolerance * (1 + |exact|)`.
        self.wrong, self._elements, self._errors = (
            Counter[str](),
            Counter[str](),
            dict[str, float](),
        )

    def measure(self, p: CkProblem) -> None:
        engine, data = self._engine, Buffers(p, self._engine.device)
        measured = CkGraph(p, p.is_forward, backend=engine.backend)
        engine.check_room(compilation_of(measured.graph).inferred)
        if (dumps := p.v and p.p_drop > 0) or not p.is_forward:
            CkGraph(p, True, dumps, backend=engine.backend).bind(data)()
        launch = measured.bind(data)
        if engine.is_timed:
            launch()
            if p.timer == "cpu":
                ms = timing.host_milliseconds(launch, p.warmup, p.repeat)
            else:
                ms = timing.gpu_milliseconds(timing.Captured(launch), p.warmup, p.repeat)
            self._speed = {
                "time": ms,
                "tflops": p.flop / ms / 1e9,
                "gbytes": p.bytes_moved / ms / 1e6,
            }
        if not p.v:
            return
        # After the timing, when the workspace holds what earlier launches left in it.
        for port in measured.outputs:
            data[port].fill_(math.nan)
        launch()
        for b, head in product(range(p.b), range(p.h_k)):
            for port, got, exact in compared_blocks(data, b, head):
                if (gap := (got.double() - exact).abs().nan_to_num(math.inf, math.inf)).numel():
                    self._errors[port] = max(self._errors.get(port, 0), gap.max().item())
                    self.wrong[port] += int((gap > p.tolerance * (1 + exact.abs())).sum())
                    self._elements[port] += gap.numel()

    def cells(self) -> dict[str, object]:
        p, speeds = self.problem, zip(("ms", "TFLOP/s", "GB/s"), self._speed.values(), strict=True)
        return {
            "b": p.b,
            "s": span(p.s),
            "s_k": span(p.s_k),
            **{unit: f"{x:.{2 + (unit == 'ms')}f}" for unit, x in speeds if x is not None},
            "workspace\nMiB": f"{self._plan.workspace_bytes / 2**20:.1f}",
            **{f"error\n{port}": f"{error:.1e}" for port, error in self._errors.items()},
            **({"valid": "n" if self.wrong.total() else "y"} if p.v else {}),
        }

    def notes(self) -> list[str]:
        p, plan = self.problem, self._plan
        stages = ", ".join(
            f"{x.name} ({x.skeleton.family} {x.skeleton.function})" for x in plan.stages
        )
        notes = [f"{p}: stages for {plan.target.name}: {stages}"] * p.kname
        if len(self.pieces) > 1:
            notes.append(f"{p}: ran in {len(self.pieces)} pieces, each a sequence and a key head")
        limit = f"are outside rtol = atol = {p.tolerance}"
        counts = ((port, n, self._elements[port]) for port, n in self.wrong.items() if n)
        return notes + [f"FAILED {p}: {n} of {x}'s {of} elements {limit}" for x, n, of in counts]

    def as_json(self) -> dict[str, object]:
        """With CK's keys, and its types: the two layouts are strings there."""
        p = self.problem
        return {
            "name": p.name, "prec": p.prec, "mode": "group" if p.mode else "batch",
            "i_perm": str(p.iperm).lower(), "o_perm": str(p.operm).lower(), "batch": p.b,
            "nhead": p.h, "nhead_k": p.h_k, "seqlen_q": p.s[0], "seqlen_k": p.s_k[0],
            "hdim_q": p.d, "hdim_v": p.d_v, "scale": p.scale, "bias": _BIASES[p.bias.kind],
            "use_dbias": p.dbias, "p_drop": p.p_drop, "s_randval": p.v and p.p_drop > 0,
            "deterministic": p.deterministic, "mask": _MASKS[p.mask.kind],
            "mask_left": p.mask.left, "mask_right": p.mask.right,
            "workspace_size": self._plan.workspace_bytes // 2**20,
            "verification": ("fail" if self.wrong.total() else "pass") if p.v else None,
            "perf": [self._speed],
        } | ({"num_splits": p.splits} if p.is_forward else {})  # fmt: skip
