"""Stages that prepare a region's operands in workspace, padded to whole tiles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Buffer, Fold, Update, load, scratch, store
from sdpa_graph.nodes.ops import Op
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Domain
from sdpa_graph.nodes.values import (
    ZERO,
    Constant,
    Parameter,
    Pointwise,
    Value,
    cast,
    constant,
    substitute,
    walk,
)
from sdpa_graph.passes.schedule.generic import map_stage
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.tile_sizes import feature_block, tile_count

# Gives the row of the source that goes to each place.
RowOrder = Callable[[Value], Value]


def natural_order(i: Value) -> Value:
    return i


def accumulator_order(i: Value) -> Value:
    """In this order, an fp32 accumulator cast to FP8 is a valid wgmma operand with no shuffle."""
    return i // 16 * 16 + i // 2 % 2 * 8 + i // 4 % 4 * 2 + i % 2


def paired_order(i: Value) -> Value:
    """Rows r and r + 8, which one thread holds, lie side by side."""
    return i // 16 * 16 + i % 2 * 8 + i // 2 % 8


def heads_sharing(operand: Value, h: Axis) -> int:
    """How many neighbouring heads read the same operand."""
    if h not in operand.axes:
        return h.size
    for value in walk([operand]):
        match value:
            case Pointwise(op=Op.FLOORDIV, args=(index, Constant(number=group))) if index is h:
                if h not in substitute(operand, {value: ZERO}).axes:
                    return int(group)
    return 1


@dataclass
class Staging:
    """One pass over the rows of `row`, for each group of heads, that fills several buffers."""

    region: Domain
    row: Axis
    block: int
    order: RowOrder = natural_order
    group: int = 1
    _stores: list[Value] = field(default_factory=list)
    _features: dict[Axis, None] = field(default_factory=dict)

    @property
    def _i(self) -> Axis:
        """Fills its tiles exactly, so it needs no mask and its size never reaches a kernel."""
        return Axis("i", constant(tile_count(self.row, self.block) * self.block))

    @property
    def _heads(self) -> tuple[int, int]:
        return self.region.b.size, self.region.h.size // self.group

    def _read(self, value: Value, features: Iterable[Axis] = ()) -> Value:
        """`value` at the source row of each place. In this stage, h counts groups."""
        folded = [fold.over for fold in walk([value]) if isinstance(fold, Fold)]
        self._features |= dict.fromkeys([*features, *folded])
        h = self.region.h
        guarded = Hooks({self.row: self.block}).guarded(value)
        return substitute(guarded, {self.row: self.order(self._i), h // self.group: h})

    def _live(self, value: Value) -> Value:
        return Hooks({self.row: self.block}).within(value, [self.row], 0)

    def vectors(self, values: list[Value]) -> Buffer:
        """One fp32 number a row for each value, as (batch, head, value, row)."""
        buffer = scratch("rows", FLOAT, (*self._heads, len(values), self._i.size))
        for n, value in enumerate(values):
            at = self.region.b, self.region.h, constant(n), self.order(self._i)
            self._stores.append(store(buffer, at, self._read(self._live(value))))
        return buffer

    def zeros(self, name: str, value: Constant, d: Axis) -> Buffer:
        buffer = scratch(name, value.dtype, (*self._heads, self._i.size, d.size))
        self._features[d] = None
        self._stores.append(store(buffer, (self.region.b, self.region.h, self._i, d), value))
        return buffer

    def transposed(self, name: str, operand: Value, d: Axis, tile: int) -> Buffer:
        """Whole [feature, row] tiles: FP8 wgmma needs the summed axis to be contiguous."""
        i = self._i
        buffer = scratch(name, operand.dtype, (*self._heads, i.size // tile, d.size, tile))
        at = self.region.b, self.region.h, i // tile, d, i % tile
        self._stores.append(store(buffer, at, self._read(operand, [d])))
        return buffer

    def amax(self, name: str, value: Value) -> Value:
        """For later stages: the largest magnitude of `value` in the head at hand."""
        b, h = self.region.b, self.region.h
        buffer = scratch(name, FLOAT, self._heads)
        live = self._live(value)
        self._stores.append(store(buffer, (b, h), cast(self._read(live), FLOAT), Update.AMAX))
        return load(buffer, (b, h // self.group))

    def stages(self, name: str) -> list[Stage]:
        if not self._stores:
            return []
        widest = max(self._features, key=lambda d: d.size, default=Axis("d", constant(1)))
        groups = Axis("h", Parameter("h_size", self._heads[1], INT32))
        columns = dict.fromkeys([widest, *self._features], feature_block(widest))
        domain = Domain(self.region.b, groups, self._i, widest)
        return [map_stage(name, domain, self._stores, {self._i: self.block, **columns})]
