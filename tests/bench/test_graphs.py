import sdpa_graph
from sdpa_graph.bench.cases import Case, Mask, Pass, Shape
from sdpa_graph.bench.graphs import compiling_in_background, declare


def test_background_compiling_leaves_nothing_to_compile(tmp_path, monkeypatch):
    monkeypatch.setenv("SDPA_GRAPH_CACHE_DIR", str(tmp_path))
    case = Case(Pass.BF16_FORWARD, Shape(1, 1, 1, 128, 16, Mask.NONE, attn_scale=0.25))
    with compiling_in_background([case]):
        graph, _ = declare(sdpa_graph, case)
    stored = set(tmp_path.rglob("*"))
    assert stored
    assert list(graph.compile()) == ["fwd"]
    assert set(tmp_path.rglob("*")) == stored
