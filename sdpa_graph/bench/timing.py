"""Times launches on the GPU."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

# Each reading of a stopwatch runs the work and gives the milliseconds that one launch took.
Stopwatch = Callable[[], float]

_READING_MILLISECONDS = 15.0
_MIN_REPLAYS, _MAX_REPLAYS = 3, 200
_PROFILED_LAUNCHES = 7


def cuda_graph_stopwatch(launch: Callable[[], None]) -> Stopwatch:
    graph = _captured(launch)

    def replay(count: int) -> float:
        # An untimed replay keeps the GPU busy while the timed ones are queued.
        return _replayed_milliseconds(graph, 1, count)

    count = min(max(round(_READING_MILLISECONDS / replay(1)), _MIN_REPLAYS), _MAX_REPLAYS)
    return lambda: replay(count)


def gpu_milliseconds(launch: Callable[[], None], warmup: int, repeat: int) -> float:
    return _replayed_milliseconds(_captured(launch), warmup, repeat)


def host_milliseconds(launch: Callable[[], None], warmup: int, repeat: int) -> float:
    """The mean by the host's clock, with the cost of each call included."""

    def finish(count: int) -> float:
        for _ in range(count):
            launch()
        torch.cuda.synchronize()
        return time.perf_counter()

    start = finish(warmup)
    return (finish(repeat) - start) * 1e3 / repeat


def _captured(launch: Callable[[], None]) -> torch.cuda.CUDAGraph:
    """Replaying a CUDA graph leaves the host's time out."""
    launch()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    return graph


def _replayed_milliseconds(graph: torch.cuda.CUDAGraph, untimed: int, timed: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(untimed):
        graph.replay()
    start.record()
    for _ in range(timed):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / timed


def interleaved_medians(stopwatches: Mapping[str, Stopwatch], rounds: int) -> dict[str, float]:
    """Entrants take turns, in alternating order, because a card slows as it heats."""
    order = list(stopwatches)
    readings: dict[str, list[float]] = {name: [] for name in order}
    for _ in range(rounds):
        for name in order:
            readings[name].append(stopwatches[name]())
        order.reverse()
    return {name: statistics.median(values) for name, values in readings.items()}


def stage_microseconds(launch: Callable[[], None], stages: Sequence[str]) -> dict[str, float]:
    """Each stage's median kernel time. Empty if the profiler sees no kernels."""
    launch()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_LAUNCHES):
            launch()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() or () if event.device_type == DeviceType.CUDA]
    kernels.sort(key=lambda event: event.time_range.start)
    durations = [(event.name, float(event.time_range.elapsed_us())) for event in kernels]
    return medians_by_stage(durations, stages, _PROFILED_LAUNCHES)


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
