"""What `fuse` makes of a program: the work of each kernel, in element expressions."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import BOOLEAN, DataType
from sdpa_graph.nodes.elements import Axis, Fold, Load, Slot, Store, slot
from sdpa_graph.nodes.op_table import Op, ReduceKind
from sdpa_graph.nodes.primitives import Summation
from sdpa_graph.nodes.values import ONE, Pointwise, Value, constant, walk

# A factor that is constant across so many keys is constant within a tile of every family.
TILE_KEYS = 128
WHOLE = Axis("part", constant(1))
# Of a block of rows, which one program holds in its registers.
MAX_HELD_ELEMENTS = 2**16


@dataclass(frozen=True)
class Domain:
    """Batch and head, which are one number for a program, and the two axes of its tiles.

    Where a sum along j is split, a skeleton takes each `part` of a head for a head of its own.
    """

    b: Axis
    h: Axis
    i: Axis
    j: Axis
    part: Axis = WHOLE

    @property
    def heads(self) -> int:
        """As a skeleton counts them."""
        return self.h.size * self.part.size


@dataclass(frozen=True, eq=False)
class Product:
    """The sum over `feature` of `rows[i, feature] * columns[j, feature]`."""

    result: Slot
    rows: Value
    columns: Value
    feature: Axis


@dataclass(frozen=True, eq=False)
class Accumulation:
    """The sum of `weight[i, j] * operand` along one of i and j, which leaves the region.

    `weight` is fp32, to be rounded to `weight_type`. `stores` is the epilogue. Under a coarse
    softmax, each tile's sum may take an `operand_factor` that is one number for the tile.
    """

    result: Slot
    weight: Value
    weight_type: DataType
    operand: Value
    feature: Axis
    summation: Summation
    stores: tuple[Store, ...] = ()
    operand_factor: Value = ONE


@dataclass(frozen=True, eq=False)
class Softmax:
    """What an online softmax over `score` offers to the expressions around it.

    In the loop, `unit * e` is exp(score - running max). After it, `row_max` is the row's largest
    score, and `unit` times `total`, or times the accumulation's result, is the sum relative to
    that. So is `unit * weight_max`, the largest magnitude among the row's weights.

    If it `is_coarse`, so is that exponential, and each tile has a peak of its own. Whole binades
    change no weight's mantissa. Otherwise a peak is the tile's maximum, whose weight is then exact.
    """

    score: Value
    domain: Domain
    is_coarse: bool = False
    has_whole_peaks: bool = True

    @cached_property
    def e(self) -> Slot:
        return slot("e", self.domain.i, self.domain.j)

    def only_drops(self, weight: Value) -> bool:
        """Whether each element of `weight` is `e` or zero."""
        match weight:
            case Pointwise(op=Op.MUL, args=(rest, Pointwise(op=Op.CAST, args=(kept,)))):
                return kept.dtype is BOOLEAN and self.only_drops(rest)
        return weight is self.e

    @cached_property
    def row_max(self) -> Slot:
        return slot("row_max", self.domain.i)

    @cached_property
    def total(self) -> Slot:
        return slot("total", self.domain.i)

    @cached_property
    def weight_max(self) -> Slot:
        return slot("weight_max", self.domain.i)

    @cached_property
    def unit(self) -> Slot:
        return slot("unit", self.domain.i)


@dataclass(frozen=True, eq=False)
class ForwardRegion:
    """One or two products, accumulated along j, with or without a softmax between."""

    domain: Domain
    products: tuple[Product, ...]
    softmax: Softmax | None
    accumulation: Accumulation

    @property
    def is_dq(self) -> bool:
        """Whether it is a backward pass's sum along j, in a pass of its own."""
        sources = walk([self.accumulation.operand])
        read = {x for each in self.products for x in walk([each.columns]) if each.feature in x.axes}
        reuses_columns = len(self.products) > 1 and any(
            isinstance(x, Load) and x in read for x in sources
        )
        return self.accumulation.summation.is_repeatable or reuses_columns

    @property
    def name(self) -> str:
        return "bwd_dq" if self.is_dq else "fwd"


