"""Checks of lengths, starts and page ids."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import column, row


@triton.jit
def scan(args: tl.tuple, b: tl.tensor, h: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The largest of the first terms, and the sum of each of the others."""
    found = (0,)
    if K.scans:
        start, stop = K.scan_span(args, b, h)
        partial = (tl.zeros([1, K.scan_width], tl.int64),) * K.scans
        for first in range(start, stop, K.scan_width):
            terms = K.scan_terms(args, b, h, row(first, K.scan_width))
            grown = (tl.maximum(partial[0], terms[0]),)
            for n in tl.static_range(1, K.scans):
                grown = grown + (partial[n] + terms[n],)  # type: ignore[assignment]
            partial = grown
        found = (tl.max(partial[0]),)
        for n in tl.static_range(1, K.scans):
            found = found + (tl.sum(partial[n]),)  # type: ignore[assignment]
    return found


@triton.jit
def check_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    program = tl.program_id(0)
    K.clear(args, column(program * K.block_i, K.block_i))
    if program < sizes.checking:
        found = scan(args, program, 0, K)
        if K.block_b > 1:
            K.finish(args, column(program * K.block_b, K.block_b), found)
        else:
            K.finish(args, program, found)
