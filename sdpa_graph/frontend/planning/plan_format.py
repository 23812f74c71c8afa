"""cuDNN frontend's `serialize` and `deserialize`: a graph with its plan and compiled kernels."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

from sdpa_graph.frontend.arguments import as_flag, wrong_type
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.launching.execution import Execution
from sdpa_graph.frontend.launching.handles import get_stream
from sdpa_graph.frontend.planning import kernel_cache
from sdpa_graph.nodes.errors import GraphFormatError
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.serialization import read_graph, write_graph

_FORMAT, _VERSION = "sdpa_graph plan", 1

Serialized: TypeAlias = bytes | bytearray | Sequence[int]


class Serializing(Execution):
    def serialize(self, *, as_bytes: bool = False, include_kernels: bool = True) -> Serialized:
        """The graph and its selected plan, with the plan's kernels if it is meant for a GPU."""
        plan = self._selected_plan()
        has_kernels = as_flag(include_kernels, "include_kernels") and self._targeting.is_for_gpu()
        binaries = plan.compile() if has_kernels else ()
        document = {
            "format": _FORMAT,
            "version": _VERSION,
            "graph": write_graph(self._declared()),
            "is_fallback": plan.is_portable,
            "sm_count": self._targeting.processors,
            "kernels": kernel_cache.encode(binaries),
        }
        data = json.dumps(document).encode()
        return data if as_flag(as_bytes, "as_bytes") else list(data)

    def deserialize(self, *arguments: Any) -> None:
        """Takes `([handle,] data)`. Bytes from `serialize` are built at once, and JSON is not.

        The bytes hold machine code, so they must come from a source that you trust.
        """
        if len(arguments) not in (1, 2):
            raise TypeError(f"deserialize takes ([handle,] data), not {len(arguments)} arguments")
        handle, data = (None, *arguments)[-2:]
        if handle is not None:
            get_stream(handle)
        if isinstance(data, str):
            self._adopt(read_graph(data), handle)
            return
        document = _read_document(data)
        self._adopt(read_graph(document["graph"]), handle)
        self._binaries |= kernel_cache.decode(document["kernels"])
        processors = self._targeting.processors or document["sm_count"]
        self._targeting = replace(self._targeting, processors=processors)
        self.build([HeurMode.FALLBACK if document["is_fallback"] else HeurMode.A])

    def _adopt(self, graph: Graph, handle: int | None) -> None:
        if not self._tensors:
            self._start_from(graph)
        elif write_graph(graph) != write_graph(self._declared()):
            raise RuntimeError("the graph has declarations of its own: deserialize into a new one")
        if handle is not None:
            self._handle = handle


def _read_document(data: Any) -> dict[str, Any]:
    if not isinstance(data, bytes | bytearray | list | tuple):
        raise wrong_type("data", "what serialize() returned, or a string of JSON", data)
    document: Any = None
    with suppress(TypeError, ValueError, RecursionError):
        document = json.loads(bytes(data))
    match document:
        case {"format": name, "version": int(version)} if name == _FORMAT and version > _VERSION:
            raise GraphFormatError(
                f"the plan is of the newer version {version}: upgrade sdpa_graph"
            )
        case {"graph": str(), "is_fallback": bool(), "sm_count": int() | None, "kernels": list()}:
            return dict(document)
    raise GraphFormatError(
        "the bytes are not what serialize() returns in sdpa_graph; "
        "to bring a graph over from cuDNN frontend, pass the string repr(graph) instead"
    )
