"""Checks of lengths, starts and page ids."""

from typing import TypeAlias

import triton
import triton.language as tl

from sdpa_graph.backends.triton.kernels.portable.tiles import column, row
from sdpa_graph.backends.triton.kernels.state import Args
from sdpa_graph.nodes.specs.auxiliary import CheckSpec, ChecksSpec, ScanSpec

# One to take the largest of, then any to sum.
Terms: TypeAlias = tl.tuple
# The first step, which is mostly the only one, has an entry for each thread. Later ones have more.
_WIDER = tl.constexpr(4)


@triton.jit
def _step(
    args: Args, b: tl.tensor, h: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, K: "ScanSpec"
) -> Terms:
    terms = K.terms(args, b, h, row(first, WIDTH))
    return [term + tl.zeros([1, WIDTH], tl.int32) for term in terms]


@triton.jit
def _combined(left: Terms, right: Terms) -> Terms:
    both = (tl.maximum(left[0], right[0]),)
    for n in tl.static_range(1, len(left)):
        both = both + (left[n] + right[n],)  # type: ignore[assignment]
    return both


@triton.jit
def _reduced(terms: Terms) -> Terms:
    found = (tl.max(terms[0]),)
    for n in tl.static_range(1, len(terms)):
        found = found + (tl.sum(terms[n]),)  # type: ignore[assignment]
    return found


@triton.jit
def begin_scan(args: Args, b: tl.tensor, h: tl.tensor, K: "ChecksSpec") -> Terms:
    """The first step, whose loads wait for no other."""
    if K.scan is not None:
        return _step(args, b, h, K.scan.origin(args, b, h), K.scan.width, K.scan)
    else:
        return (0,)


@triton.jit
def _other_steps(args: Args, b: tl.tensor, h: tl.tensor, begun: Terms, K: "ScanSpec") -> Terms:
    WIDTH: tl.constexpr = _WIDER * K.width
    start, stop = K.span(args, b, h)
    start = tl.maximum(start, K.origin(args, b, h) + K.width)
    terms = [tl.zeros([1, WIDTH], term.dtype) for term in begun]
    for first in tl.range(start, stop, WIDTH, num_stages=1):
        terms = _combined(terms, _step(args, b, h, first, WIDTH, K))
    return _reduced(terms)


@triton.jit
def conclude(args: Args, b: tl.tensor, h: tl.tensor, begun: Terms, K: "ChecksSpec") -> Terms:
    """Reports any fault, and gives the reduced terms."""
    found = begun
    if K.scan is not None:
        found = _reduced(begun)
        if K.scan.count(args) > K.scan.width:
            found = _combined(found, _other_steps(args, b, h, begun, K.scan))
    if K.report is not None:
        if K.report.has_fault(args, b, h, found):
            K.report.send(args, b, h, found)
    return found


@triton.jit
def _sequences(program: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    if BLOCK > 1:
        return column(program * BLOCK, BLOCK)
    else:
        return program


@triton.jit
def check_kernel(args: Args, K: "CheckSpec") -> None:
    """The next kernel waits for the slowest program, so verdicts and tables have their own."""
    program = tl.program_id(0)
    K.clear(args, column(program * K.block_cleared, K.block_cleared))
    checking, busy = K.shares(args)
    if program < checking:
        b = _sequences(program, K.block_checked)
        conclude(args, b, 0, begin_scan(args, b, 0, K.checks), K.checks)
    elif program < busy:
        K.table(args, _sequences(program - checking, K.block_tabled))
