"""What `serialize` writes: a graph, the choice of its plan, and that plan's compiled kernels."""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from sdpa_graph.backends.store import Binary
from sdpa_graph.frontend.arguments import wrong_type
from sdpa_graph.frontend.enums import HeurMode
from sdpa_graph.frontend.planning import kernel_cache
from sdpa_graph.frontend.planning.compilation import Compilation
from sdpa_graph.nodes.errors import GraphFormatError
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.serialization import read_graph, write_graph

_FORMAT, _VERSION = "sdpa_graph plan", 1


@dataclass(frozen=True)
class StoredPlan:
    graph: Graph
    mode: HeurMode
    processors: int | None
    binaries: dict[str, Binary]


def write_plan(compilation: Compilation, include_kernels: bool) -> bytes:
    plan, targeting = compilation.plan, compilation.targeting
    binaries = plan.compile() if include_kernels and targeting.is_for_gpu() else ()
    document = {
        "format": _FORMAT,
        "version": _VERSION,
        "graph": write_graph(compilation.declared),
        "is_fallback": plan.is_portable,
        "sm_count": targeting.processors,
        "kernels": kernel_cache.encode(binaries),
    }
    return json.dumps(document).encode()


def read_plan(data: Any) -> StoredPlan:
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
        case {
            "graph": str(graph),
            "is_fallback": bool(is_fallback),
            "sm_count": int() | None as processors,
            "kernels": list(kernels),
        }:
            mode = HeurMode.FALLBACK if is_fallback else HeurMode.A
            return StoredPlan(read_graph(graph), mode, processors, kernel_cache.decode(kernels))
    raise GraphFormatError(
        "the bytes are not what serialize() returns in sdpa_graph; "
        "to bring a graph over from cuDNN frontend, pass the string repr(graph) instead"
    )
