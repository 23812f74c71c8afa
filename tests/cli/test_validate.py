import json
import re

import pytest

from sdpa_graph.nodes.targets import TARGETS
from tests.cli.running import DUMPS, cli, fresh_process
from tests.frontend.graphs import attention


@pytest.mark.parametrize(
    ("target", "status", "verdict"), [("sm_90", 0, "valid"), ("sm_80", 1, "unsupported")]
)
def test_the_status_follows_the_verdict(saved, target, status, verdict):
    path = saved(attention("sdpa_fp8")[0])
    result = cli("validate", path, "--target", target)
    assert result.exit_code == status
    assert result.stdout.startswith(f"{path}: {verdict} for {target}\n")
    assert ("no FP8 arithmetic" in result.stdout) == bool(status)


def test_all_targets_make_a_table_that_lists_a_shared_problem_once(saved):
    graph, tensors = attention()
    tensors["k"].set_dim((2, 3, 16, 64))
    result = cli("validate", saved(graph), "--target all")
    assert result.exit_code == 1
    assert re.findall(r"^(\w+) +invalid +1\b", result.stdout, re.MULTILINE) == list(TARGETS)
    assert result.stdout.count("cannot share") == 1


def test_cudnn_s_rules_give_another_verdict(saved):
    path = saved(attention(dim=(2, 4, 16, 20))[0])
    assert cli("validate", path, "--target sm_90").exit_code == 0
    result = cli("validate", path, "--target sm_90 --rules cudnn")
    assert result.exit_code == 1
    assert "unsupported for sm_90 under cuDNN's rules" in result.stdout


def test_json_has_a_verdict_and_the_problems_for_each_target(saved):
    path = saved(attention("sdpa_fp8")[0])
    result = cli("validate", path, "--target sm_86 --target gfx950 --format json")
    answer = json.loads(result.stdout)
    targets = answer.pop("targets")
    assert result.exit_code == 1
    assert answer == {
        "file": str(path), "rules": "native", "ok": False, "error": None, "warnings": []
    }  # fmt: skip
    assert targets["gfx950"] == {"verdict": "valid", "problems": []}
    assert targets["sm_86"]["verdict"] == "unsupported"
    problem = targets["sm_86"]["problems"][0]
    assert list(problem) == ["subject", "message", "fix", "source", "unsupported", "code"]
    assert problem["code"] == "target"


def test_json_has_what_a_dump_lost_and_why_a_file_is_unreadable(tmp_path):
    lossy = cli("validate --format json --target sm_90", DUMPS / "1.0/ragged.json")
    assert (lossy.exit_code, lossy.stderr) == (0, "")
    assert any("ragged" in warning for warning in json.loads(lossy.stdout)["warnings"])
    missing = cli("validate --format json", tmp_path / "missing.json")
    answer = json.loads(missing.stdout)
    assert (missing.exit_code, answer["ok"]) == (2, False)
    assert "No such file" in answer["error"]


@pytest.mark.parametrize(
    "words",
    [
        ["validate", "--target", "all"],
        ["validate", "--rules", "cudnn", "--format", "json"],
        ["explain", "--source", "--svg", "{folder}/graph.svg"],
    ],
    ids=" ".join,
)
def test_neither_torch_nor_triton_is_imported(saved, tmp_path, words):
    words = [word.format(folder=tmp_path) for word in words]
    finished, imported = fresh_process(*words, saved(attention("sdpa_backward")[0]))
    assert finished.returncode == 0, finished.stdout
    assert "sdpa_graph" in imported
    assert not imported & {"torch", "triton", "numpy"}
