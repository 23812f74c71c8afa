"""The graph of each row's product of the quantised dO with O, packed as the rows are."""

from sdpa_graph.nodes.enums import ReductionMode
from sdpa_graph.pytorch.fp8.quantisers.graphs import result_name
from sdpa_graph.pytorch.fp8.quantisers.rows import Rows, Window
from sdpa_graph.pytorch.graphs.declarations import Declarations


def row_dots(declarations: Declarations, window: Window) -> None:
    rows = Rows(declarations, window)
    terms = rows.live(rows.rows("d_o", "q") * rows.rows("o", "q"), "q")
    dots = rows.graph.reduction(terms, ReductionMode.ADD)
    rows.rows(result_name("row_dot"), "q", dots.set_dim(rows.dim("o", rows.longest("q"), 1)))
