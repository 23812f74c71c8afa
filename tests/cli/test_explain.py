import ast
import importlib
import re
from xml.etree import ElementTree

from tests.cli.running import cli
from tests.frontend.graphs import attention


def test_the_tables_have_the_stages_nodes_workspace_and_costs(saved):
    result = cli("explain", saved(attention("sdpa_backward", (2, 4, 500, 64))[0]), "--target sm_90")
    assert result.exit_code == 0
    assert result.stdout.startswith("hopper plan for sm_90: ")
    # Five products of 2 * 2 * 4 * 500 * 500 * 64.
    assert re.search(r"bwd_dq_dk_dv +hopper +\d+ +1\.28 GFLOP +[\d.]+ MB", result.stdout)
    assert re.search(r"\d-\d +sdpa_backward\.0", result.stdout)
    assert re.search(r"dq_sums +FLOAT 2x4x512x64 +[\d, ]+ 1\.05 MB", result.stdout)


def test_the_processor_count_decides_whether_keys_are_split(saved):
    graph, tensors = attention(dim=(1, 4, 4096, 64))
    tensors["q"].set_dim((1, 4, 1, 64))
    assert "fwd_splitkv" in cli("explain", saved(graph), "--target gfx950").stdout
    assert "fwd_splitkv" not in cli("explain", saved(graph), "--target gfx950 --sm-count 2").stdout


def test_the_source_is_python_and_names_each_stage_s_skeleton(saved):
    path = saved(attention("sdpa_backward")[0])
    source = cli("explain", path, "--target sm_80 --source").stdout
    assert any(isinstance(statement, ast.FunctionDef) for statement in ast.parse(source).body)
    skeletons = re.findall(r"^# Stage .*: (\w+)\n# Skeleton: (\S+)\.(\w+)$", source, re.MULTILINE)
    stages = ["clear", "bwd_dot_do_o", "bwd_dq_dk_dv", "bwd_convert_dq"]
    assert [stage for stage, *_ in skeletons] == stages
    for _, module, function in skeletons:
        assert hasattr(importlib.import_module(module), function)


def test_the_picture_is_written(saved, tmp_path):
    result = cli("explain", saved(attention()[0]), "--svg", tmp_path / "graph.svg")
    assert result.exit_code == 0
    assert "sdpa.0" in ElementTree.parse(tmp_path / "graph.svg").getroot().itertext()


def test_the_picture_goes_neither_over_the_graph_nor_nowhere(saved, tmp_path):
    path = saved(attention()[0])
    contents = path.read_bytes()
    for out, cause in (
        (path, "already uses"),
        (tmp_path / "a/b.svg", "not a folder"),
        (tmp_path, ""),
    ):
        result = cli("explain", path, "--svg", out)
        assert result.exit_code == 2
        assert f"cannot write {out}: " in result.stderr
        assert cause in result.stderr
    assert path.read_bytes() == contents


def test_the_view_chooses_the_picture_and_needs_one(saved, tmp_path):
    path, out = saved(attention()[0]), tmp_path / "graph.svg"
    assert cli("explain", path, "--view primitives --svg", out).exit_code == 0
    assert "online softmax" in ElementTree.parse(out).getroot().itertext()
    for options, cause in (("--view nodes", "--svg"), (f"--view hooks --svg {out}", "primitives")):
        result = cli("explain", path, options)
        assert result.exit_code == 2
        assert cause in result.stderr
