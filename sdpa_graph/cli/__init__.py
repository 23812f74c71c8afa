"""The `sdpa-graph` command. Only the commands that need torch or triton import them."""

import typer

from sdpa_graph.cli import bench, compile, explain, run, validate
from sdpa_graph.cli.streams import GuardedCommands

app = typer.Typer(
    cls=GuardedCommands,
    help="Check, explain, compile, run and time attention graphs. Only timing needs a GPU.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
app.command()(validate.validate)
app.command()(explain.explain)
app.command("compile")(compile.compile_ahead)
app.command()(run.run)
# CK's flags have one dash and an equals sign, so they are left for the command to read.
app.command(context_settings={"ignore_unknown_options": True}, epilog=bench.CK_HELP)(bench.bench)
