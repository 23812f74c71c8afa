import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import sdpa_graph as sg
from tests.frontend.graphs import METHODS, attention_inputs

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


def test_the_manual_has_every_public_name():
    pages = (ROOT / "docs" / page for page in ("api.md", "attention.md", "cudnn.md", "json.md"))
    words = set(re.findall(r"\w+", " ".join(page.read_text(encoding="utf-8") for page in pages)))
    methods = [name for cls in (sg.pygraph, sg.tensor) for name in dir(cls) if name[0] != "_"]
    options = (inspect.signature(getattr(sg.pygraph, method)).parameters for method in METHODS)
    assert {*sg.__all__, *methods}.union(*options) - words == {"self"}


def test_the_version_is_the_distribution_s():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    assert sg.__version__ == project["version"]


def test_the_example_in_the_manual_runs():
    manual = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    names = {}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    assert names["out"].shape == names["q"].shape
    assert names["out"].abs().max() <= 1
    assert [stage.name for stage in names["graph"]._plan().stages] == ["fwd"]


def test_the_score_mod_in_the_manual_is_valid():
    manual = (ROOT / "docs/attention.md").read_text(encoding="utf-8")
    graph, names = attention_inputs("sdpa_backward")
    names |= {"graph": graph, "table": graph.tensor((4, 32))}
    exec(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1], names)
    graph.validate()
