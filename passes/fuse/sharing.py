"""Neighbouring pointwise kernels that do not wait for one another share a launch."""

from collections.abc import Iterable, Iterator

from sdpa_graph.nodes import provenance
from sdpa_graph.nodes.elements import Load
from sdpa_graph.nodes.regions import Map, SideBySide, Work
from sdpa_graph.nodes.values import walk

_MAX_MAPS = 4  # in a launch. Kernels compile in parallel, and a long one compiles slowly.


def shared_launches(works: Iterable[Work]) -> Iterator[tuple[Work, tuple[Work, ...]]]:
    """In the same order: each launch's work, and the pieces that it was made of."""
    maps: list[Map] = []
    for work in works:
        if not _can_join(work, maps):
            yield from _together(maps)
            maps = []
        if isinstance(work, Map) and not work.folds:
            maps.append(work)
        else:
            yield work, (work,)
    yield from _together(maps)


def _can_join(work: Work, maps: list[Map]) -> bool:
    if not isinstance(work, Map) or work.folds or len(maps) == _MAX_MAPS:
        return False
    written = {write.buffer for each in maps for write in each.stores}
    return written.isdisjoint(x.buffer for x in walk(work.stores) if isinstance(x, Load))


def _together(maps: list[Map]) -> Iterator[tuple[Work, tuple[Work, ...]]]:
    if len(maps) < 2:
        yield from ((work, (work,)) for work in maps)
        return
    shared = SideBySide(tuple(maps))
    if record := provenance.current():
        parts = [record.contents[work] for work in maps]
        record.contents[shared] = provenance.Contents(
            [x for part in parts for x in part.members],
            {x for part in parts for x in part.inlined},
            [x for part in parts for x in part.stored],
        )
    yield shared, shared.maps
