"""Ring attention for one call, forward and backward, once the ranks have agreed on it."""

import operator
from collections.abc import Mapping, Sequence
from functools import reduce

import torch.distributed as dist
from torch import Tensor

from sdpa_graph.backends.mailbox import postponed
from sdpa_graph.pytorch.calls.call import Call, Tensors
from sdpa_graph.pytorch.distributed import steps
from sdpa_graph.pytorch.distributed.agreement import agreeing
from sdpa_graph.pytorch.distributed.ring import Ring
from sdpa_graph.pytorch.runtime.storage import refuse_freed


class RingAttention:
    """A GPU's report is not raised on the way, where it would leave the other ranks waiting."""

    def __init__(self, ring: Ring, number: int, validities: Sequence[Tensor]) -> None:
        self.ring, self._number = ring, number
        self._validity = reduce(operator.mul, validities) if validities else None

    @property
    def group(self) -> dist.ProcessGroup:
        return self.ring.group

    def forward(self, call: Call) -> Tensors:
        """Like `dispatch.forward`, on every rank together."""
        with postponed():
            return self._all_marked(steps.forward(call, self.ring))

    def agree_on_backward(
        self, call: Call, wanted: Sequence[str], facts: Mapping[str, object]
    ) -> None:
        """Comes before anything of backward is sent."""
        with agreeing(self.ring, "backward", call.tensors["q"]) as agreement:
            own = {"its forward": f"call {self._number}", "what needs a gradient": wanted}
            agreement.describe({**own, **facts})
            refuse_freed(call.tensors)

    def backward(self, call: Call, wanted: Sequence[str]) -> Tensors:
        """Like `dispatch.backward`, on every rank together. An amax is the largest of this rank's.

        "d_q", "d_k" and "d_v" are complete, in the options' dtype. Other gradients are this
        rank's terms.
        """
        with postponed():
            return self._all_marked(steps.backward(call, wanted, self.ring))

    def agreed_backward(self, call: Call, wanted: Sequence[str]) -> Tensors:
        self.agree_on_backward(call, wanted, {})
        return self.backward(call, wanted)

    def marked(self, result: Tensor) -> Tensor:
        """Makes it NaN, in place, if the GPU found the call's lengths or replicas to be wrong."""
        return result if self._validity is None else result.mul_(self._validity)

    def _all_marked(self, results: Tensors) -> Tensors:
        return {name: self.marked(x) for name, x in results.items()}
