"""Checks of lengths, starts and page ids."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import column, row


@triton.jit
def begin_scan(args: tl.tuple, b: tl.tensor, h: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The first step, which is mostly the only one. Its loads wait for no other."""
    if K.scans:
        terms = K.scan_terms(args, b, h, row(K.scan_origin(args, b, h), K.scan_width))
        return [term + tl.zeros([1, K.scan_width], tl.int32) for term in terms]
    else:
        return (0,)


@triton.jit
def _other_steps(
    args: tl.tuple, b: tl.tensor, h: tl.tensor, partial: tl.tuple, K: tl.constexpr
) -> tl.tuple:
    start, stop = K.scan_span(args, b, h)
    start = tl.maximum(start, K.scan_origin(args, b, h) + K.scan_width)
    for first in tl.range(start, stop, K.scan_width, num_stages=1):
        terms = K.scan_terms(args, b, h, row(first, K.scan_width))
        grown = (tl.maximum(partial[0], terms[0]),)
        for n in tl.static_range(1, K.scans):
            grown = grown + (partial[n] + terms[n],)  # type: ignore[assignment]
        partial = grown
    return partial


@triton.jit
def conclude(
    args: tl.tuple, b: tl.tensor, h: tl.tensor, partial: tl.tuple, K: tl.constexpr
) -> tl.tuple:
    """Reports any fault. Gives the largest of the first terms, and the sum of each other."""
    found = partial
    if K.scans:
        if K.scan_count(args) > K.scan_width:
            partial = _other_steps(args, b, h, partial, K)
        found = (tl.max(partial[0]),)
        for n in tl.static_range(1, K.scans):
            found = found + (tl.sum(partial[n]),)
    if K.reports:
        if K.has_fault(args, b, h, found):
            K.report(args, b, h, found)
    return found


@triton.jit
def _sequences(program: tl.tensor, K: tl.constexpr) -> tl.tensor:
    if K.block_b > 1:
        return column(program * K.block_b, K.block_b)
    else:
        return program


@triton.jit
def check_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    """The next kernel waits for the slowest program, so verdicts and tables have their own."""
    program = tl.program_id(0)
    K.clear(args, column(program * K.block_i, K.block_i))
    if program < sizes.checking:
        found = conclude(args, program, 0, begin_scan(args, program, 0, K), K)
        K.finish(args, _sequences(program, K), found)
    elif program < 2 * sizes.checking:
        K.table(args, _sequences(program - sizes.checking, K))
