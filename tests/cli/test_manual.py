import re

import pytest
import typer

from sdpa_graph.bench.ck.flags import FLAGS
from sdpa_graph.cli import app
from tests.cli.running import ROOT, cli
from tests.frontend.graphs import doubling

MANUAL = (ROOT / "docs/cli.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "block", re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL), ids=lambda block: block.split()[1]
)
def test_the_commands_run(block, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "graph.json").write_text(doubling()[0].to_json())
    for line in block.splitlines():
        variables, _, words = line.partition("sdpa-graph ")
        result = cli(words, env=dict(variable.split("=") for variable in variables.split()))
        is_cudnn_on_amd = "all --rules cudnn" in words
        assert result.exit_code == is_cudnn_on_amd, f"{line}\n{result.output}"


def test_every_option_and_flag_is_described():
    for command in typer.main.get_command(app).commands.values():
        for option in command.params:
            is_the_race_s = "race" in str(option.rich_help_panel)
            if option.param_type_name == "option" and not is_the_race_s:
                assert any(spelling in MANUAL for spelling in option.opts), option.opts
    for name, flag in FLAGS.items():
        assert f"-{name}={flag.default}" in MANUAL
