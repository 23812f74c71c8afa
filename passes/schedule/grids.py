"""Work sources with a program for each piece of work, whose number says which that is."""

from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import INT32
from sdpa_graph.nodes.elements import Slot
from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.spec import Hook
from sdpa_graph.nodes.targets import Target
from sdpa_graph.nodes.values import Parameter, Value, minimum

NUMBER = Slot("number", INT32, ())


def at_launch(name: str, number: int) -> Hook[()]:
    """A number that can change without a new kernel."""
    return Hook(Parameter(name, number, INT32))


@dataclass(frozen=True)
class Grid:
    """`place` is the (batch, head, row tile, column tile) of the program with a number."""

    programs: int
    place: tuple[Value, Value, Value, Value]

    @property
    def hook(self) -> Hook[p.Number]:
        return Hook(self.place)


def tile_grid(batches: int, heads: int, row_tiles: int, column_tiles: int) -> Grid:
    columns = Parameter("grid_columns", column_tiles, INT32)
    rows, per_batch = (
        Parameter("grid_rows", row_tiles, INT32),
        Parameter("grid_heads", heads, INT32),
    )
    tile_row = NUMBER // columns
    head = tile_row // rows
    place = head // per_batch, head % per_batch, tile_row % rows, NUMBER % columns
    return Grid(batches * heads * row_tiles * column_tiles, place)


def ranked_grid(
    target: Target,
    shape: tuple[int, int, int, int],
    is_uneven: bool,
    last_tiles_first: bool = False,
) -> Grid:
    """For (batches, heads, tiles, slices of features). Uneven work starts with the longest tiles.

    That holds within sections of about two programs a processor, whose operands stay in the cache.
    """
    batches, heads, tiles, slices = shape
    count = Parameter("grid_tiles", tiles, INT32)
    per_batch = Parameter("grid_heads", heads, INT32)
    all_heads = Parameter("grid_all_heads", batches * heads, INT32)
    section = Parameter("section", -(-2 * target.processors // tiles) if is_uneven else 1, INT32)

    number = NUMBER // slices
    first_head, place = number // (section * count) * section, number % (section * count)
    present = minimum(section, all_heads - first_head)
    head, rank = first_head + place % present, place // present
    tile = count - 1 - rank if last_tiles_first else rank
    programs = batches * heads * tiles * slices
    return Grid(programs, (head // per_batch, head % per_batch, tile, NUMBER % slices))
