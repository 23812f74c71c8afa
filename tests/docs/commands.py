"""The lines of `sh` blocks. The tables here are the only departures from what the pages say."""

import re
import shlex
import subprocess
import sys
import tomllib

from tests.docs.pages import ROOT

# What cannot run as written without a GPU or in seconds: (line, what runs instead, why).
STAND_INS = [
    (
        r"pip install .*",
        r"\g<0> --dry-run --no-deps --no-build-isolation",
        "would change the environment; its extras are checked against pyproject.toml",
    ),
    (r"make \w+", r"\g<0> --dry-run", "would build an environment, and start these tests again"),
    (
        r"python examples/capture_attention\.py .*",
        r"\g<0> --tokens 64",
        "the real model is downloaded, but 2,048 tokens take minutes",
    ),
    (
        r"python examples/train_gpt\.py .*",
        r"\g<0> --steps 2 --batch 1 --context 16 --layers 1 --heads 1 --attention fp8-current",
        "the real sizes need a GPU",
    ),
    (
        r"python examples/call_overhead\.py .*",
        r"\g<0> --rounds 1 --calls 2",
        "on a CPU, each call also does the work",
    ),
    (
        r"(sdpa-graph bench --from \S+) --chart \S+",
        r"\1",
        "a run on a CPU times nothing, so its chart is refused; tests/cli draws a timed one",
    ),
    (
        r"pytest test_mhas_v2\.py .*",
        r"\g<0> -n 0",
        "cuDNN frontend's suite needs its checkout and a GPU; folder.py has a test in its place",
    ),
]

# Every other line must exit with 0.
STATUSES = {"sdpa-graph validate graph.json --target all --rules cudnn": 1}  # cuDNN has no AMD

# Programs of the environment that runs the tests, whether or not it is on the path.
PROGRAMS = {
    "python": "",
    "pip": "-m pip",
    "pytest": "-m pytest",
    "sdpa-graph": "-m sdpa_graph",
    "torchrun": "-m torch.distributed.run",
}


def lines(code):
    """Continued lines are joined, and comments dropped."""
    joined = re.sub(r"\s*\\\n\s*", " ", code).splitlines()
    stripped = (re.sub(r"(^|\s)#[^'\"]*$|(^|\s\s)# .*", "", line).strip() for line in joined)
    return [line for line in stripped if line]


def as_run(line):
    for pattern, replacement, _ in STAND_INS:
        if found := re.fullmatch(pattern, line):
            return found.expand(replacement)
    return line


def check_extras(line):
    """pip only warns of an extra that does not exist."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    for extras in re.findall(r"(?:\.|sdpa.graph)\[(.*?)\]", line):
        unknown = set(extras.split(",")) - project["optional-dependencies"].keys()
        assert not unknown, f"pyproject.toml has no extra {sorted(unknown)}"


def run_commands(code):
    """Runs each line in bash, and returns what they printed."""
    python = shlex.quote(sys.executable)
    setting = [f'{name}() {{ {python} {module} "$@"; }}' for name, module in PROGRAMS.items()]
    printed = ""
    for line in lines(code):
        if line.startswith("pip "):
            check_extras(line)
        command = ["bash", "-e", "-o", "pipefail", "-c", "\n".join([*setting, as_run(line)])]
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        assert finished.returncode == STATUSES.get(line, 0), (
            f"`{line}` exited with {finished.returncode}\n{finished.stdout}{finished.stderr}"
        )
        printed += finished.stdout
        if line.startswith(("cd ", "export ")):
            setting.append(line)
    return printed
