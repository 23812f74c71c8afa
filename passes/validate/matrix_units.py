"""The one rule that depends on the target. Any can convert FP8, but not all can multiply it."""

from collections.abc import Iterable, Iterator

from sdpa_graph.nodes.attention import AttentionNode
from sdpa_graph.nodes.block_scales import MxAttention
from sdpa_graph.nodes.dtypes import EIGHT_BIT, FP8, DataType
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.nodes.operations import MatmulNode
from sdpa_graph.nodes.targets import TARGETS, Target
from sdpa_graph.passes.validate.node_view import NodeView

# Whoever calls Fp8Attention has passed 16-bit tensors already.
_WIDER_ATTENTION = (
    "widen q to HALF or BFLOAT16 (in PyTorch, use attention in place of Fp8Attention, or "
    "register_transformers without fp8)"
)
_WIDER_OPERAND = "widen an operand to HALF or BFLOAT16"


def matrix_unit_problems(view: NodeView, target: Target) -> Iterator[Problem]:
    types = {port: tensor.data_type for port, tensor in view.inputs.items()}
    if isinstance(view.node, MatmulNode):
        yield from product_problems(view, types.values(), target)
    elif isinstance(view.node, AttentionNode) and not isinstance(view.node, MxAttention):
        if types["q"] in EIGHT_BIT:  # or else K and V are widened to its type
            yield from product_problems(view, [types["v"]], target)


def product_problems(
    view: NodeView, operand_types: Iterable[DataType], target: Target
) -> Iterator[Problem]:
    if not target.has_fp8 and set(operand_types) <= set(FP8):
        capable = ", ".join(name for name, other in TARGETS.items() if other.has_fp8)
        message = f"it multiplies FP8 matrices, and {target.name} has no FP8 arithmetic"
        wider = _WIDER_ATTENTION if isinstance(view.node, AttentionNode) else _WIDER_OPERAND
        yield view.unsupported(
            Code.TARGET, message, f"{wider}, or use one of the targets {capable}"
        )
