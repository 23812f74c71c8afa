"""One forward and one backward under block scaling, on real tensors."""

from collections.abc import Sequence

from sdpa_graph.pytorch.calls.call import SAVED_RESULTS, SHIFTS, Call, Tensors
from sdpa_graph.pytorch.calls.options import EXTRA_KEYS
from sdpa_graph.pytorch.fp8 import quantisers
from sdpa_graph.pytorch.fp8.block import visibility
from sdpa_graph.pytorch.fp8.ranks import Ranks, in_step
from sdpa_graph.pytorch.ops import dispatch, launches


def forward(call: Call, for_backward: bool, ranks: Ranks = None) -> Tensors:
    """O and what else `result_names` lists. For a backward in 8 bits, the operands follow."""
    shown = call.with_tensors(visibility.shown_rows(call, ranks))
    if ranks is None:
        operands = quantisers.quantised_operands(shown)
        results = launches.forward(call.with_tensors(operands), for_backward)
    else:
        from sdpa_graph.pytorch.fp8.block import shards

        with in_step(ranks):
            operands = shards.quantised_operands(shown, ranks.ring)
        results = ranks.forward(call.with_tensors(operands))
    return results | operands if for_backward else results


def backward(call: Call, wanted: Sequence[str], ranks: Ranks = None) -> Tensors:
    """The call has the results of `forward` in place of its own operands, and their gradients."""
    if ranks is None:
        gradient = quantisers.quantised_gradient(_with_shown_queries(call, ranks))
        return launches.backward(_for_node(call, gradient), wanted)
    from sdpa_graph.pytorch.fp8.block import shards

    ranks.agree_on_backward(call, wanted, {})
    with in_step(ranks):
        gradient = shards.quantised_gradient(_with_shown_queries(call, ranks), ranks.ring)
    return ranks.backward(_for_node(call, gradient), wanted)


def wide_backward(call: Call, wanted: Sequence[str], ranks: Ranks = None) -> Tensors:
    """In the operands' own type. It repeats forward in that, whose weights were not these."""
    if ranks is not None:
        ranks.agree_on_backward(call, wanted, {})
        call = call.without(*SHIFTS)
    runner = dispatch if ranks is None else ranks
    results = runner.forward(call.without(*SAVED_RESULTS, "d_o", "d_lse"))
    return runner.backward(call.with_tensors(results), wanted)


def _with_shown_queries(call: Call, ranks: Ranks) -> Call:
    """A query that sees no key has a sum of 0, which tells as much, unless it has a sink."""
    if call.tensors.keys().isdisjoint(EXTRA_KEYS):
        return call
    return call.with_tensors(visibility.shown_queries(call, ranks))


def _for_node(call: Call, gradient: Tensors) -> Call:
    """It reads no log-sum-exp, and the rows' sums only beside the gradient of that."""
    unread = ("lse", "lse_residual", *(() if "d_lse" in call.tensors else ("score_sum_exp",)))
    return call.with_tensors(gradient).without(*unread)
