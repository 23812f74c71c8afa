"""The kernels beside the attention loops. `work` gives (batch, head, row tile, column tile)."""

from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.spec import PORTABLE, Hook, KernelSpec, Skeleton, Spec


class TiledSpec(KernelSpec):
    work: Hook[p.Number]
    block_i: int
    block_j: int


class MapSpec(TiledSpec):
    skeleton = Skeleton(PORTABLE, "generic", "map_kernel")

    body: Hook[p.Batch, p.Head, p.Row, p.Feature]


class SharedMapSpec(KernelSpec):
    """The first `count` programs are those of `own`, and the others are left to `rest`."""

    skeleton = Skeleton(PORTABLE, "generic", "shared_map_kernel")

    count: Hook[()]
    own: MapSpec
    rest: "SharedMapSpec | None"


class StridingMapSpec(TiledSpec):
    """A program takes every few tiles of whole rows. Past the live rows, they are `vacant`."""

    skeleton = Skeleton(PORTABLE, "generic", "striding_map_kernel")

    bounds: Hook[p.Batch, p.Head]  # in rows: (a program's stride, the live ones' end, the end)
    body: Hook[p.Batch, p.Head, p.Row, p.Feature]
    vacant: Hook[p.Batch, p.Head, p.Row, p.Feature] | None


class ReductionSpec(TiledSpec):
    """With `fold`, its steps go along an axis of its tiles. Otherwise each has a tile of terms."""

    skeleton = Skeleton(PORTABLE, "generic", "reduction_kernel")

    steps_down: bool  # from row to row
    steps: Hook[p.Batch, p.Head]
    identity: Hook[()]
    accumulate: Hook[p.Batch, p.Head, p.Row, p.Feature, p.Step, p.Partial]
    fold: Hook[p.Partial] | None
    finish: Hook[p.Batch, p.Head, p.Row, p.Feature, p.Accumulator]


class MatmulSpec(TiledSpec):
    skeleton = Skeleton(PORTABLE, "generic", "matmul_kernel")

    block_k: int
    fp32_precision: str
    steps: Hook[()]
    left: Hook[p.Batch, p.Head, p.Row, p.Summed]
    right: Hook[p.Batch, p.Head, p.Summed, p.Feature]
    finish: Hook[p.Batch, p.Head, p.Row, p.Feature, p.Accumulator]


class CombineSpec(TiledSpec):
    skeleton = Skeleton(PORTABLE, "combine", "combine_kernel")

    parts: int  # in a step
    steps: Hook[()]
    part: Hook[p.Batch, p.Head, p.Row, p.Step, p.Feature]
    finish: Hook[p.Batch, p.Head, p.Row, p.Feature, p.Accumulator, p.RowMax, p.Total, p.WeightMax]


class ScanSpec(Spec):
    """It looks at `count` entries from `origin`, and at `span` alone if that takes many steps."""

    width: int
    origin: Hook[p.Batch, p.Head]
    count: Hook[()]
    span: Hook[p.Batch, p.Head]
    terms: Hook[p.Batch, p.Head, p.Entry]  # one to take the largest of, then those to sum


class ReportSpec(Spec):
    """`send` is a hook of its own, so that a sound call never fetches its instructions."""

    has_fault: Hook[p.Batch, p.Head, p.Found]
    send: Hook[p.Batch, p.Head, p.Found]


class ChecksSpec(Spec):
    scan: ScanSpec | None
    report: ReportSpec | None


class CheckSpec(KernelSpec):
    """`shares` gives the numbers at which the programs that check, and those that table, end."""

    skeleton = Skeleton(PORTABLE, "checks", "check_kernel")

    shares: Hook[()]
    block_checked: int
    checks: ChecksSpec
    block_tabled: int
    table: Hook[p.Batch]
    block_cleared: int
    clear: Hook[p.Row]


class RangesSpec(Spec):
    vectors: Hook[p.Batch, p.Head, p.Row, p.Column]
    verdict: Hook[p.Batch, p.Head, p.Lows, p.Highs]  # gives (may show, may hide)


class ClassifySpec(TiledSpec):
    skeleton = Skeleton(PORTABLE, "block_map", "classify_kernel")

    owns_rows: bool
    is_reached: Hook[p.Batch, p.Head, p.First, p.Tile]
    ranges: RangesSpec | None
    mask: Hook[p.Batch, p.Head, p.Row, p.Column]  # gives (shows, hides)
    record: Hook[p.Batch, p.Head, p.First, p.Tile, p.Shows, p.Hides]


class ListSpec(TiledSpec):
    """A list belongs to `block_i` indices, and a step looks at `block_j` of its tiles."""

    skeleton = Skeleton(PORTABLE, "block_map", "list_kernel")

    bounds: Hook[p.Batch, p.Head, p.First]
    kind: Hook[p.Batch, p.Head, p.First, p.Tile]  # gives (shows, hides)
    put: Hook[p.Batch, p.Head, p.First, p.Tile, p.Place, p.IsListed]
    finish: Hook[p.Batch, p.Head, p.First, p.FullCount, p.PartialCount]
