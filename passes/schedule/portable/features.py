"""How the portable kernels hold features: whole if they fit in a tile, and else in slices."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.op_table import Op
from sdpa_graph.nodes.regions import Accumulation, Domain, Product
from sdpa_graph.nodes.specs.portable import ProductSpec
from sdpa_graph.nodes.specs.spec import AnyHook, Hook
from sdpa_graph.nodes.values import TRUE, Parameter, Pointwise, Value
from sdpa_graph.passes.schedule.guards import Guards
from sdpa_graph.passes.schedule.tile_sizes import feature_block, tile_count
from sdpa_graph.passes.simplify.identities import simplify

# An fp32 product rounds by its slices, and backward must find the very scores that forward did.
_FP32_STEP = 64


@dataclass(frozen=True)
class Features:
    """A program loops over a product's slices, and takes one slice of each accumulation."""

    products: Sequence[Product]
    accumulations: Sequence[Accumulation]
    max_width: int

    def width(self, d: Axis) -> int:
        return min(feature_block(d), self.max_width)

    @property
    def slices(self) -> int:
        """How many programs share the features of the accumulations."""
        return max(
            (tile_count(each.feature, self.max_width) for each in self.accumulations), default=1
        )

    def _step(self, product: Product) -> int:
        limit = _FP32_STEP if product.rows.dtype is FLOAT else self.max_width
        return min(feature_block(product.feature), limit)

    @property
    def blocks(self) -> dict[Axis, int]:
        """How far along each axis the slices reach."""
        reach = {
            each.feature: self.width(each.feature) * self.slices for each in self.accumulations
        }
        for product in self.products:
            d, step = product.feature, self._step(product)
            reach[d] = max(reach.get(d, 0), step * tile_count(d, step))
        return reach

    def specs(
        self, guards: Guards, domain: Domain, streamed: Axis, end: Value | None = None
    ) -> tuple[ProductSpec, ProductSpec | None]:
        """Of S, and of dP if there is one."""
        s, *others = (
            ProductSpec(
                width=self._step(x),
                steps=tile_count(x.feature, self._step(x)),
                rows=loading(guards, x.rows, (domain.i, x.feature), streamed),
                columns=loading(guards, x.columns, (domain.j, x.feature), streamed, end),
            )
            for x in self.products
        )
        return s, others[0] if others else None


def loading(
    guards: Guards,
    operand: Value,
    axes: tuple[Axis, Axis],
    streamed: Axis,
    end: Value | None = None,
) -> AnyHook:
    """A hook that loads a tile of `axes`. The interior stays within `streamed` and `end`."""
    tile = guards.within(operand, axes, 0)
    # Where the operand is broadcast along that axis, its guard is what makes it a whole tile.
    live = tile if end is None else simplify(tile, {streamed < end: TRUE})
    is_whole = streamed in simplify(live, {streamed.in_range: TRUE}).axes
    return Hook(tile, interior=live, inside=[streamed]) if is_whole else Hook(tile, interior=tile)


def live_rows(operand: Value, row: Axis) -> Value | None:
    """How many rows an operand has before its zeros, if that is a number of the launch."""
    match operand:
        case Pointwise(op=Op.SELECT, args=(Pointwise(op=Op.LT, args=(x, Parameter() as end)), *_)):
            return end if x is row else None
    return None
