"""The Hopper kernels: a producer fills rings in shared memory, and consumers read them."""

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.specs import parameters as p
from sdpa_graph.nodes.specs.feeds import Dense, Feed, SharedBlocks, TensorMap
from sdpa_graph.nodes.specs.loops import BackwardLoopSpec, ForwardLoopSpec, WorkQueue
from sdpa_graph.nodes.specs.spec import UNIFORMS, Hook, KernelSpec, Language, Skeleton, Spec

HOPPER = "hopper"


class Roles(Spec):
    """Consumers are warpgroups. The first is the kernel's own warps, and the others are added."""

    consumers: int
    producers: int
    # Of each added role: its warps, and the registers of each of its threads.
    warps: tuple[int, ...]
    registers: tuple[int, ...]


class HopperSpec(KernelSpec):
    roles: Roles
    work: WorkQueue
    has_lower_edge: bool


class ProductFeeds(Spec):
    """Each consumer has slots of `rows` to itself, and holds the first blocks in registers."""

    rows: Feed
    columns: Feed
    held_blocks: int = 0


class CopiedResult(Spec):
    """What `finish` returns leaves by TMA, through a store buffer for each consumer."""

    destination: Dense
    store_buffers: SharedBlocks


class ForwardFeeds(Spec):
    """In attention, S is Q's rows times K's, and `operand` is V. Without one, K serves again."""

    s: ProductFeeds
    dp: ProductFeeds | None
    bias: Feed | None  # its tile comes last among the hooks' uniforms
    operand: Feed | None
    untransposed: Feed | None = None  # what the producer makes the operand of
    result: CopiedResult | None


class ForwardSpec(HopperSpec):
    """The result has `parts` accumulators of `width` features."""

    skeleton = Skeleton(HOPPER, "forward", "forward_kernel", Language.GLUON, awaits_by_itself=True)

    keys: int  # in a step
    slice: int  # how many of them a product takes at a time
    parts: int
    width: int
    feeds: ForwardFeeds
    uniforms: Hook[p.Batch, p.Head, p.Row] = UNIFORMS
    loop: ForwardLoopSpec
    own_bounds: Hook[p.Batch, p.Head, p.First]  # of one consumer's rows
    # An interior tile's exponentials under the row max so far, where no result shows that max.
    lazy_exponentials: (
        Hook[p.Uniforms, p.Batch, p.Head, p.Row, p.Column, p.S, p.Slope, p.Offset] | None
    )
    has_ping_pong: bool
    defers_accumulation: bool  # in FP8, until the next tile's maxima are being found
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
        p.Largest,
    ]


class TransposedFeeds(Spec):
    """FP8 wgmma needs the summed axis contiguous, so dV and dK read copies of these."""

    do: Feed
    q: Feed


class BackwardFeeds(Spec):
    """Those from `q` on make one ring, with a slot for each tile of queries."""

    k: Feed
    v: Feed
    dq_operand: Feed | None  # K transposed, in FP8
    q: Feed
    do: Feed
    row_vectors: Feed
    bias: Feed | None
    transposed: TransposedFeeds | None


class Carry(Spec):
    """It takes over the sums every so many `steps`: shared memory, or else `rows` of workspace."""

    steps: int
    rows: int
    memory: SharedBlocks | None = None
    write: Hook[p.Column, p.Feature, p.Accumulator] | None = None
    read: Hook[p.Column, p.Feature] | None = None


class KeyGradient(Spec):
    weight_type: DataType
    carry: Carry | None = None
    finish: Hook[p.Batch, p.Head, p.Column, p.Feature, p.Accumulator]
    destination: Dense | None  # of what `finish` returns


class QueryGradient(Spec):
    """The consumers exchange their dS, and TMA adds each product, times `scale`, to workspace."""

    ds: SharedBlocks
    product_type: DataType
    scale: Hook[p.Batch, p.Head, p.First]
    map: TensorMap
    first_row: Hook[p.Batch, p.Head]
    head_rows: Hook[()]  # from one head's sums to the next's


class KeyTileSpec(HopperSpec):
    """A program takes a tile of keys through the queries of a `group` of heads."""

    feeds: BackwardFeeds
    uniforms: Hook[p.Batch, p.Head, p.Column] = UNIFORMS
    loop: BackwardLoopSpec
    tile_numbers: int  # how many of the first row vectors are one number for a tile of queries
    group: int
    interleaved: int  # how many heads take each tile of queries, one after another
    dv: KeyGradient
    dk: KeyGradient


class BackwardSpec(KeyTileSpec):
    skeleton = Skeleton(HOPPER, "backward", "backward_kernel", Language.GLUON)

    dq: QueryGradient | None
    store_buffers: SharedBlocks
    holds_keys: bool  # K and V are in registers
    starts_dv_early: bool
    has_heavy_hooks: bool


class WideBackwardSpec(KeyTileSpec):
    """A head has `parts` blocks of `width` features."""

    skeleton = Skeleton(HOPPER, "wide_backward", "wide_backward_kernel", Language.GLUON)

    scores: SharedBlocks  # which one consumer hands to the other
    dv_parts: int
    dv_width: int
    dk_parts: int
    dk_width: int
