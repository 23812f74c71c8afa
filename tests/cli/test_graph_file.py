"""What every command does with the file that it is given."""

import json

import pytest

from sdpa_graph.cli import graph_file
from tests.cli.running import DUMPS, cli
from tests.frontend.graphs import attention, doubling

commands = pytest.mark.parametrize("command", ["validate", "explain", "compile", "run"])


def invoke(command, path, tmp_path):
    return cli(command, path, *["-o", tmp_path / "kernels"] * (command == "compile"))


def with_a_wrong_dim():
    document = json.loads(doubling()[0].to_json())
    document["tensors"][0]["dim"] = "wide"
    return json.dumps(document).encode()


@commands
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (None, "No such file"),
        (b"", "JSON"),
        (b'{"format": \n', "line 2"),
        (with_a_wrong_dim(), "$.tensors[0].dim"),
    ],
    ids=["missing", "empty", "cut short", "wrong type"],
)
def test_an_unreadable_file_is_named_with_the_cause(command, contents, cause, tmp_path):
    path = tmp_path / "[bold]graph.json"
    if contents is not None:
        path.write_bytes(contents)
    result = invoke(command, path, tmp_path)
    assert (result.exit_code, result.stdout) == (2, "")
    assert result.stderr.startswith(f"error: {path}: ")
    assert cause in result.stderr


@commands
def test_an_invalid_graph_gives_its_problems(command, saved, tmp_path):
    graph, tensors = attention()
    tensors["k"].set_dim((2, 3, 16, 64))
    result = invoke(command, saved(graph), tmp_path)
    assert result.exit_code == 1
    assert "4 query heads cannot share 3 key heads" in result.output
    assert not (tmp_path / "kernels").exists()


def test_a_folder_is_unreadable(tmp_path):
    assert cli("validate", tmp_path).stderr == f"error: {tmp_path}: Is a directory\n"


def test_no_more_is_read_than_the_reader_could_take(saved, monkeypatch):
    sizes = []
    monkeypatch.setattr(graph_file, "MAX_FILE_SIZE", 10)
    monkeypatch.setattr(graph_file, "from_json", lambda data, backend: sizes.append(len(data)))
    graph_file.read(saved(doubling()[0]))
    assert sizes == [11]


def test_a_dump_comes_from_standard_input():
    line = json.dumps(json.loads((DUMPS / "2.0/causal.json").read_text()))
    assert "valid for sm_80" in cli("validate - --target sm_80", input=line).stdout


@pytest.mark.parametrize("command", ["validate", "explain", "run"])
def test_what_a_dump_has_lost_is_shown(command):
    path = DUMPS / "1.0/ragged.json"
    result = cli(command, path)
    assert result.exit_code == 0, result.output
    assert f"warning: {path}: " in result.stderr
    assert "ragged" in result.stderr.removeprefix(f"warning: {path}: ")


@pytest.mark.parametrize("command", ["validate", "explain", "run"])
def test_names_stay_text_in_a_terminal(command, saved):
    graph, x, y = doubling()
    graph.exp(y, name="[/red]\x1b[2J:smile:").set_output(True)
    if command == "validate":
        x.set_name("[/red]\x1b[2J:smile:").set_stride((1,))
    result = cli(command, saved(graph))
    assert "\x1b" not in result.output
    # A file's tensors go by their uids where their names cannot be printed.
    assert ("uid_" if command == "run" else r"[/red]\x1b[2J:smile:") in result.stdout
