"""Where a page runs: the root of a checkout, with the files that a reader brings."""

import shutil

from tests.docs.pages import ROOT
from tests.frontend.graphs import attention

CUDNN_TEST = """
import cudnn


def test_cudnn_is_sdpa_graph():
    assert cudnn.pygraph.__module__.startswith("sdpa_graph.")
"""


def furnish(folder):
    for name in ("sdpa_graph", "nodes", "passes", "pyproject.toml", "Makefile", "README.md"):
        (folder / name).symlink_to(ROOT / name)
    # Copies, because a script may write beside itself or draw a page's plot.
    for name in ("examples", "docs"):
        shutil.copytree(ROOT / name, folder / name)

    graph, _ = attention(dim=(1, 2, 32, 32))
    (folder / "graph.json").write_text(graph.to_json())

    suite = folder / "cudnn-frontend/test/python"
    suite.mkdir(parents=True)
    (suite / "pytest.ini").touch()
    (suite / "test_mhas_v2.py").write_text(CUDNN_TEST)
