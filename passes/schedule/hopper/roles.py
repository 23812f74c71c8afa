"""How a Hopper program's warps and registers are divided between consumers and producers."""

from dataclasses import replace
from typing import NamedTuple

from sdpa_graph.nodes.specs.feeds import Feed, Listed, Paged
from sdpa_graph.nodes.specs.hopper import ForwardFeeds, Roles

# A consumer's registers for indices, addresses and each row's numbers. The rest can hold tiles.
_SCALAR_REGISTERS = 32
# Of a processor. The warps of a warpgroup have one each.
_SCHEDULERS = 4
# TMA copies in a step that cost a warp's scheduler next to nothing.
_FEW_COPIES = 4


class LoopTraits(NamedTuple):
    """What is known of the consumers' loop before it has a tiling."""

    is_long: bool
    has_heavy_hooks: bool
    has_plain_scores: bool
    transposes_in_feed: bool  # if it can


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
    feeds: ForwardFeeds, consumers: int, needed_registers: int, loop: LoopTraits
) -> tuple[ForwardFeeds, Roles]:
    """Consumers lend only the registers that their tiles leave, since a smaller tile costs more."""
    if feeds.untransposed:
        return feeds, roles_of(consumers, warps=_SCHEDULERS)
    if feeds.find(Listed):
        is_lent = tile_registers(roles_of(consumers, is_lent=True)) >= needed_registers
        return feeds, roles_of(consumers, warps=_SCHEDULERS, is_lent=is_lent)
    paged = [(x, x.source) for x in feeds.find(Feed).values() if isinstance(x.source, Paged)]
    copies = sum(feed.blocks * x.boxes * (1 if x.is_banded else x.strips) for feed, x in paged)
    wanted = _producers_for(copies, len(paged), consumers, loop)
    if wanted <= 1:
        return feeds, roles_of(consumers)
    shared, producers = {}, 0
    for _, source in paged:
        count = min(max(wanted // len(paged), 1), source.boxes)
        shared[source] = replace(source, first_producer=producers, producers=count)
        producers += count
    return feeds.with_each(Paged, shared.__getitem__), roles_of(consumers, producers)


def _producers_for(copies: int, feeds: int, consumers: int, loop: LoopTraits) -> int:
    """A warp's copies delay the consumers that share its scheduler, so they are better spread.

    But each producer has code of its own, which takes the consumers' room in the instruction cache.
    A short loop has the least to spare, since it keeps leaving for its edges and its epilogue.
    """
    are_many = copies > 2 * _FEW_COPIES
    if not loop.is_long:
        return 2 if are_many else 1
    # With one feed of pages the loop is FP8's, which is the larger.
    is_lean = loop.has_plain_scores and not loop.has_heavy_hooks and consumers == feeds == 2
    if are_many and is_lean:
        return _SCHEDULERS
    return 2 if copies > _FEW_COPIES else feeds
