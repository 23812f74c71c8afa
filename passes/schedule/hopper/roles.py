"""How a Hopper program's warps and registers are divided between consumers and producers."""

from dataclasses import replace

from sdpa_graph.nodes.specs.feeds import Feed, Listed, Paged
from sdpa_graph.nodes.specs.hopper import ForwardFeeds, Roles

# A consumer's registers for indices, addresses and each row's numbers. The rest can hold tiles.
_SCALAR_REGISTERS = 32
_WARPGROUP_WARPS = 4
# Each has code of its own, and more would crowd the consumers out of the instruction cache.
_MOST_PRODUCERS = 2
# TMA copies of pages that one warp may issue in a step. A short loop misses that cache more often.
_FEW_COPIES, _FEW_IN_SHORT_LOOP = 4, 8


def roles_of(consumers: int, producers: int = 1, warps: int = 1, is_lent: bool = False) -> Roles:
    """Each producer has so many `warps`. Two consumers can lend them registers."""
    consumer, producer = (160, 32) if consumers == 3 else (232, 40) if is_lent else (240, 24)
    return Roles(
        consumers=consumers,
        producers=producers,
        warps=(4,) * (consumers - 1) + (warps,) * producers,
        registers=(consumer,) * (consumers - 1) + (producer,) * producers,
    )


def tile_registers(roles: Roles) -> int:
    return roles.registers[0] - _SCALAR_REGISTERS


def with_producers(
    feeds: ForwardFeeds, consumers: int, needed_registers: int, is_long: bool
) -> tuple[ForwardFeeds, Roles]:
    """Consumers lend only the registers that their tiles leave, since a smaller tile costs more.

    A warp's copies wait for one another, and delay the consumers that share its scheduler. So two
    warps share the many copies of small pages.
    """
    if feeds.find(Listed):
        is_lent = tile_registers(roles_of(consumers, is_lent=True)) >= needed_registers
        return feeds, roles_of(consumers, warps=_WARPGROUP_WARPS, is_lent=is_lent)
    paged = [(x, x.source) for x in feeds.find(Feed).values() if isinstance(x.source, Paged)]
    copies = sum(feed.blocks * x.boxes * (1 if x.is_banded else x.strips) for feed, x in paged)
    if copies <= (_FEW_COPIES if is_long else _FEW_IN_SHORT_LOOP):
        return feeds, roles_of(consumers)
    shared, producers = {}, 0
    for _, source in paged:
        count = min(max(_MOST_PRODUCERS // len(paged), 1), source.boxes)
        shared[source] = replace(source, first_producer=producers, producers=count)
        producers += count
    return feeds.with_each(Paged, shared.__getitem__), roles_of(consumers, producers)
