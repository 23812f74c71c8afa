"""The benchmark from start to finish."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import triton

import sdpa_graph
from sdpa_graph.bench import report
from sdpa_graph.bench.cases import Case
from sdpa_graph.bench.entrants import Entrant, Refusal, find_cudnn
from sdpa_graph.bench.race import Race


@dataclass(frozen=True)
class Machine:
    device: str
    card: str
    ours: Entrant
    cudnn: Entrant | Refusal

    def describe(self) -> dict[str, str]:
        facts = {"card": self.card, "torch": str(torch.__version__), "Triton": triton.__version__}
        if isinstance(self.cudnn, Entrant):
            facts["cuDNN"] = self.cudnn.api.backend_version_string()
            facts["cuDNN frontend"] = self.cudnn.api.__version__
        return facts


def find_machine() -> Machine | None:
    if not torch.cuda.is_available():
        return None
    card = torch.cuda.get_device_name()
    return Machine("cuda", card, Entrant(sdpa_graph, backend="triton"), find_cudnn())


def run_benchmark(
    machine: Machine, cases: Sequence[Case], rounds: int, with_stages: bool, json_path: Path | None
) -> bool:
    """Prints the results, and returns whether all of them were right."""
    facts = machine.describe()
    print(f"building {len(cases)} cases", file=sys.stderr)
    race = Race(cases, machine.ours, machine.cudnn, machine.device)
    rows = []
    for case in cases:
        rows.append(race.run(case, rounds))
        print(report.progress_line(rows[-1]), file=sys.stderr)

    shape = cases[0].shape
    print(", ".join(f"{name}: {value}" for name, value in facts.items()))
    print(f"{shape.heads} query heads, {shape.kv_heads} key heads, head size {shape.head_size}")
    report.print_table(report.results_table(rows))
    print(*report.notes(rows), sep="\n", flush=True)

    stages = {}
    if with_stages:
        # Last, because the profiler slows every launch that follows it.
        print("microseconds by stage:")
        for case in cases:
            stages[case] = race.stage_microseconds(case)
            print(report.stages_line(case, stages[case]), flush=True)
    if json_path:
        json_path.write_text(json.dumps(report.as_json(facts, rows, stages), indent=2) + "\n")
    return not any(row.failures for row in rows)
