"""The reference back end in place of each library, and a clock in place of the GPU's."""

import json
from types import SimpleNamespace

from typer.testing import CliRunner

import sdpa_graph
from sdpa_graph.bench import meet, race, timing
from sdpa_graph.bench.graph_entrants import GraphEntrant
from sdpa_graph.bench.machine import Machine
from sdpa_graph.bench.results import CUDNN, FLASH, FLASH_3, FLEX, OURS
from sdpa_graph.cli import app
from sdpa_graph.harness.launch import Engine

MILLISECONDS = {OURS: 1.0, CUDNN: 2.0, FLASH_3: 0.9, FLEX: 1.5, FLASH: 3.0, race._COPY: 4.0}


def library(pygraph=sdpa_graph.pygraph, kind=GraphEntrant):
    """An entrant that offers what the benchmark asks of the `cudnn` module, and nothing more."""
    shared = "data_type", "heur_mode", "create_handle", "set_stream", "cudnnGraphNotSupportedError"
    api = SimpleNamespace(
        **{name: getattr(sdpa_graph, name) for name in shared},
        pygraph=pygraph,
        __version__="1.2.3",
        backend_version_string=lambda: "9.8.7",
    )
    return kind(api, backend="reference")


class WritesNothing(sdpa_graph.pygraph):
    def execute_plan_at_index(self, *args, **kwargs):
        pass


def timed_bench(monkeypatch, tmp_path, options, entrants):
    """Runs the command as if on a GPU, where each entrant takes its MILLISECONDS."""
    engine = Engine("triton", "cpu")
    monkeypatch.setattr("sdpa_graph.cli.bench.chosen_backend", lambda *_: "triton")
    monkeypatch.setattr(Engine, "named", lambda _: engine)
    monkeypatch.setattr(meet, "find_machine", lambda *_: Machine(engine, "Test card", entrants))
    for stopwatch in ("cuda_graph_stopwatch", "copy_stopwatch"):
        monkeypatch.setattr(timing, stopwatch, lambda _: float)
    monkeypatch.setattr(
        timing, "interleaved_medians", lambda names, _: {name: MILLISECONDS[name] for name in names}
    )
    path = tmp_path / "results.json"
    arguments = ["bench", *options.split(), "--json", str(path)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result, json.loads(path.read_text())
