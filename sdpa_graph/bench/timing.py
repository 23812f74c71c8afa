"""Times launches on the GPU."""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

# Each reading of a stopwatch runs the work and gives the milliseconds that one launch took.
Stopwatch = Callable[[], float]

# What `copy_stopwatch` reads and writes together, which is far more than any cache holds.
COPY_TRAFFIC_BYTES = 2**30

_READING_MILLISECONDS = 10.0
_MAX_REPLAYS = 200
_PROFILED_LAUNCHES = 5


def cuda_graph_stopwatch(launches: Sequence[Callable[[], object]]) -> Stopwatch:
    """The launches have run before, and replay one after another."""
    graph = _captured(launches)
    return _stopwatch(graph.replay, len(launches))


def copy_stopwatch(device: str) -> Stopwatch:
    source = torch.randint(256, (COPY_TRAFFIC_BYTES // 2,), dtype=torch.uint8, device=device)
    target = source.clone()
    return _stopwatch(lambda: target.copy_(source), 1)


def _stopwatch(work: Callable[[], object], launches: int) -> Stopwatch:
    once = _milliseconds(work, 0, 1)
    if once < _READING_MILLISECONDS:
        once = _milliseconds(work, 1, 1)  # the first also had to send the graph to the GPU
    count = min(max(round(_READING_MILLISECONDS / once), 1), _MAX_REPLAYS)
    # An untimed run keeps the GPU busy while the timed ones are queued. A long one has no need.
    return lambda: _milliseconds(work, int(count > 1), count) / launches


def gpu_milliseconds(launch: Callable[[], None], warmup: int, repeat: int) -> float:
    launch()
    return _milliseconds(_captured([launch]).replay, warmup, repeat)


def host_milliseconds(launch: Callable[[], None], warmup: int, repeat: int) -> float:
    """The mean by the host's clock, with the cost of each call included."""

    def finish(count: int) -> float:
        for _ in range(count):
            launch()
        torch.cuda.synchronize()
        return time.perf_counter()

    start = finish(warmup)
    return (finish(repeat) - start) * 1e3 / repeat


def _captured(launches: Sequence[Callable[[], object]]) -> torch.cuda.CUDAGraph:
    """Replaying a CUDA graph leaves the host's time out."""
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(capturing_stream()):
        # `torch.cuda.graph` would also empty the allocator's cache, which takes longer than a race.
        graph.capture_begin()
        try:
            for launch in launches:
                launch()
        finally:
            graph.capture_end()
    return graph


@cache
def capturing_stream() -> torch.cuda.Stream:
    """Autograd runs backward where forward ran, so such a forward pass belongs here too."""
    return torch.cuda.Stream()


def _milliseconds(work: Callable[[], object], untimed: int, timed: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(untimed):
        work()
    start.record()
    for _ in range(timed):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / timed


def interleaved_medians(stopwatches: Mapping[str, Stopwatch], rounds: int) -> dict[str, float]:
    """Entrants take turns, there and back and then from the next, as a card slows when it heats."""
    order = deque(stopwatches)
    readings: dict[str, list[float]] = {name: [] for name in order}
    for number in range(rounds):
        for name in order:
            readings[name].append(stopwatches[name]())
        order.reverse()
        order.rotate(-(number % 2))
    return {name: statistics.median(values) for name, values in readings.items()}


def stage_microseconds(launch: Callable[[], object], stages: Sequence[str]) -> dict[str, float]:
    """Each stage's median kernel time. Empty if the profiler sees no kernels."""
    launch()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(_PROFILED_LAUNCHES):
            launch()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() or () if event.device_type == DeviceType.CUDA]
    spans = [(event.time_range.start, event.time_range.end, event.name) for event in kernels]
    return medians_by_stage(added_times(spans), stages, _PROFILED_LAUNCHES)


def added_times(spans: Sequence[tuple[float, float, str]]) -> list[tuple[str, float]]:
    """From (start, end, name). A kernel may start early and wait for the last, which is free."""
    times, busy_until = [], -math.inf
    for start, end, name in sorted(spans):
        times.append((name, max(end - max(start, busy_until), 0.0)))
        busy_until = max(busy_until, end)
    return times


def medians_by_stage(
    kernels: Sequence[tuple[str, float]], stages: Sequence[str], launches: int
) -> dict[str, float]:
    """Stages can share a kernel, so they are told apart by order. Those of one name are summed.

    A trace that has lost or gained a kernel is reported under the kernels' own names.
    """
    if len(kernels) != len(stages) * launches:
        by_kernel = defaultdict(list)
        for name, duration in kernels:
            by_kernel[name].append(duration)
        return {name: statistics.median(durations) for name, durations in by_kernel.items()}
    totals = dict.fromkeys(stages, 0.0)
    for position, stage in enumerate(stages):
        totals[stage] += statistics.median(span for _, span in kernels[position :: len(stages)])
    return totals
