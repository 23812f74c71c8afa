"""A graph's declarations as JSON."""

from dataclasses import replace

from sdpa_graph.frontend.arguments import as_flag
from sdpa_graph.frontend.launching.signature import Signature
from sdpa_graph.frontend.planning.compilation import LifeCycle
from sdpa_graph.nodes.errors import GraphFormatError
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.passes.flatten import flatten
from sdpa_graph.serialization import read_graph, write_cudnn_dump, write_graph


class Saving(LifeCycle):
    def __repr__(self) -> str:
        """The graph in cuDNN frontend's JSON, as there."""
        return write_cudnn_dump(self._declared())

    def to_json(self, *, expanded: bool = False) -> str:
        """The declarations, which need not be valid, or the primitives of a graph that is.

        Target, back end and handle are not saved.
        """
        graph = self._expanded() if as_flag(expanded, "expanded") else self._declared()
        text = write_graph(graph)
        try:
            read_graph(text)
        except GraphFormatError as error:  # a limit or a cycle, better found now than on loading
            raise GraphFormatError(f"the saved graph could not be loaded again: {error}") from None
        return text

    def _expanded(self) -> Graph:
        self.validate()
        graph = self._inferred()
        # An unnamed tensor is bound by the name of its port, and the ports are about to go.
        tensors = list(graph.tensors)
        for slot in Signature(graph, self._views).slots:
            tensors[slot.position] = replace(slot.tensor, name=slot.name)
        return flatten(replace(graph, tensors=tuple(tensors)))
