"""All that the warm path asks of a public way to attend."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from sdpa_graph.pytorch import signatures
from sdpa_graph.pytorch.calls.call import Call, Tensors
from sdpa_graph.pytorch.calls.shapes import Form
from sdpa_graph.pytorch.ops import autograd, dispatch, launches
from sdpa_graph.pytorch.runtime.replay import Replay
from sdpa_graph.pytorch.signatures import Arguments


class Route:
    """How a call is bound, checked and run. This is that of `attention`, which others override."""

    event = dispatch.FORWARD  # for the profiler
    facts: Hashable = None  # all that the methods but `attend` depend on, besides the arguments
    sees_aliases = False  # whether its replay depends on which of the tensors are one

    def bind(self, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
        return signatures.bind(signatures.attention, args, kwargs)

    def check(self, call: Call) -> None:
        """Whatever `prepare` does not."""

    def attend(self, call: Call) -> tuple[torch.Tensor, torch.Tensor | None]:
        """O, and the log-sum-exp at least if the call returns it. It takes any call."""
        return dispatch.attend(call)

    def first_forward(
        self, call: Call, for_backward: bool, form: Form
    ) -> tuple[Tensors, Replay | None] | None:
        """Its results in that form, and what repeats it. None leaves the call to `attend`."""
        if not launches.is_one_launch(call):
            return None
        wanted = autograd.wanted_by(call) if for_backward else ()
        replay = launches.prepared_forward(call, for_backward, form, wanted)
        return replay([x.data_ptr() for x in call.tensors.values()]), replay

    def backward(self, call: Call, wanted: Sequence[str]) -> Tensors:
        """Of `first_forward` and its replays."""
        return dispatch.backward(call, wanted)
