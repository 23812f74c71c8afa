"""The parts of an attention loop's spec that every family has."""

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.spec import Hook, Spec


class WorkQueue(Spec):
    """The work source of persistent programs. Each starts with the piece that has its number."""

    total: Hook[()]
    piece: Hook[p.Number]  # gives (batch, head, first)
    is_needed: Hook[p.Batch, p.Head, p.First]
    following: Hook[p.Number]


class CoarseSpec(Spec):
    """Each tile's weights have a peak of their own: its maximum, or that in whole binades."""

    has_whole_peaks: bool
    operand_factor: Hook[p.Uniforms, p.Batch, p.Head, p.FirstKey]
    # If an interior tile's scores are a product times a number for each row.
    score_factor: Hook[p.Uniforms, p.Batch, p.Head, p.Row, p.FirstKey] | None
    mask: Hook[p.Uniforms, p.Batch, p.Head, p.Row, p.Column]


class SoftmaxSpec(Spec):
    """Plain scores are a product times `factor`, which `score` then leaves out."""

    has_plain_scores: bool
    factor: Hook[p.Batch, p.Head]
    score: Hook[p.Uniforms, p.Batch, p.Head, p.Row, p.Column, p.FirstKey, p.S, p.Edge]
    headroom_bits: int  # by which the exponentials are scaled up
    has_weight_max: bool
    coarse: CoarseSpec | None


class QuickWeights(Spec):
    """For the interior, with their factors on FMAs. They hold for rows whose `doubt` is 0."""

    weight: Hook[p.Uniforms, p.Batch, p.Head, p.Row, p.Column, p.FirstKey, p.S, p.DP]
    doubt: Hook[p.Uniforms, p.Batch, p.Head, p.Row]


class ForwardLoopSpec(Spec):
    tile: Hook[p.Batch, p.Head, p.First, p.Place]
    bounds: Hook[p.Batch, p.Head, p.First]  # gives the kernels' `Places`
    softmax: SoftmaxSpec | None
    weight: Hook[
        p.Uniforms, p.Batch, p.Head, p.Row, p.Column, p.FirstKey, p.S, p.DP, p.Exponentials, p.Edge
    ]
    quick: QuickWeights | None
    weight_type: DataType


class RowSumSpec(Spec):
    """`add` takes a part of each query's sum along the keys. Several may be for one query."""

    is_needed: Hook[p.Uniforms, p.Batch, p.Head]
    add: Hook[p.Batch, p.Head, p.Row, p.Accumulator]


class BackwardLoopSpec(Spec):
    """`first` gives dV's weights, and what `second` needs of it, while dP is still in flight.

    `second` gives dK's and dQ's weights, then the tile of an amax and that tile's factor, and last
    a pair of the same for the row sum.
    """

    tile: Hook[p.Batch, p.Head, p.First, p.Place]
    bounds: Hook[p.Batch, p.Head, p.First]
    first: Hook[p.Uniforms, p.Batch, p.Head, p.Row, p.Column, p.RowVectors, p.S, p.Edge]
    second: Hook[
        p.Uniforms, p.Batch, p.Head, p.Row, p.Column, p.RowVectors, p.S, p.DP, p.Kept, p.Edge
    ]
    finish_amax: Hook[p.Batch, p.Head, p.Column, p.Largest] | None
    row_sum: RowSumSpec | None
