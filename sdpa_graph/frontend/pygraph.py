"""The graph that users hold. Its methods come from one class for each job."""

import copy
import hashlib
from typing import Any, Self

from sdpa_graph.frontend.arguments import as_data_type, as_flag, as_name, wrong_type
from sdpa_graph.frontend.building.attention import AttentionMethods
from sdpa_graph.frontend.building.builder import NOT_SET, AnyDataType
from sdpa_graph.frontend.building.operations import OperationMethods
from sdpa_graph.frontend.building.pointwise import PointwiseMethods
from sdpa_graph.frontend.launching.handles import get_stream
from sdpa_graph.frontend.planning.device_properties import DeviceProperties
from sdpa_graph.frontend.planning.kernel_cache import KernelCache
from sdpa_graph.frontend.planning.plan_format import Serializing
from sdpa_graph.frontend.planning.targeting import Targeting
from sdpa_graph.frontend.saving import Saving
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.serialization import read_graph, write_graph


class PyGraph(AttentionMethods, PointwiseMethods, OperationMethods, Serializing, Saving):
    """A graph of tensors and nodes, to validate, explain, save, compile and run.

    A tensor with no type takes `intermediate_data_type` if it is virtual, else `io_data_type`.
    `target` names an architecture, and defaults to the GPU that is present. `backend` is "triton",
    "interpreter", "reference", or "auto" for the first with a GPU and the last without.
    """

    def __init__(
        self,
        name: str = "test_graph",
        io_data_type: AnyDataType = NOT_SET,
        intermediate_data_type: AnyDataType = NOT_SET,
        compute_data_type: AnyDataType = NOT_SET,
        handle: int | None = None,
        sm_count: int | None = None,
        sm_version: int | None = None,
        kernel_cache: KernelCache | None = None,
        device_property: DeviceProperties | None = None,
        is_dynamic_shape_enabled: bool = False,
        is_override_shape_enabled: bool = False,
        *,
        target: str | None = None,
        backend: str = "auto",
    ) -> None:
        # Any graph shares kernels among its shapes and takes overrides, so both always hold.
        as_flag(is_dynamic_shape_enabled, "is_dynamic_shape_enabled")
        as_flag(is_override_shape_enabled, "is_override_shape_enabled")
        if not isinstance(kernel_cache, KernelCache | None):
            raise wrong_type("kernel_cache", "from create_kernel_cache()", kernel_cache)
        self._binaries = (kernel_cache or KernelCache())._binaries
        if handle is not None:
            get_stream(handle)
        self._handle = handle
        self._targeting = Targeting.from_arguments(
            target, sm_version, sm_count, device_property, backend
        )
        empty = Graph(
            name=as_name(name),
            io_data_type=as_data_type(io_data_type, "io_data_type"),
            intermediate_data_type=as_data_type(intermediate_data_type, "intermediate_data_type"),
            compute_data_type=as_data_type(compute_data_type, "compute_data_type"),
            tensors=(),
            nodes=(),
        )
        self._start_from(empty)

    def __copy__(self) -> Self:
        """Two graphs that shared their declarations would run each other's stale plans."""
        return copy.deepcopy(self)

    def __getstate__(self) -> tuple[dict[str, Any], list[int]]:
        """Plans hold locks, code and addresses, so a copy builds its own."""
        unplanned = object.__new__(type(self))
        vars(unplanned).update(vars(self))
        unplanned._changed()
        kept = "_is_validated", "_selected_index", "_largest_workspace"
        built = [index for index, plan in enumerate(self._plans) if plan.executables]
        return vars(unplanned) | {name: getattr(self, name) for name in kept}, built

    def __setstate__(self, state: tuple[dict[str, Any], list[int]]) -> None:
        attributes, built = state
        vars(self).update(attributes)
        for index in built:
            self._plan_at(index).build()

    def key(self) -> int:
        """A 64-bit hash of the declarations and the target options, alike in every process."""
        text = f"{write_graph(self._declared())}{self._targeting}"
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8])


def from_json(
    text: str | bytes,
    *,
    target: str | None = None,
    backend: str = "auto",
    handle: int | None = None,
) -> PyGraph:
    """Loads what `to_json` saved, or raises GraphFormatError. It does not validate the graph."""
    graph = PyGraph(handle=handle, target=target, backend=backend)
    graph._start_from(read_graph(text))
    return graph
