"""Plans."""

from itertools import combinations

from sdpa_graph.nodes.elements import Axis, Load, Scan, Slot, Store, Update
from sdpa_graph.nodes.plan import WORKSPACE_ALIGNMENT
from sdpa_graph.nodes.reports import MAILBOX
from sdpa_graph.nodes.sizes import as_traced
from sdpa_graph.nodes.specs.feeds import Feed, TensorMap, shared_bytes
from sdpa_graph.nodes.specs.hopper import Carry
from sdpa_graph.nodes.specs.spec import Hook, Spec
from sdpa_graph.nodes.tensor import span
from sdpa_graph.nodes.values import walk
from tests.passes.verifiers.elements import ill_formed
from tests.passes.verifiers.graphs import plain
from tests.passes.verifiers.regions import outputs_of

MAX_PROGRAMS = 2**31 - 1


def after_schedule(plan, fused, *_):
    """Each stage can be emitted and launched, and finds in memory what it reads."""
    for stage in plan.stages:
        yield from _unlaunchable(stage, plan.target)
        for name, hook, parameters in _hooks(stage.spec):
            where = f"hook {name!r} of stage {stage.name!r}"
            yield from (f"{where} {fault}" for fault in _unemittable(hook, parameters))
    yield from _out_of_order(plan, outputs_of(fused))
    yield from _overlaps(plan)


def _hooks(spec, path=""):
    for name, member in vars(spec).items():
        if isinstance(member, Hook):
            yield path + name, member, spec.signatures()[name]
        elif isinstance(member, Spec):
            yield from _hooks(member, f"{path}{name}.")


def _unemittable(hook, parameters):
    values = walk(hook.roots)
    yield from (f"is ill-formed: {fault}" for fault in ill_formed(values))
    for value in values:
        if isinstance(value, Axis | Slot) and value.name.partition("[")[0] not in parameters:
            yield f"mentions {value.name!r}, which is no parameter"
        if isinstance(value, Scan):
            yield "has a scan, which only a skeleton can make"
    if hook.interior is not None and "EDGE" not in parameters:
        yield "has an interior, and is not told of edges"


def _unlaunchable(stage, target):
    if not 0 < (programs := as_traced(stage.programs)) <= MAX_PROGRAMS:
        yield f"stage {stage.name!r} has {programs} programs"
    if (size := shared_bytes(stage.spec)) > target.shared_memory:
        yield f"stage {stage.name!r} takes {size} bytes of shared memory"
    for name, tensor_map in stage.tensor_maps.items():
        if not _suits_tma(tensor_map):
            yield f"TMA refuses the map {name!r} of stage {stage.name!r}"


def _suits_tma(tensor_map):
    """The limits of cuTensorMapEncodeTiled."""
    shape, box, itemsize = plain(tensor_map.shape), tensor_map.box, tensor_map.buffer.dtype.itemsize
    *outer, inner = (stride * itemsize for stride in plain(tensor_map.strides))
    row_bytes = box[-1] * itemsize
    return (
        len(shape) == len(box) == len(outer) + 1 <= 5
        and all(0 < size <= 2**32 for size in shape)
        and all(0 < size <= 256 for size in box)
        and inner == itemsize
        and all(0 <= stride < 2**40 and stride % 16 == 0 for stride in outer)
        and row_bytes % 16 == 0
        and tensor_map.swizzle_bytes in (0, 32, 64, 128)
    )


def _out_of_order(plan, outputs):
    positions, written = {buffer.position for buffer in outputs}, set()
    for stage in plan.stages:
        feeds = stage.spec.find(Feed).values()
        fed = {x.buffer for feed in feeds for x in feed.find(TensorMap).values()}
        # What a stage carries, it reads only after writing.
        carries = (x for x in stage.spec.find(Carry).values() if x.write)
        written |= {write.buffer for x in carries for write in x.write.stores}
        for buffer in fed | {x.buffer for x in stage.accesses if isinstance(x, Load)}:
            if buffer not in written and (buffer.position is None or buffer.position in positions):
                yield f"stage {stage.name!r} reads {buffer.name!r}, which no earlier stage writes"
        stores = [x for x in stage.accesses if isinstance(x, Store)]
        for buffer in (x.buffer for x in stores if x.update is not Update.SET):
            if buffer not in written and _bytes(buffer):
                yield f"stage {stage.name!r} adds to {buffer.name!r}, which no earlier stage clears"
        # A map that feeds nothing takes a result out.
        leaving = {x.buffer for x in stage.tensor_maps.values()} - fed
        for buffer in leaving | {x.buffer for x in stores}:
            if buffer.position not in (None, MAILBOX.position, *positions):
                yield f"stage {stage.name!r} writes {buffer.name!r}, which is no output"
            written.add(buffer)
    yield from (f"no stage writes {buffer.name!r}" for buffer in outputs - written)


def _bytes(buffer):
    return span(plain(buffer.shape), plain(buffer.strides)) * buffer.dtype.itemsize


def _overlaps(plan):
    users = {buffer: [] for buffer in plan.workspace_offsets}
    for number, stage in enumerate(plan.stages):
        for buffer in users.keys() & stage.buffers:
            users[buffer].append(number)
    starts = {buffer: as_traced(offset) for buffer, offset in plan.workspace_offsets.items()}
    ends = {buffer: start + _bytes(buffer) for buffer, start in starts.items()}
    yield from (f"{x.name!r} is misaligned" for x in starts if starts[x] % WORKSPACE_ALIGNMENT)
    for a, b in combinations(users, 2):
        are_live = users[a][0] <= users[b][-1] and users[b][0] <= users[a][-1]
        if are_live and starts[a] < ends[b] and starts[b] < ends[a]:
            yield f"{a.name!r} and {b.name!r} overlap in workspace, and are in use together"
