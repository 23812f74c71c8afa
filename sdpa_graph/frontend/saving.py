"""A graph's declarations as JSON."""

from sdpa_graph.frontend.lifecycle import LifeCycle
from sdpa_graph.serialization import write_graph


class Saving(LifeCycle):
    def __repr__(self) -> str:
        counts = f"{len(self._nodes)} nodes, {len(self._tensors)} tensors"
        return f"<pygraph {self._header.name!r}: {counts}>"

    def to_json(self) -> str:
        """The declarations, which need not be valid. Target, back end and handle are not saved."""
        return write_graph(self._declared())