@dataclass(frozen=True, eq=False)
class RowSum:
    """The sum of `term[i, j]` along j, in no fixed order, or 0 for a head unless it `is_needed`.

    Beside a `dq` it shares that epilogue, and has no `stores`.
    """

    result: Slot
    term: Value
    is_needed: Value
    stores: tuple[Store, ...] = ()


@dataclass(frozen=True, eq=False)
class BackwardRegion:
    """One or two products, accumulated along both axes.

    They are named for their parts in attention's backward pass: `dv` and `dk` run along i and
    over `group` heads, and `dq` along j. `dv` needs only the first product.
    """

    domain: Domain
    products: tuple[Product, ...]
    dv: Accumulation | None
    dk: Accumulation | None
    dq: Accumulation | None
    group: int
    amax: Store | None
    row_sum: RowSum | None

    @property
    def accumulations(self) -> dict[str, Accumulation]:
        named = {"dv": self.dv, "dk": self.dk, "dq": self.dq}
        return {name: accumulation for name, accumulation in named.items() if accumulation}


@dataclass(frozen=True, eq=False)
class Sweep:
    """Recomputes one or two products, and combines a function of them in a fixed order.

    It combines along j if `folds`, and over `groups` neighbouring batches and heads. `stores` is
    the epilogue, in which b and h count those groups. `scatters` instead send each term elsewhere.
    """

    domain: Domain
    products: tuple[Product, ...]
    kind: ReduceKind
    term: Value
    folds: bool
    groups: tuple[int, int]
    stores: tuple[Store, ...]
    scatters: tuple[Store, ...] = ()


@dataclass(frozen=True, eq=False)
class Map:
    """Pointwise work outside any region. It may fold whole rows, and each `block` of rows."""

    domain: Domain
    stores: tuple[Store, ...]
    block: int | None = None

    @cached_property
    def folds(self) -> bool:
        return any(isinstance(x, Fold) for x in walk(self.stores))


@dataclass(frozen=True, eq=False)
class SideBySide:
    """Maps that share a launch, each with programs of its own. None reads what another writes."""

    maps: tuple[Map, ...]


@dataclass(frozen=True, eq=False)
class Reduction:
    """Combines `term` along `over`: the domain's i or j, or an axis that steps through tiles."""

    name: str
    domain: Domain
    kind: ReduceKind
    term: Value
    over: Axis
    result: Slot
    stores: tuple[Store, ...]


@dataclass(frozen=True, eq=False)
class Contraction:
    """A matmul outside any region, with its epilogue."""

    domain: Domain
    product: Product
    stores: tuple[Store, ...]


@dataclass(frozen=True, eq=False)
class Screening:
    """Checks each sequence `b`, and reports `word` if the `code` of a fault is not 0.

    It stores its `verdict`, and a `table` of lengths and starts, for other work.
    `messages` are by ticket.
    """

    b: Axis
    code: Value
    word: Value
    verdict: tuple[Store, ...]
    table: tuple[Store, ...]
    messages: Mapping[int, str]
    spoils_all: bool


@dataclass(frozen=True, eq=False)
class Filling:
    """Writes numbers into the rows of packed outputs, each over axes of its own."""

    stores: Mapping[Store, Domain]


GenericWork = Map | SideBySide | Reduction | Contraction | Filling
Work = ForwardRegion | BackwardRegion | Sweep | Screening | GenericWork


@dataclass(frozen=True, eq=False)
class FusedProgram:
    """Work in launch order. The node names and notes are for `explain`.

    A screening has a host if only that region reads what it stores.
    """

    work: tuple[Work, ...]
    hosts: Mapping[Work, Screening]
    node_names: dict[Work, tuple[str, ...]]
    notes: tuple[str, ...]


def flop(domain: Domain, matmuls: Iterable[Product | Accumulation]) -> int:
    features = sum(matmul.feature.size for matmul in matmuls)
    return 2 * domain.b.size * domain.h.size * domain.i.size * domain.j.size * features
