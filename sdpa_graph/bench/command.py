"""The race from start to finish."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton

import sdpa_graph
from sdpa_graph.bench import report
from sdpa_graph.bench.cases import Case
from sdpa_graph.bench.entrants import Entrant, Refusal, find_cudnn
from sdpa_graph.bench.race import Race
from sdpa_graph.harness.launch import Engine
from sdpa_graph.terminal import print_table, progress, say


@dataclass(frozen=True)
class Machine:
    device: str
    card: str
    ours: Entrant
    cudnn: Entrant | Refusal
    is_timed: bool = True

    def describe(self) -> dict[str, str]:
        facts = {"card": self.card, "torch": str(torch.__version__), "Triton": triton.__version__}
        if isinstance(self.cudnn, Entrant):
            facts["cuDNN"] = self.cudnn.api.backend_version_string()
            facts["cuDNN frontend"] = self.cudnn.api.__version__
        return facts


def find_machine(engine: Engine) -> Machine:
    ours = Entrant(sdpa_graph, backend=engine.backend)
    if not engine.is_timed:
        return Machine("cpu", "none", ours, Refusal("it needs a GPU"), is_timed=False)
    return Machine(engine.device, torch.cuda.get_device_name(), ours, find_cudnn())


def run_race(
    machine: Machine, cases: Sequence[Case], rounds: int, with_stages: bool
) -> tuple[bool, object]:
    """Prints the results. Returns whether all of them were right, and their JSON."""
    facts, rows = machine.describe(), []
    with progress(1 + len(cases), is_still=machine.is_timed) as start:
        start(f"building {len(cases)} cases")
        race = Race(cases, machine.ours, machine.cudnn, machine.device)
        for case in cases:
            start(str(case))
            rows.append(race.run(case, rounds if machine.is_timed else 0))

    shape = cases[0].shape
    say(", ".join(f"{name}: {value}" for name, value in facts.items()))
    say(f"{shape.heads} query heads, {shape.kv_heads} key heads, head size {shape.head_size}")
    print_table(report.results_table(rows) if machine.is_timed else report.untimed_table(rows))
    for note in report.notes(rows):
        say(note)
    if not machine.is_timed:
        say("Checked on the CPU. Speed needs a GPU.")

    stages = {}
    if with_stages:
        # Last, because the profiler slows every launch that follows it.
        say("microseconds by stage:")
        for case in cases:
            stages[case] = race.stage_microseconds(case)
            say(report.stages_line(case, stages[case]))
    return not any(row.failures for row in rows), report.as_json(facts, rows, stages)
