"""Fused work."""

from collections import Counter

from sdpa_graph.nodes import regions
from sdpa_graph.nodes.elements import Load, Slot, Store, slot
from sdpa_graph.nodes.values import walk
from tests.passes.verifiers.elements import ill_formed


def after_fuse(fused, program, *_):
    """Each expression stays within its scope, and each buffer is written once and then read."""
    written, read = Counter(), set()
    for number, work in enumerate(fused.work, 1):
        name, scopes = f"work {number}, a {type(work).__name__},", [*_scopes(work)]
        for part, roots, axes, slots in scopes:
            strays = {axis for root in roots for axis in root.axes} - {*axes}
            strays |= {x for x in walk(roots) if isinstance(x, Slot)} - {*slots}
            for stray in sorted(x.name for x in strays):
                yield f"{name} has {stray!r} in its {part}"

        values = walk(root for _, roots, _, _ in scopes for root in roots)
        yield from (f"in {name} {fault}" for fault in ill_formed(values))
        loaded = {x.buffer for x in values if isinstance(x, Load)}
        for buffer in loaded - written.keys():
            if buffer.position is None or buffer.position in program.outputs:
                yield f"{name} reads {buffer.name!r} before it is written"
        read |= loaded
        if not isinstance(work, regions.Filling):  # which writes only the rows of no sequence
            written.update(x.buffer for x in values if isinstance(x, Store))
        if work not in fused.node_names:
            yield f"{name} does not name its nodes"

    for buffer, count in written.items():
        if count > 1:
            yield f"{buffer.name!r} is written {count} times"
        if buffer.position is None and buffer not in read:
            yield f"{buffer.name!r} is written and never read"
        if buffer.position is not None and buffer.position not in program.outputs:
            yield f"{buffer.name!r} is written, and is no output"
    for position in program.outputs.keys() - {buffer.position for buffer in written}:
        yield f"output {program.tensors[position].name!r} is never written"


def outputs_of(fused):
    """The buffers of the graph's tensors that it writes."""
    roots = (root for work in fused.work for _, roots, _, _ in _scopes(work) for root in roots)
    return {x.buffer for x in roots if isinstance(x, Store) and x.buffer.position is not None}


def _scopes(work):
    """(what it is, its expressions, the axes that they may vary along, the slots they may read)."""
    if isinstance(work, regions.Screening):
        yield "checks", [work.code, work.word, *work.verdict, *work.table], [work.b], []
        return
    if isinstance(work, regions.SideBySide):
        yield from (scope for each in work.maps for scope in _scopes(each))
        return
    if isinstance(work, regions.Filling):
        yield from (("stores", [x], [at.b, at.h, at.i, at.j], []) for x, at in work.stores.items())
        return

    heads, i, j = (work.domain.b, work.domain.h), work.domain.i, work.domain.j
    tile = *heads, i, j
    products = (
        [work.product] if isinstance(work, regions.Contraction) else getattr(work, "products", ())
    )
    results = [product.result for product in products]
    for product in products:
        yield "product's rows", [product.rows], [*heads, i, product.feature], []
        yield "product's columns", [product.columns], [*heads, j, product.feature], []

    def accumulation(each, kept, summed, in_loop=(), afterwards=()):
        yield "weights", [each.weight], tile, [*results, *in_loop]
        yield "operand", [each.operand], [*heads, summed, each.feature], []
        yield "epilogue", each.stores, [*heads, kept, each.feature], [each.result, *afterwards]

    match work:
        case regions.ForwardRegion(softmax=None):
            yield from accumulation(work.accumulation, i, j)
        case regions.ForwardRegion(softmax=softmax):
            yield "scores", [softmax.score], tile, results
            statistics = softmax.row_max, softmax.total, softmax.weight_max, softmax.unit
            yield from accumulation(work.accumulation, i, j, [softmax.e], statistics)
        case regions.BackwardRegion():
            sums = [work.row_sum.result] if work.row_sum else []
            for name, each in work.accumulations.items():
                yield from accumulation(each, *((i, j, (), sums) if name == "dq" else (j, i)))
            if work.row_sum:
                yield "row sum's terms", [work.row_sum.term], tile, results
                yield "row sum's condition", [work.row_sum.is_needed], heads, []
                yield "row sum's epilogue", work.row_sum.stores, [*heads, i], sums
            yield "amax", [] if work.amax is None else [work.amax], tile, results
        case regions.Sweep():
            kept = (i,) if work.folds else (i, j)
            yield "terms", [work.term, *work.scatters], tile, results
            yield "epilogue", work.stores, [*heads, *kept], [slot("acc", *kept)]
        case regions.Reduction():
            yield "terms", [work.term], [*tile, work.over], []
            yield "epilogue", work.stores, {*tile} - {work.over}, [work.result]
        case regions.Contraction() | regions.Map():
            yield "stores", work.stores, tile, results
