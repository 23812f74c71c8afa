"""What the commands do when a disk is full, a reader has gone, or an output is an input too."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.cli.running import ROOT, cli
from tests.frontend.graphs import doubling
from tests.test_whole_files import room_for


@pytest.fixture
def graph(saved):
    return saved(doubling()[0])


def command(*words, environment=(), **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    words = [sys.executable, "-m", "sdpa_graph", *map(str, words)]
    environment = os.environ | dict(environment)
    return subprocess.run(words, cwd=ROOT, env=environment, text=True, check=False, **streams)


@pytest.mark.parametrize("words", ["run -o", "run --save-inputs", "explain --svg"])
def test_a_full_disk_leaves_the_old_output(graph, tmp_path, words):
    output = tmp_path / "output"
    assert cli(words, output, graph).exit_code == 0
    old = output.read_bytes()
    with room_for(50):
        result = cli(words, output, graph)
    assert result.exit_code == 2
    assert result.stderr == f"error: cannot write {output}: File too large\n"
    assert output.read_bytes() == old
    assert {*tmp_path.iterdir()} == {graph, output}


def test_an_input_is_known_under_any_name(graph, tmp_path):
    contents = graph.read_bytes()
    (other := tmp_path / "other").hardlink_to(graph)
    assert "already uses" in cli("explain", graph, "--svg", other).stderr
    with graph.open() as stdin:
        finished = command("explain", "-", "--svg", graph, stdin=stdin)
    assert finished.returncode == 2
    assert "already uses" in finished.stderr
    assert graph.read_bytes() == contents


def test_a_file_on_standard_output_has_it_to_itself(graph):
    finished = command("explain", graph, "--svg", "/dev/stdout")
    assert ElementTree.fromstring(finished.stdout).tag.endswith("svg")
    assert "1 stage" in finished.stderr


def test_several_outputs_may_be_thrown_away(graph):
    assert cli("run", graph, "-o /dev/null --save-inputs /dev/null").exit_code == 0


@pytest.mark.parametrize(
    "words", ["validate", "validate --format json", "explain --source", "validate --help"]
)
def test_results_that_cannot_be_printed_give_status_2(graph, words):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        finished = command(*words.split(), graph, stdout=full)
    assert finished.returncode == 2
    assert finished.stderr == "error: cannot write standard output: No space left on device\n"


@pytest.mark.parametrize("streams", [["stdout"], ["stdout", "stderr"]])
def test_a_reader_that_has_gone_does_not_make_a_graph_invalid(graph, streams):
    reader, writer = os.pipe()
    os.close(reader)
    finished = command("validate", graph, **dict.fromkeys(streams, writer))
    os.close(writer)
    assert finished.returncode == 2
    assert not finished.stderr


def test_a_name_that_the_locale_cannot_spell_is_escaped(graph):
    path = graph.rename(graph.with_name("gráf.json"))
    finished = command("validate", path, environment={"PYTHONIOENCODING": "ascii"})
    assert finished.returncode == 0
    assert "gr\\xe1f.json: valid" in finished.stdout
