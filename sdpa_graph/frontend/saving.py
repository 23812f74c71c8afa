"""A graph's declarations as JSON."""

from sdpa_graph.frontend.lifecycle import LifeCycle
from sdpa_graph.serialization import write_cudnn_dump, write_graph


class Saving(LifeCycle):
    def __repr__(self) -> str:
        """The graph in cuDNN frontend's JSON, as there."""
        return write_cudnn_dump(self._declared())

    def to_json(self) -> str:
        """The declarations, which need not be valid. Target, back end and handle are not saved."""
        return write_graph(self._declared())
