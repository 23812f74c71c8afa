"""A second stream that holds some of the GPU's processors, as an overlapped collective does."""

from collections.abc import Callable
from typing import TypeVar

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from sdpa_graph.bench.rows.problem import Row

Done = TypeVar("Done")

# Every entrant meets the same wait: about 60% of a call that runs at 600 TFLOP/s.
_HELD_FLOP_A_MILLISECOND = 1e12
_HEAD_START_NANOSECONDS = 3000
_WARPS = 32  # which leaves no room on the processor for a tile of attention


@triton.jit  # type: ignore[untyped-decorator]
def _spin(nanoseconds: tl.int64) -> None:
    now = globaltimer()
    end = now + nanoseconds
    while now < end:
        now = globaltimer()


def lost_milliseconds(row: Row) -> float:
    """What the held processors explain, if the work were spread evenly over the others."""
    share = row.busy_processors / torch.cuda.get_device_properties().multi_processor_count
    return float(share * row.flop / _HELD_FLOP_A_MILLISECOND)


def beside_another_stream(row: Row, work: Callable[[], Done]) -> Callable[[], Done]:
    other, nanoseconds = torch.cuda.Stream(), int(1e6 * row.flop / _HELD_FLOP_A_MILLISECOND)

    def both() -> Done:
        own = torch.cuda.current_stream()
        other.wait_stream(own)
        with torch.cuda.stream(other):
            _spin[(row.busy_processors,)](nanoseconds, num_warps=_WARPS)
        _spin[(1,)](_HEAD_START_NANOSECONDS)
        done = work()
        own.wait_stream(other)
        return done

    return both
