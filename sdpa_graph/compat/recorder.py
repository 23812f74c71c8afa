"""Adds nodes for the `Graph` wrapper, and remembers what its user may call their tensors."""

import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from sdpa_graph.frontend.building.attention import AttentionMethods
from sdpa_graph.frontend.building.block_scales import BlockScaleMethods
from sdpa_graph.frontend.building.operations import OperationMethods
from sdpa_graph.frontend.building.pointwise import PointwiseMethods
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.frontend.launching.signature import Signature
from sdpa_graph.frontend.pygraph import PyGraph, builder_of, executor_of

NODE_METHODS = frozenset(
    name
    for methods in (AttentionMethods, BlockScaleMethods, OperationMethods, PointwiseMethods)
    for name in vars(methods)
    if not name.startswith("_")
)

# Scripts spell results as cuDNN does. A lone result is OUT_0 unless its method is listed.
_LONE_RESULTS = {"matmul": "C"} | dict.fromkeys(("reduction", "reshape", "transpose", "slice"), "Y")
_LONE_RESULTS |= {"block_scale_dequantize": "Y"}
_AMAXES = {f"amax_{x}": f"Amax_{x}" for x in ("dQ", "dK", "dV", "dP")}
_AMAXES |= {"amax_s": "Amax_S", "amax_o": "Amax_O"}


def is_array(value: object) -> bool:
    return hasattr(value, "__dlpack__")


class Recorder:
    """A label is `<node>::<port>` or `<node>::<position>`, and then `::<k>` for a tuple's item."""

    def __init__(self, graph: PyGraph) -> None:
        self.graph = graph
        self._operands: dict[str, GraphTensor] = {}
        self._results: dict[str, GraphTensor] = {}
        self._usual_labels: dict[GraphTensor, str] = {}
        self._arrays: dict[int, tuple[Callable[[], object], GraphTensor]] = {}
        self._calls: Counter[str] = Counter()
        self._node_names: set[str] = set()

    @property
    def signature(self) -> Signature:
        return executor_of(self.graph).signature

    def add_node(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        add = getattr(self.graph, method)
        signature = inspect.signature(add)
        given = signature.bind(*args, **kwargs).arguments
        node = given.get("name") or f"{method}.{self._calls[method]}"
        if node in self._node_names:
            raise ValueError(f"the graph already has a node named {node!r}: pass another name")
        arguments = {keyword: self._declared(value) for keyword, value in given.items()}
        results = add(**arguments | {"name": node})

        self._calls[method] += 1
        self._node_names.add(node)
        for position, keyword in enumerate(signature.parameters):
            for port in (keyword, position):
                self._label_operand(f"{node}::{port}", arguments.get(keyword))
        for position, result in enumerate(results if isinstance(results, list) else [results]):
            if result is not None:
                self._label_result(node, method, position, result)
        return results

    def find(self, key: object, *, is_result: bool = False) -> GraphTensor | None:
        """By label, name, uid, array or identity. `is_result` decides what `<node>::0` means."""
        signature = self.signature
        if isinstance(key, GraphTensor):
            return key if builder_of(self.graph).owns(key) else None
        if isinstance(key, str):
            for labels in (self._results, self._operands) if is_result else (self._operands,):
                if key in labels:
                    return labels[key]
            slot = signature.by_name.get(key)
            return slot.view if slot else self._results.get(key)
        if isinstance(key, int):
            return next((slot.view for slot in signature.slots if slot.tensor.uid == key), None)
        return self._tensor_of(key)

    def label(self, tensor: GraphTensor) -> str | None:
        return self._usual_labels.get(tensor)

    def _declared(self, value: Any) -> Any:
        """`value`, with a tensor of the graph in place of each array in it."""
        if is_array(value):
            tensor = self._tensor_of(value)
            if tensor is None:
                tensor = self.graph.tensor_like(value)
                self._arrays[id(value)] = _reference(value), tensor
            return tensor
        if isinstance(value, tuple | list):
            return tuple(map(self._declared, value))
        if isinstance(value, Mapping):
            return {self._declared(key): self._declared(item) for key, item in value.items()}
        return value

    def _tensor_of(self, array: object) -> GraphTensor | None:
        if id(array) not in self._arrays:
            return None
        original, tensor = self._arrays[id(array)]
        return tensor if original() is array else None  # a dead array's id is soon another's

    def _label_operand(self, label: str, value: object) -> None:
        if isinstance(value, GraphTensor):
            self._operands[label] = value
            self._usual_labels.setdefault(value, label)
        elif isinstance(value, tuple):
            for position, item in enumerate(value):
                self._label_operand(f"{label}::{position}", item)

    def _label_result(self, node: str, method: str, position: int, result: GraphTensor) -> None:
        port = result.get_name().rpartition("::")[2]
        usual = _LONE_RESULTS.get(method, "OUT_0") if port == "output" else _AMAXES.get(port, port)
        self._usual_labels[result] = f"{node}::{usual}"
        self._results |= {f"{node}::{alias}": result for alias in (usual, port, position)}


def _reference(array: object) -> Callable[[], object]:
    """Weak if it can be, so that a cached graph does not keep its sample tensors' memory."""
    try:
        return weakref.ref(array)
    except TypeError:
        return lambda: array
