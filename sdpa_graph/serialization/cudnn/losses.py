"""What cuDNN frontend loses or alters when it dumps a graph, and how much of it can be put back."""

from collections import Counter
from dataclasses import replace

from sdpa_graph.nodes.attention import (
    COLUMNS,
    LENGTH_PORTS,
    ROWS,
    AttentionNode,
    Sdpa,
    SdpaBackward,
    SdpaFp8Backward,
)
from sdpa_graph.nodes.block_scales import MxAttention, QuantizeNode
from sdpa_graph.nodes.dtypes import DataType
from sdpa_graph.nodes.enums import ReshapeMode
from sdpa_graph.nodes.graph import Graph
from sdpa_graph.nodes.operations import MatmulNode, Node, ReshapeNode
from sdpa_graph.nodes.tensor import Shape
from sdpa_graph.serialization.codecs import malformed
from sdpa_graph.serialization.cudnn.keys import BY_NAME

_RENAME = "give each tensor a name or a uid of its own, and dump the graph again"


def restore(graph: Graph, version: str) -> tuple[Graph, list[str]]:
    """Raises GraphFormatError where the dump is known to be of a graph that it cannot give."""
    restoration = _Restoration(graph)
    if version == BY_NAME:
        restoration.refuse_collapsed_tensors()
        restoration.restore_block_mask()
    for node in restoration.nodes:
        if isinstance(node, AttentionNode):
            restoration.report_score_mod(node)
            restoration.swap_axes_back(node)
    restoration.report_unset_strides()
    nodes = tuple(map(restoration.without_built_scalars, restoration.nodes))
    return replace(graph, tensors=tuple(restoration.tensors), nodes=nodes), restoration.losses


