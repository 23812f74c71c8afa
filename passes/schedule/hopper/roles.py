"""How a Hopper program's warps and registers are divided between consumers and producers."""

from dataclasses import replace

from sdpa_graph.nodes.specs.feeds import Feed, Listed, Paged
from sdpa_graph.nodes.specs.hopper import ForwardFeeds, Roles

# A consumer's registers for indices, addresses and each row's numbers. The rest can hold tiles.
_SCALAR_REGISTERS = 32
# Of a processor. The warps of a warpgroup have one each.
_SCHEDULERS = 4
# TMA copies that one warp may issue in a step, or for each 128 keys of a longer one.
_FEW_COPIES = 8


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
    feeds: ForwardFeeds, consumers: int, needed_registers: int
) -> tuple[ForwardFeeds, Roles]:
    """Consumers lend only the registers that their tiles leave, since a smaller tile costs more.

    Each instruction of a producer delays the consumers that share its scheduler, and with them the
    step. So the many copies of small pages are spread over all the schedulers.
    """
    if feeds.find(Listed):
        is_lent = tile_registers(roles_of(consumers, is_lent=True)) >= needed_registers
        return feeds, roles_of(consumers, warps=_SCHEDULERS, is_lent=is_lent)
    paged = [(x, x.source) for x in feeds.find(Feed).values() if isinstance(x.source, Paged)]
    few = _FEW_COPIES * max(feeds.s.columns.memory.shape[1] // 128, 1)
    if sum(_copies(feed, source) for feed, source in paged) <= few:
        return feeds, roles_of(consumers)
    shared, producers = {}, 0
    for feed, source in paged:
        count = min(_SCHEDULERS // len(paged), feed.memory.shape[1] // source.map.box[-2])
        shared[source] = replace(source, first_producer=producers, producers=count)
        producers += count
    return feeds.with_each(Paged, shared.__getitem__), roles_of(consumers, producers)


def _copies(feed: Feed, source: Paged) -> int:
    *_, rows, columns = source.map.box
    return feed.slot_bytes // (rows * columns * feed.memory.dtype.itemsize)
