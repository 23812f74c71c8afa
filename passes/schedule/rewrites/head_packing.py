"""For decoding: the few queries of a head group share a tile, so its keys are read only once."""

import math
from dataclasses import replace

from sdpa_graph.nodes.elements import Slot, Store, Update, runtime_axis
from sdpa_graph.nodes.regions import ForwardRegion
from sdpa_graph.nodes.values import Value, walk
from sdpa_graph.passes.schedule.tile_sizes import FEW_QUERIES
from sdpa_graph.passes.simplify.groups import heads_sharing, in_groups
from sdpa_graph.passes.simplify.identities import simplify


def packable_heads(region: ForwardRegion) -> int:
    """How many heads' queries can share their tiles."""
    h = region.domain.h
    if region.domain.i.size > FEW_QUERIES:
        return 1
    # An amax has one address for a whole tile.
    amaxes = (write for write in region.accumulation.stores if write.update is Update.AMAX)
    shared = [
        *(product.columns for product in region.products),
        region.accumulation.operand,
        region.accumulation.operand_factor,
        *(simplify(index) for write in amaxes for index in write.indices),
    ]
    return math.gcd(*(heads_sharing(value, h) for value in shared))


def packed(region: ForwardRegion, group: int) -> ForwardRegion:
    """The same work, with row `i * group + n` for query i of a group's nth head."""
    h, i = region.domain.h, region.domain.i
    groups, rows = runtime_axis("h", h.size // group), runtime_axis("i", i.size * group)
    domain = replace(region.domain, h=groups, i=rows)

    def moved_slot(slot: Slot) -> Slot:
        return Slot(slot.name, slot.type, tuple(rows if a is i else a for a in slot.varies_along))

    def moved(value: Value) -> Value:
        value = simplify(value)
        slots: dict[Value, Value] = {x: moved_slot(x) for x in walk([value]) if isinstance(x, Slot)}
        axes: dict[Value, Value] = {h: groups * group + rows % group, i: rows // group}
        return simplify(value, slots | axes | in_groups(value, h, group, groups))

    products = tuple(
        replace(
            each, result=moved_slot(each.result), rows=moved(each.rows), columns=moved(each.columns)
        )
        for each in region.products
    )
    accumulation = replace(
        region.accumulation,
        result=moved_slot(region.accumulation.result),
        weight=moved(region.accumulation.weight),
        operand=moved(region.accumulation.operand),
        operand_factor=moved(region.accumulation.operand_factor),
        stores=tuple(x for x in map(moved, region.accumulation.stores) if isinstance(x, Store)),
    )
    softmax = region.softmax and replace(
        region.softmax, score=moved(region.softmax.score), domain=domain
    )
    return ForwardRegion(domain, products, softmax, accumulation)
