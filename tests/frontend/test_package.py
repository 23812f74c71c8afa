import subprocess
import sys
import tomllib
from pathlib import Path

import sdpa_graph as sg

ROOT = Path(__file__).parents[2]

WITHOUT_RUNNING = """
import sys
import sdpa_graph
from tests.frontend.graphs import METHODS, attention

for method in METHODS:
    graph, _ = attention(method, backend="auto", target="sm_90")
    graph.validate()
    loaded = sdpa_graph.from_json(graph.to_json(), target="sm_90")
    loaded.check_support()
    assert loaded.check().ok and loaded.explain() == graph.explain()
print(sorted({"torch", "triton", "numpy"} & sys.modules.keys()))
"""


def test_building_validating_explaining_and_saving_import_neither_torch_nor_triton():
    command = [sys.executable, "-c", WITHOUT_RUNNING]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert finished.stdout == "[]\n", finished.stderr


def test_the_version_is_the_distribution_s():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert sg.__version__ == project["version"]
