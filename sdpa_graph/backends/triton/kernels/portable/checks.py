"""Checks of lengths, starts and page ids."""

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import column, row

# The first step, which is mostly the only one, has an entry for each thread. Later ones have more.
_WIDER = tl.constexpr(4)


@triton.jit
def _step(
    args: tl.tuple,
    b: tl.tensor,
    h: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    K: tl.constexpr,
) -> tl.tuple:
    terms = K.scan_terms(args, b, h, row(first, WIDTH))
    return [term + tl.zeros([1, WIDTH], tl.int32) for term in terms]


@triton.jit
def _combined(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    both = (tl.maximum(left[0], right[0]),)
    for n in tl.static_range(1, len(left)):
        both = both + (left[n] + right[n],)  # type: ignore[assignment]
    return both


@triton.jit
def _reduced(terms: tl.tuple) -> tl.tuple:
    found = (tl.max(terms[0]),)
    for n in tl.static_range(1, len(terms)):
        found = found + (tl.sum(terms[n]),)  # type: ignore[assignment]
    return found


@triton.jit
def begin_scan(args: tl.tuple, b: tl.tensor, h: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The first step, whose loads wait for no other."""
    if K.scans:
        return _step(args, b, h, K.scan_origin(args, b, h), K.scan_width, K)
    else:
        return (0,)


@triton.jit
def _other_steps(
    args: tl.tuple, b: tl.tensor, h: tl.tensor, begun: tl.tuple, K: tl.constexpr
) -> tl.tuple:
    WIDTH: tl.constexpr = _WIDER * K.scan_width
    start, stop = K.scan_span(args, b, h)
    start = tl.maximum(start, K.scan_origin(args, b, h) + K.scan_width)
    terms = [tl.zeros([1, WIDTH], term.dtype) for term in begun]
    for first in tl.range(start, stop, WIDTH, num_stages=1):
        terms = _combined(terms, _step(args, b, h, first, WIDTH, K))
    return _reduced(terms)


@triton.jit
def conclude(
    args: tl.tuple, b: tl.tensor, h: tl.tensor, begun: tl.tuple, K: tl.constexpr
) -> tl.tuple:
    """Reports any fault. Gives the largest of the first terms, and the sum of each other."""
    found = begun
    if K.scans:
        found = _reduced(begun)
        if K.scan_count(args) > K.scan_width:
            found = _combined(found, _other_steps(args, b, h, begun, K))
    if K.reports:
        if K.has_fault(args, b, h, found):
            K.report(args, b, h, found)
    return found


@triton.jit
def _sequences(program: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    if BLOCK > 1:
        return column(program * BLOCK, BLOCK)
    else:
        return program


@triton.jit
def check_kernel(args: tl.tuple, sizes: tl.tuple, K: tl.constexpr) -> None:
    """The next kernel waits for the slowest program, so verdicts and tables have their own."""
    program = tl.program_id(0)
    K.clear(args, column(program * K.block_i, K.block_i))
    if program < sizes.checking:
        b = _sequences(program, K.block_b)
        conclude(args, b, 0, begin_scan(args, b, 0, K), K)
    elif program < sizes.busy:
        K.table(args, _sequences(program - sizes.checking, K.block_table))
