"""An attention node in the terms that cuDNN's rules use."""

import math
from collections.abc import Callable, Container, Iterable

from sdpa_graph.nodes.attention import (
    COLUMNS,
    HEADS,
    PAGE_TABLES,
    AttentionNode,
    Sdpa,
    is_scale_port,
)
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import DiagonalAlignment
from sdpa_graph.passes.validate.node_view import NodeView

_MAIN_PORTS = ("q", "k", "v", "o", "o_f16", "O", "dO", "stats", "dQ", "dK", "dV")
# cuDNN calls a node ragged by these alone, but in the FP8 backward by any main port.
_RAGGED_PORTS = ("q", "k", "v", "o", "O")


class Facts:
    """The methods give the culprits as text for a message, which is empty if there are none."""

    def __init__(self, view: NodeView, node: AttentionNode) -> None:
        self.graph, self.node, self.ports = view.graph, node, view.ports
        _, self.h_q, self.s_q, self.s_kv = node.score_shape(view.dims)
        self.h_k, self.h_v = view.dims["k"][HEADS], view.dims["v"][HEADS]
        self.d = view.dims["q"][COLUMNS], view.dims["v"][COLUMNS]
        self.left, self.right = node.left_bound, node.right_bound
        self.max_keys = node.paged_attention_max_seq_len_kv
        self.engine = node.implementation.name if isinstance(node, Sdpa) else "AUTO"
        self.is_padded = node.use_padding_mask
        self.is_paged = any(map(node.is_paged, PAGE_TABLES))
        self.is_bottom_right = (
            self.right is not None and node.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT
        )
        self.has_lengths = all(self.given(f"seq_len_{x}", f"cu_seq_len_{x}") for x in ("q", "kv"))

    def given(self, *options: str) -> str:
        """Those of these ports and fields that are in use."""
        return _listing(option for option in options if self._is_given(option))

    def ragged(self, ports: Container[str] = _RAGGED_PORTS) -> str:
        return _listing(port for port, x in self.ports.items() if port in ports and x.is_ragged)

    def any_ragged(self) -> str:
        return self.ragged(_MAIN_PORTS)

    def strided(self, ports: Iterable[str] = _MAIN_PORTS) -> str:
        strides = {port: self.ports[port].stride for port in ports if port in self.ports}
        return _listing(
            f"{port} has stride {stride}" for port, stride in strides.items() if stride[-1:] != (1,)
        )

    def typed(self, ports: Iterable[str], culprits: Callable[[DataType], bool]) -> str:
        types = {port: self.ports[port].data_type for port in ports if port in self.ports}
        return _listing(
            f"{port} is {dtype.name}"
            for port, dtype in types.items()
            if dtype is not DataType.NOT_SET and culprits(dtype)
        )

    def scales_per_head(self) -> str:
        return _listing(
            f"{port} has dim {tensor.dim}"
            for port, tensor in self.ports.items()
            if (is_scale_port(port) or port == "attn_scale") and math.prod(tensor.dim) > 1
            if tensor.data_type is not DataType.FP8_E8M0
        )

    def other_widths(self, keys: int) -> str:
        """The tensors over the scores whose last axis is not `keys` long."""
        dims = {port: self.ports[port].dim for port in ("bias", "rng_dump") if port in self.ports}
        return _listing(f"{port} has dim {dim}" for port, dim in dims.items() if dim[-1] != keys)

    def needs_composite_engine(self) -> str:
        """What the unified engine lacks. `implementation=AUTO` then takes the composite one."""
        compute_types = {self.graph.compute_data_type}
        compute_types |= {self.node.compute_data_type} - {DataType.NOT_SET}
        lacking = {
            "a dropout mask": self.given("dropout_mask"),
            "dropout and Stats": self.given("dropout") and self.given("Stats"),
            "a compute_data_type that is not set to FLOAT": compute_types != {DataType.FLOAT},
        }
        return _listing(feature for feature, is_used in lacking.items() if is_used)

    def _is_given(self, option: str) -> bool:
        if option == "dropout":
            return "seed" in self.ports or "dropout_mask" in self.ports
        if option == "captured_gradients":
            return bool(getattr(self.node, "captured", None))
        field = getattr(self.node, option, None)
        return option in self.ports or not (field is None or field is False)


def _listing(names: Iterable[str]) -> str:
    return ", ".join(names)
