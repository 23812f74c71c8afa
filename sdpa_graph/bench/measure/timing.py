"""Times launches on the GPU."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from typing import Generic, TypeVar

import torch

Done = TypeVar("Done")
# Each reading of a stopwatch runs the work and gives the milliseconds that it took.
Stopwatch = Callable[[], float]

# What `large_copy` reads and writes together, which is far more than any cache holds.
COPY_TRAFFIC_BYTES = 2**30

_READING_MILLISECONDS = 10.0
_MOST_REPLAYS = 200


@cache
def capturing_stream() -> torch.cuda.Stream:
    """Autograd runs backward where forward ran, so such a forward pass belongs here too."""
    return torch.cuda.Stream()


class Captured(Generic[Done]):
    """Work that has run before, as a CUDA graph. Replaying that leaves the host's time out."""

    def __init__(self, work: Callable[[], Done]) -> None:
        self._work = work  # which owns buffers that the graph uses
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(capturing_stream()):
            # `torch.cuda.graph` would also empty the allocator's cache, which is slow.
            self._graph.capture_begin()
            try:
                self._done = work()
            finally:
                self._graph.capture_end()

    def __call__(self) -> Done:
        self._graph.replay()
        return self._done


def large_copy(device: str) -> Callable[[], object]:
    source = torch.randint(256, (COPY_TRAFFIC_BYTES // 2,), dtype=torch.uint8, device=device)
    target = source.clone()
    return lambda: target.copy_(source)


def stopwatch(work: Callable[[], object]) -> Stopwatch:
    once = gpu_milliseconds(work, 0, 1)
    if once < _READING_MILLISECONDS:
        once = gpu_milliseconds(work, 1, 1)  # the first may have waited for the GPU
    count = min(max(round(_READING_MILLISECONDS / once), 1), _MOST_REPLAYS)
    # An untimed run keeps the GPU busy while the timed ones are queued. A long one has no need.
    return lambda: gpu_milliseconds(work, int(count > 1), count)


def gpu_milliseconds(work: Callable[[], object], untimed: int, timed: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(untimed):
        work()
    start.record()
    for _ in range(timed):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / timed


def host_milliseconds(work: Callable[[], object], untimed: int, timed: int) -> float:
    """The mean by the host's clock, with the cost of each call included."""

    def finish(count: int) -> float:
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        return time.perf_counter()

    start = finish(untimed)
    return (finish(timed) - start) * 1e3 / timed


def interleaved_medians(stopwatches: Mapping[str, Stopwatch], rounds: int) -> dict[str, float]:
    """The order goes there and back, and then starts from the next, as a card slows when hot."""
    order = deque(stopwatches)
    readings: dict[str, list[float]] = {name: [] for name in order}
    for number in range(rounds):
        for name in order:
            readings[name].append(stopwatches[name]())
        order.reverse()
        order.rotate(-(number % 2))
    return {name: statistics.median(values) for name, values in readings.items()}
