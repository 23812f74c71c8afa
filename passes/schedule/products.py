"""How the portable kernels hold features: whole if they fit in a tile, and else in slices."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from sdpa_graph.nodes.elements import Axis
from sdpa_graph.nodes.plan import Setting
from sdpa_graph.nodes.regions import Domain, Drain, Product
from sdpa_graph.passes.schedule.hooks import Hooks
from sdpa_graph.passes.schedule.tile_sizes import feature_block, tile_count


def flop(domain: Domain, matmuls: Iterable[Product | Drain]) -> int:
    features = sum(matmul.feature.size for matmul in matmuls)
    return 2 * domain.b.size * domain.h.size * domain.i.size * domain.j.size * features


@dataclass(frozen=True)
class Features:
    """A program loops over a product's slices, and takes one slice of each drain."""

    products: Sequence[Product]
    drains: Sequence[Drain]
    max_width: int

    def width(self, d: Axis) -> int:
        return min(feature_block(d), self.max_width)

    @property
    def slices(self) -> int:
        """How many programs share the features of the drains."""
        return max((tile_count(each.feature, self.max_width) for each in self.drains), default=1)

    @property
    def blocks(self) -> dict[Axis, int]:
        """How far along each axis the slices reach."""
        matmuls: list[Product | Drain] = [*self.products, *self.drains]
        return {
            d: self.width(d) * max(self.slices, tile_count(d, self.max_width))
            for d in (matmul.feature for matmul in matmuls)
        }

    def add_hooks(self, hooks: Hooks, domain: Domain) -> dict[str, Setting]:
        """Those that load the products' operands. An absent product has no steps."""
        settings: dict[str, Setting] = {"dp_steps": 0}
        for product in self.products:
            name, d = product.result.name, product.feature
            hooks.add(f"{name}_rows", "b h i d", hooks.within(product.rows, [domain.i, d], 0))
            hooks.add(f"{name}_columns", "b h j d", hooks.within(product.columns, [domain.j, d], 0))
            settings[f"{name}_width"] = self.width(d)
            settings[f"{name}_steps"] = tile_count(d, self.max_width)
        return settings
