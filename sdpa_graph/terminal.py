"""Text, tables and progress bars. Names come from users' files, so none is read as markup."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from sdpa_graph.escaping import printable

ABSENT = "-"

_UNLIMITED_WIDTH = 1000
_PIPE_WIDTH = 120


def plain(text: object, style: str = "") -> Text:
    return Text("\n".join(map(printable, str(text).split("\n"))), style)


def say(text: object = "", style: str = "", *, stderr: bool = False) -> None:
    Console(stderr=stderr).print(plain(text, style), soft_wrap=True)


def new_table(labels: Sequence[str], figures: Sequence[str] = ()) -> Table:
    columns = [Column(heading, overflow="fold") for heading in labels]
    columns += [Column(heading, justify="right", no_wrap=True) for heading in figures]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


def add_row(table: Table, *cells: object) -> None:
    table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in cells))


def verdict(word: str, is_good: bool) -> Text:
    return plain(word, "green" if is_good else "bold red")


def print_table(table: Table, *, wrap: bool = False) -> None:
    """Only prose should wrap: at the terminal's width, rich would cut figures short."""
    wrapping_width = None if Console().is_terminal else _PIPE_WIDTH
    Console(width=wrapping_width if wrap else _UNLIMITED_WIDTH).print(table)


@contextmanager
def progress(steps: int, *, is_still: bool = False) -> Iterator[Callable[[str], None]]:
    """Gives a function to call with each step's title as it starts. Drawn only on a terminal.

    A still bar moves only between steps, so that no thread of its own disturbs a timing.
    """
    from rich import progress as bars  # slow to import, and `validate` has no use for it

    console = Console(stderr=True)
    title = bars.TextColumn("{task.description}", markup=False)
    columns = bars.SpinnerColumn(), title, bars.BarColumn(), bars.TimeElapsedColumn()
    is_hidden = not console.is_terminal
    with bars.Progress(
        *columns,
        console=console,
        transient=True,
        auto_refresh=not is_still,
        redirect_stdout=False,
        disable=is_hidden,
    ) as bar:
        task = bar.add_task("", total=steps, completed=-1)
        yield lambda step: bar.update(task, description=printable(step), advance=1, refresh=True)
