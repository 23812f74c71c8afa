"""Stages that prepare a region's operands in workspace, padded to whole tiles."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from sdpa_graph.nodes.dtypes import FLOAT, INT32
from sdpa_graph.nodes.elements import Axis, Buffer, Fold, Update, load, scratch, store
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.plan import Stage
from sdpa_graph.nodes.regions import Domain
from sdpa_graph.nodes.values import (
    TRUE,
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
from sdpa_graph.passes.schedule.auxiliary.generic import map_stage
from sdpa_graph.passes.schedule.auxiliary.workspace_rows import PackedRows
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.tile_sizes import feature_block, tile_count, whole_rows
from sdpa_graph.passes.simplify.groups import in_groups
from sdpa_graph.passes.simplify.identities import simplify

# Gives the row of the source that goes to each place.
RowOrder = Callable[[Value], Value]
# A program that converts what it transposes holds its tiles in fp32, and so takes few rows.
_CONVERTED_ROWS = 32


def natural_order(i: Value) -> Value:
    return i


def takes_arithmetic(operand: Value, d: Axis) -> bool:
    return any(
        isinstance(x, Pointwise) and x.op not in (Op.CAST, Op.SELECT)
        for x in walk([operand])
        if x.dtype.is_float and d in x.axes
    )


@dataclass
class Staging:
    """One pass over the rows of `row`, for each group of heads, that fills several buffers."""

    domain: Domain
    row: Axis
    block: int
    order: RowOrder = natural_order
    group: int = 1
    packing: PackedRows | None = None
    end: Value | None = None  # of the rows that later stages read
    _stores: list[Value] = field(default_factory=list)
    _features: dict[Axis, None] = field(default_factory=dict)
    _converts: bool = False

    @property
    def _i(self) -> Axis:
        """Fills its tiles exactly, so it needs no mask and its size never reaches a kernel."""
        return Axis("i", Constant(tile_count(self.row, self.block) * self.block, INT32))

    @property
    def _heads(self) -> tuple[int, int]:
        return 1 if self.packing else self.domain.b.size, self.domain.h.size // self.group

    @property
    def rows(self) -> int:
        """How many a buffer has for each head."""
        return self.packing.capacity if self.packing else self._i.size

    @property
    def sequence(self) -> Value:
        """The batch index in a buffer."""
        return ZERO if self.packing else self.domain.b

    def place(self, row: Value) -> Value:
        """Where a row of the sequence at hand lies in a buffer."""
        return self.packing.start + row if self.packing else row

    def holds(self, row: Value) -> Value:
        end = self.packing.count if self.packing else self.end
        return TRUE if end is None else row < end

    def _read(self, value: Value, features: Iterable[Axis] = ()) -> Value:
        """`value` at the source row of each place. In this stage, h counts groups."""
        folded = [fold.over for fold in walk([value]) if isinstance(fold, Fold)]
        self._features |= dict.fromkeys([*features, *folded])
        h = self.domain.h
        guarded = Guards({self.row: self.block}).guarded(value)
        groups = in_groups(guarded, h, self.group, h)
        return substitute(guarded, {self.row: self.order(self._i), **groups})

    def _live(self, value: Value) -> Value:
        return Guards({self.row: self.block}).within(value, [self.row], 0)

    def _fill(self, buffer: Buffer, at: tuple[Value, ...], value: Value) -> None:
        at = self.sequence, self.domain.h, *at
        self._stores.append(store(buffer, at, value, mask=self.holds(self._i)))

    def vectors(self, values: list[Value], name: str = "rows") -> Buffer:
        """One fp32 number a row for each value, as (batch, head, value, place)."""
        buffer = scratch(name, FLOAT, (*self._heads, len(values), self.rows))
        for n, value in enumerate(values):
            at = constant(n), self.place(self._i)
            self._fill(buffer, at, self._read(self._live(value)))
        return buffer

    def zeros(self, name: str, value: Constant, d: Axis) -> Buffer:
        buffer = scratch(name, value.dtype, (*self._heads, self.rows, d.size))
        self._features[d] = None
        self._fill(buffer, (self.place(self._i), d), value)
        return buffer

    def copy(self, operand: Value, d: Axis) -> Value:
        """For later stages: the same elements, read from dense rows."""
        buffer = scratch("operand", operand.dtype, (*self._heads, self.rows, d.size))
        self._fill(buffer, (self.place(self._i), d), self._read(operand, [d]))
        at = self.sequence, self.domain.h // self.group, self.place(self.row), d
        return simplify(load(buffer, at, self.holds(self.row)))

    def transposed(self, name: str, operand: Value, d: Axis, tile: int) -> Buffer:
        """Whole [feature, row] tiles: FP8 wgmma needs the summed axis to be contiguous."""
        i = self._i
        self._converts |= takes_arithmetic(operand, d)
        buffer = scratch(name, operand.dtype, (*self._heads, self.rows // tile, d.size, tile))
        self._fill(buffer, (self.place(i) // tile, d, i % tile), self._read(operand, [d]))
        return buffer

    def amax(self, name: str, value: Value, pooled: int = 1) -> Value:
        """For later stages: the largest magnitude of `value` in each `pooled` heads of this one."""
        b, h = self.domain.b, self.domain.h
        buffer = scratch(name, FLOAT, (b.size, self._heads[1] // pooled))
        live = self._live(value)
        self._stores.append(
            store(buffer, (b, h // pooled), cast(self._read(live), FLOAT), Update.AMAX)
        )
        return load(buffer, (b, h // (self.group * pooled)))

    def stages(self, name: str) -> list[Stage]:
        if not self._stores:
            return []
        widest = max(self._features, key=lambda d: d.size, default=Axis("d", constant(1)))
        groups = Axis("h", Parameter("h_size", self._heads[1], INT32))
        columns = dict.fromkeys([widest, *self._features], feature_block(widest))
        domain = Domain(self.domain.b, groups, self._i, widest)
        rows = _CONVERTED_ROWS if self._converts else self.block
        blocks = {self._i: whole_rows(widest, rows), **columns}
        stage = map_stage(name, domain, self._stores, blocks)
        starts = [self.packing.stage] if self.packing else []
        return [
            *starts,
            replace(stage, loads_first=self._converts),
        ]
