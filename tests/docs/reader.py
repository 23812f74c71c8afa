"""Follows one page from top to bottom in the current folder, as its reader would.

| Block              | Is                                                                        |
|--------------------|---------------------------------------------------------------------------|
| `python`           | run as the main program, in one namespace with the page's earlier blocks  |
| `python file=x.py` | saved under that name; a later block must run or import it                |
| `sh`               | run line by line: see commands.py                                         |
| `json`             | parsed; a graph must also be valid, and be what `to_json` writes          |
| `text`             | straight after code, what that prints, with `...` for any text; otherwise |
|                    | a formula or a diagram, which may not be code                             |
"""

import argparse
import ast
import contextlib
import io
import json
import re
import sys
import types
from pathlib import Path

from tests.docs.claims import claims_of
from tests.docs.commands import PROGRAMS, run_commands
from tests.docs.pages import blocks

LANGUAGES = ("python", "sh", "json", "text")


class Reader:
    def __init__(self):
        # A real module, which is where torch.compile and pickle look for a function's globals.
        self.main = sys.modules["__main__"] = types.ModuleType("__main__")
        self.marks = {}

    def follow(self, block):
        if block.file_name:
            self.save(block)
            return
        assert block.info in LANGUAGES, f"mark the block as one of {LANGUAGES}, not {block.info!r}"
        printed = getattr(self, block.info)(block)
        if block.output is not None:
            pattern = ".*".join(map(re.escape, block.output.split("...")))
            assert re.fullmatch(pattern, printed, re.DOTALL), f"it prints:\n{printed}"

    def python(self, block):
        # With the page's own line numbers, for tracebacks and for the lines that problems quote.
        code = compile("\n" * block.line + block.code, str(block.page), "exec")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code, vars(self.main))
        for check in claims_of(block):
            check(self.main)
        return printed.getvalue()

    def save(self, block):
        mark = self.marks[block] = Path(f"{block.file_name}.ran").absolute()
        Path(block.file_name).write_text(f"{block.code}\nopen({str(mark)!r}, 'w').close()\n")

    def sh(self, block):
        return run_commands(block.code)

    def json(self, block):
        import sdpa_graph

        value = json.loads(block.code)
        if isinstance(value, dict) and "nodes" in value:
            graph = sdpa_graph.from_json(block.code)
            assert graph.check("sm_90").ok, graph.check("sm_90")
            assert graph.to_json() == block.code, f"to_json writes:\n{graph.to_json()}"

    def text(self, block):
        is_command = block.code.lstrip("$ ").partition(" ")[0] in (*PROGRAMS, "make")
        is_code = is_command or is_python(block.code)
        assert not is_code, "code marked as text would not be run"

    def finish(self):
        for block, mark in self.marks.items():
            assert mark.exists(), f"{block}: nothing on the page runs {block.file_name}"


def is_python(text):
    """A formula may happen to parse, but it imports and defines nothing, and calls no method."""
    try:
        nodes = ast.walk(ast.parse(text))
    except SyntaxError:
        return False
    kinds = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.Attribute
    return any(isinstance(node, kinds) for node in nodes)


def main():
    parser = argparse.ArgumentParser(description="Run the blocks of a page.")
    parser.add_argument("page", type=Path)
    parser.add_argument("--only-python", action="store_true")
    options = parser.parse_args()
    del sys.argv[1:]

    reader = Reader()
    for block in blocks(options.page):
        if block.info == "python" or not options.only_python:
            try:
                reader.follow(block)
            except BaseException as error:
                # Even an exit with status 0 would leave the later blocks unrun.
                raise AssertionError(f"{block}: the block failed") from error
    reader.finish()


if __name__ == "__main__":
    main()
