"""The time of each stage, from the profiler. It slows every launch after it, so it comes last."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

_LAUNCHES = 5


def stage_microseconds(run: Callable[[], object], stages: Sequence[str]) -> dict[str, float]:
    """Empty if the profiler sees no kernels."""
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(_LAUNCHES):
            run()
        torch.cuda.synchronize()
    kernels = [event for event in profiler.events() or () if event.device_type == DeviceType.CUDA]
    spans = [(event.time_range.start, event.time_range.end, event.name) for event in kernels]
    return medians_by_stage(added_times(spans), stages, _LAUNCHES)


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

    A trace that has other kernels than the stages gives each kernel's mean under its own name.
    """
    totals: dict[str, float] = defaultdict(float)
    if len(kernels) == len(stages) * launches:
        for at, stage in enumerate(stages):
            totals[stage] += statistics.median(span for _, span in kernels[at :: len(stages)])
    else:
        for name, span in kernels:
            totals[name] += span / launches
    return dict(totals)
