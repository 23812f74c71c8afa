"""The portable attention kernels. Hooks load their operands, `width` features at a time."""

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.auxiliary import ChecksSpec, TiledSpec
from sdpa_graph.nodes.specs.loops import BackwardLoopSpec, ForwardLoopSpec
from sdpa_graph.nodes.specs.spec import PORTABLE, UNIFORMS, Hook, Skeleton, Spec


class ProductSpec(Spec):
    width: int
    steps: int
    rows: Hook[p.Batch, p.Head, p.Row, p.Feature, p.Edge]
    columns: Hook[p.Batch, p.Head, p.Column, p.Feature, p.Edge]


class RegionSpec(TiledSpec):
    fp32_precision: str
    s: ProductSpec
    dp: ProductSpec | None


class PairsSpec(Spec):
    """The operand has the bits of two FP8 features in each fp16."""

    dtype: DataType
    has_ptx: bool


class ForwardSpec(RegionSpec):
    """`work` gives (batch, head, row tile, slice of the result's features)."""

    skeleton = Skeleton(PORTABLE, "forward", "forward_kernel")

    uniforms: Hook[p.Batch, p.Head] = UNIFORMS
    width: int
    operand: Hook[p.Batch, p.Head, p.Column, p.Feature, p.Edge]
    pairs: PairsSpec | None
    loop: ForwardLoopSpec
    has_interior: bool
    guards_loops: bool
    checks: ChecksSpec
    finish: Hook[
        p.Batch,
        p.Head,
        p.Row,
        p.Feature,
        p.Accumulator,
        p.RowMax,
        p.Total,
        p.WeightMax,
        p.Unit,
        p.Found,
    ]


class KeyGradient(Spec):
    width: int
    weight_type: DataType
    operand: Hook[p.Batch, p.Head, p.Row, p.Feature, p.Edge]
    finish: Hook[p.Batch, p.Head, p.Column, p.Feature, p.Accumulator]


class QueryGradient(Spec):
    width: int
    weight_type: DataType
    operand: Hook[p.Batch, p.Head, p.Column, p.Feature, p.Edge]
    add: Hook[p.Batch, p.Head, p.Row, p.Feature, p.Accumulator]


class BackwardSpec(RegionSpec):
    """`work` gives (batch, head group, column tile, slice of the results' features)."""

    skeleton = Skeleton(PORTABLE, "backward", "backward_kernel")

    uniforms: Hook[p.Batch, p.Head] = UNIFORMS
    group: Hook[()]
    dv: KeyGradient | None
    dk: KeyGradient | None
    dq: QueryGradient | None
    loop: BackwardLoopSpec
    guards_loops: bool


class SweepSpec(RegionSpec):
    """`visit` gives the (batch, head, row tile, column tile) of a step. Its batch may not exist."""

    skeleton = Skeleton(PORTABLE, "sweep", "sweep_kernel")

    steps: Hook[()]
    batches: Hook[()]
    visit: Hook[p.Number, p.Step]
    bounds: Hook[p.Batch, p.Head, p.First]
    sum_type: DataType
    identity: Hook[()]
    accumulate: Hook[
        p.Batch, p.Head, p.Row, p.Column, p.FirstRow, p.FirstColumn, p.S, p.DP, p.Partial
    ]
    sums_diagonals: bool
    fold: Hook[p.Partial] | None
    finish: Hook[p.Batch, p.Head, p.Row, p.Column, p.Accumulator]
