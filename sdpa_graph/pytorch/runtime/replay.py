"""Repeats a function's allocations and launches, without the Python that chose them.

The function must leave a tensor to its graphs once it gives it to one to write, and a view that it
takes of an input must start where that does. What it does may depend on the tensors' metadata and
on which of them are one, and on no more unless it calls `forbid_replay`.
"""

from collections.abc import Callable, Hashable, Sequence

import torch

from sdpa_graph.backends.torch_interop import allocator
from sdpa_graph.pytorch.calls.call import Call, Tensors
from sdpa_graph.pytorch.runtime.cache import LAUNCH_LOG, LAUNCHES, Launched, LaunchLog, key_of
from sdpa_graph.pytorch.runtime.likenesses import likenesses_of
from sdpa_graph.pytorch.runtime.planning import stream_of

Replay = Callable[[Sequence[int]], Tensors]  # of the addresses of a call's tensors

_ALIGNMENT = 512  # as torch's allocator has


def replayed(function: Callable[..., Tensors], call: Call, *settings: Hashable) -> Tensors:
    """`function(call, *settings)`, which is replayed from the second time on if it can be."""
    facts = [function, settings, call.options, call.integers]
    facts.append(torch.are_deterministic_algorithms_enabled())
    key, addresses = key_of(call.tensors, facts)
    if key is None or is_logged():
        return function(call, *settings)
    key = key, *aliases(addresses)
    replay: Replay | None = LAUNCHES.get(key)
    if replay is not None:
        return replay(addresses)
    if key in LAUNCHES:
        return function(call, *settings)
    results, replay = with_replay(function, call, *settings)
    LAUNCHES.add(key, replay)
    return results


def with_replay(
    function: Callable[..., Tensors], call: Call, *settings: object
) -> tuple[Tensors, Replay | None]:
    """`function(call, *settings)`, and what repeats it if it did nothing but launch."""
    token = LAUNCH_LOG.set(log := LaunchLog())
    try:
        results = function(call, *settings)
    finally:
        LAUNCH_LOG.reset(token)
    is_replayable = log.is_replayable and _only_launches(call.tensors, log.launches, results)
    return results, replay_of(call.tensors, log.launches, results) if is_replayable else None


def aliases(addresses: list[int]) -> list[int]:
    """Tells which tensors are one."""
    return [*map(addresses.index, addresses)]


def is_logged() -> bool:
    """A log does not see what a replay launches, so none may run meanwhile."""
    return LAUNCH_LOG.get() is not None


def forbid_replay() -> None:
    """For code that reads what a tensor holds."""
    if (log := LAUNCH_LOG.get()) is not None:
        log.is_replayable = False


def replay_of(inputs: Tensors, launches: Sequence[Launched], results: Tensors) -> Replay:
    """All that is neither an input nor a result lies in one buffer, after the workspace."""
    by_name = {name: place for place, name in enumerate(inputs)}
    by_address = {x.data_ptr(): place for place, x in enumerate(inputs.values())}
    scratch = len(inputs) + len(results)
    scratch_bytes = max(launch.executable.workspace_bytes for launch, _ in launches)
    # By storage: which of a replay's addresses it is found from, and what that is this time.
    origins = {
        _storage(x): (place, x.data_ptr()) for place, x in enumerate(results.values(), len(inputs))
    }

    def locate(name: str, x: torch.Tensor) -> tuple[int, int]:
        nonlocal scratch_bytes
        if inputs.get(name) is x:  # first, since a tensor that is given twice may later be two
            return by_name[name], 0
        if (address := x.data_ptr()) in by_address:
            return by_address[address], 0
        if (storage := _storage(x)) not in origins:
            scratch_bytes += -scratch_bytes % _ALIGNMENT
            origins[storage] = scratch, storage - scratch_bytes
            scratch_bytes += x.untyped_storage().nbytes()
        place, origin = origins[storage]
        return place, address - origin

    steps = []
    for launch, tensors in launches:
        used = zip(launch.positions, tensors.items(), strict=True)
        steps.append((launch, [(at, *locate(*named)) for at, named in used if at >= 0]))
    likenesses, device = likenesses_of(results), launches[0].launch.call.device
    scratch_shape = (scratch_bytes,) if scratch_bytes else None

    def replay(addresses: Sequence[int]) -> Tensors:
        allocate, stream = allocator(device), stream_of(device)
        found: Tensors = {}
        for name, shape, stride, dtype, within in likenesses:
            found[name] = within(allocate, found) if within else allocate(shape, stride, dtype)
        # Freed on return, which is safe: torch reuses memory in the order of its stream.
        buffer = allocate(scratch_shape, (1,), torch.uint8) if scratch_shape else None
        workspace = 0 if buffer is None else buffer.data_ptr()
        starts = [*addresses, *map(torch.Tensor.data_ptr, found.values()), workspace]
        for launch, places in steps:
            located = {at: starts[place] + offset for at, place, offset in places}
            launch.run(located, workspace, stream)
        return found

    return replay


def _only_launches(inputs: Tensors, launches: Sequence[Launched], results: Tensors) -> bool:
    """Or else it has copied an input, or filled a tensor itself."""
    given = {x.data_ptr() for x in inputs.values()}
    written: set[int] = set()
    for launch, tensors in launches:
        used = zip(launch.positions, tensors.values(), strict=True)
        own = {at: _storage(x) for at, x in used if at >= 0 and x.data_ptr() not in given}
        written.update(storage for at, storage in own.items() if at in launch.outputs)
        if not written.issuperset(own.values()):
            return False
    are_new = written.isdisjoint(map(_storage, inputs.values()))
    return are_new and bool(launches) and written.issuperset(map(_storage, results.values()))


def _storage(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()
