"""What `fuse` makes of a program: the work of each kernel, in element expressions."""

from dataclasses import dataclass
from functools import cached_property

from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.elements import Axis, Slot, Store, slot
from sdpa_graph.nodes.ops import ReduceKind
from sdpa_graph.nodes.values import Value


@dataclass(frozen=True)
class Domain:
    """Batch and head, which are one number for a program, and the two axes of its tiles."""

    b: Axis
    h: Axis
    i: Axis
    j: Axis


@dataclass(frozen=True, eq=False)
class Product:
    """The sum over `feature` of `rows[i, feature] * columns[j, feature]`."""

    result: Slot
    rows: Value
    columns: Value
    feature: Axis


@dataclass(frozen=True, eq=False)
class Drain:
    """The sum of `weight[i, j] * operand` along one of i and j, which leaves the region.

    `weight` is fp32, to be rounded to the operand's type. `stores` is the epilogue.
    """

    result: Slot
    weight: Value
    operand: Value
    feature: Axis
    stores: tuple[Store, ...] = ()

    @property
    def dtype(self) -> DataType:
        return self.operand.dtype


@dataclass(frozen=True, eq=False)
class Softmax:
    """What an online softmax over `score` offers to the expressions around it.

    In the loop, `unit * e` is exp(score - running peak). After it, `peak` is the row's largest
    score, and `unit` times `total`, or times the drain's result, is the sum relative to that peak.
    """

    score: Value
    domain: Domain

    @cached_property
    def e(self) -> Slot:
        return slot("e", self.domain.i, self.domain.j)

    @cached_property
    def peak(self) -> Slot:
        return slot("peak", self.domain.i)

    @cached_property
    def total(self) -> Slot:
        return slot("total", self.domain.i)

    @cached_property
    def unit(self) -> Slot:
        return slot("unit", self.domain.i)


@dataclass(frozen=True, eq=False)
class ForwardRegion:
    """One product, drained along j, with or without a softmax between."""

    domain: Domain
    product: Product
    softmax: Softmax | None
    drain: Drain


@dataclass(frozen=True, eq=False)
class BackwardRegion:
    """One or two products, drained along both axes.

    The drains are named for their parts in attention's backward pass: `dv` and `dk` run along i and
    over `group` heads, and `dq` along j. `dv` needs only the first product.
    """

    domain: Domain
    products: tuple[Product, ...]
    dv: Drain | None
    dk: Drain | None
    dq: Drain | None
    group: int
    amax: Store | None


@dataclass(frozen=True, eq=False)
class Map:
    """Pointwise work outside any region."""

    domain: Domain
    stores: tuple[Store, ...]


@dataclass(frozen=True, eq=False)
class Reduction:
    """Combines `term` along `over`: the domain's j, or an axis that steps through whole tiles."""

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


Work = ForwardRegion | BackwardRegion | Map | Reduction | Contraction


@dataclass(frozen=True, eq=False)
class FusedProgram:
    """Work in launch order. The node names and notes are for `explain`."""

    work: tuple[Work, ...]
    node_names: dict[Work, tuple[str, ...]]
    notes: tuple[str, ...]
