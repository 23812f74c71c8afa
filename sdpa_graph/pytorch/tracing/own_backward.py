"""Notices a `torch.autograd.Function` that is applied to a proxy, which no mode is told of.

Its `apply` asks whether each argument is a tensor, and then makes a node of the autograd graph.
Anything else that makes a node is an op, which is announced first.
"""

from sdpa_graph.backends.torch_private import autograd_node_count
from sdpa_graph.pytorch.tracing.errors import Place, user_place


class OwnBackward:
    """`place` is the user's line that applied one."""

    place: Place | None = None
    _question: tuple[int, Place | None] | None = None

    def ask(self) -> None:
        """Something wants the class of a value that has a gradient."""
        self.resolve()
        self._question = autograd_node_count(), user_place()

    def resolve(self) -> None:
        """Comes before each op, and at the mod's end."""
        if self._question is not None:
            count, place = self._question
            self._question = None
            if count != autograd_node_count():
                self.place = self.place or place