class _Restoration:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._uses = Counter(
            at for node in graph.nodes for at in (*node.inputs.values(), *node.outputs.values())
        )
        self.tensors = list(graph.tensors)
        self.nodes = list(graph.nodes)
        self.losses: list[str] = []

    def refuse_collapsed_tensors(self) -> None:
        """Version 1.0 writes tensors with no uid and the same name as one."""
        writers = Counter(at for node in self.nodes for at in node.outputs.values())
        for position, tensor in enumerate(self.tensors):
            is_unnamed_twice = not tensor.name and self._uses[position] > 1
            if tensor.uid is None and (is_unnamed_twice or writers[position] > 1):
                which = f"named {tensor.name!r}" if tensor.name else "with no name"
                raise malformed(
                    tensor.source,
                    f"version 1.0 has collapsed the tensors {which} and no uid into this one, "
                    f"on {self._uses[position]} ports: {_RENAME}",
                )

    def restore_block_mask(self) -> None:
        """Version 1.0 writes it under Q's port. Whichever of the two lost is on no port at all."""
        offsets = {tensor.ragged_offset for tensor in self.tensors}
        strays = [at for at in range(len(self.tensors)) if not (self._uses[at] or at in offsets)]
        forward = [node for node in self.nodes if isinstance(node, Sdpa) and "q" in node.inputs]
        overwritten = [node for node in forward if self._is_bits(node.inputs["q"])]
        suspects = overwritten or (forward if any(map(self._is_bits, strays)) else [])
        if not suspects:
            return
        node = suspects[0]
        pair = sorted([node.inputs["q"], *strays], key=self._is_bits)
        message = "version 1.0 has written Q and block_mask under one port"
        if len(suspects) > 1 or list(map(self._is_bits, pair)) != [False, True]:
            fix = "dump the graph with cuDNN frontend 1.35 or later"
            raise malformed(f"{node.source}.inputs.Q", f"{message}, and one is lost: {fix}")
        ports = dict(zip(("q", "block_mask"), pair, strict=True))
        self.nodes[self.nodes.index(node)] = replace(node, inputs={**node.inputs, **ports})
        q, mask = map(self._graph.label, pair)
        self.losses.append(
            f"{node.source}.inputs.Q: {message}. Q is taken to be {q}, and block_mask {mask}."
        )

    def _is_bits(self, position: int) -> bool:
        return self.tensors[position].data_type is DataType.UINT8

    def report_score_mod(self, node: AttentionNode) -> None:
        """cuDNN takes none beside ALiBi, padding or a bound. Lengths need one, or padding."""
        has_bound = (node.left_bound, node.right_bound) != (None, None)
        has_rival = node.use_alibi_mask or node.use_padding_mask or has_bound
        if has_rival or isinstance(node, SdpaFp8Backward | MxAttention):
            return
        if not node.inputs.keys().isdisjoint(LENGTH_PORTS):
            raise malformed(
                node.source,
                "it has lengths but no padding mask, so it had a score_mod, which cuDNN never "
                "records: build the graph with sdpa_graph, and save it with to_json",
            )
        self.losses.append(
            f"{node.source}: cuDNN never records a score_mod. If {node.label} had one, "
            "this graph computes attention without it."
        )

    def swap_axes_back(self, node: AttentionNode) -> None:
        """A COMPOSITE build transposes K, and in backward V, in place."""
        alike = {"k": "q", "v": "dO"} if isinstance(node, SdpaBackward) else {"k": "q"}
        for port, other in alike.items():
            if port not in node.inputs or other not in node.inputs or node.is_paged(port):
                continue
            position = node.inputs[port]
            tensor, model = self.tensors[position], self.tensors[node.inputs[other]]
            if {len(tensor.dim), len(tensor.stride), len(model.dim)} != {4}:
                continue
            # cuDNN builds only with contiguous features, so the strides tell even of a square.
            has_features_last = tensor.stride[COLUMNS] == 1 and tensor.dim[COLUMNS] > 1
            has_features_first = tensor.stride[ROWS] == 1 and tensor.dim[ROWS] > 1
            fits = tensor is model or tensor.dim[ROWS] == model.dim[COLUMNS]
            if has_features_first and not has_features_last and fits:
                dim, stride = _swapped(tensor.dim), _swapped(tensor.stride)
                self.tensors[position] = replace(tensor, dim=dim, stride=stride)
                self.losses.append(
                    f"{tensor.source}: a COMPOSITE build has swapped the last two axes of "
                    f"{port.upper()}. Its dim is taken to be {dim}."
                )
                if isinstance(node, MxAttention):
                    self._restore_block_scales(node, port)

    def _restore_block_scales(self, node: MxAttention, port: str) -> None:
        """The build swaps an operand's scales with it, and spells out the planes in strides."""
        for name, position in node.inputs.items():
            tensor = self.tensors[position]
            if name == f"descale_{port}" and len(tensor.dim) == len(tensor.stride) == 4:
                dim, stride = _swapped(tensor.dim), _swapped(tensor.stride)
                self.tensors[position] = replace(tensor, dim=dim, stride=stride)
            elif name in ("descale_q_T", "descale_k_T"):
                self.tensors[position] = replace(tensor, stride=())

    def report_unset_strides(self) -> None:
        """Until it validates, cuDNN leaves them unset. It then mostly copies an operand's."""
        viewed = {
            position
            for node in self.nodes
            if isinstance(node, ReshapeNode) and node.mode is ReshapeMode.VIEW_ONLY
            for position in (*node.inputs.values(), *node.outputs.values())
        }
        for position, node in self._graph.producers.items():
            tensor = self.tensors[position]
            matters = position in viewed or not tensor.is_virtual
            is_row_major_there = isinstance(node, AttentionNode | MatmulNode)
            if matters and not tensor.stride and not is_row_major_there:
                guess = "in the input's order" if isinstance(node, QuantizeNode) else "row-major"
                self.losses.append(
                    f"{tensor.source}: the dump was made before cuDNN chose this tensor's "
                    f"strides. They are taken to be {guess}."
                )

    def without_built_scalars(self, node: Node) -> Node:
        """A build adds embedded tensors that repeat the scale and the dropout probability."""
        if not isinstance(node, AttentionNode):
            return node
        repeated = ["attn_scale"] if node.attn_scale != 1 else []
        if node.dropout_probability is not None:
            repeated += ["dropout_scale", "dropout_scale_inv"]
        inputs = {
            port: at
            for port, at in node.inputs.items()
            if port not in repeated or self.tensors[at].value is None
        }
        return replace(node, inputs=inputs)


def _swapped(sizes: Shape) -> Shape:
    return (*sizes[:ROWS], sizes[COLUMNS], sizes[ROWS])
