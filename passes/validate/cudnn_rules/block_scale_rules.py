"""What cuDNN asks of nodes with block scales, beyond its rules on FP8 attention."""

from collections.abc import Iterator

from sdpa_graph.nodes.block_scales import DequantizeNode, MxAttention, SdpaMxfp8, SdpaMxfp8Backward
from sdpa_graph.nodes.errors import Code, Problem
from sdpa_graph.passes.validate.cudnn_rules.facts import Facts
from sdpa_graph.passes.validate.cudnn_rules.rule import Rule
from sdpa_graph.passes.validate.node_view import NodeView

_BOTH = (SdpaMxfp8, SdpaMxfp8Backward)


def _unreordered(n: Facts) -> str:
    assert isinstance(n.node, MxAttention)
    return ", ".join(x.scale for x in n.node.SCALINGS if not n.ports[x.scale].is_reordered)


BLOCK_SCALE_RULES = (
    Rule(
        Code.TARGET,
        _BOTH,
        lambda n: True,
        "cuDNN has MXFP8 attention only on sm_10x",
        "use sdpa_fp8, or 16-bit attention",
        generations=[*range(10), *range(11, 100)],
    ),
    Rule(
        Code.STRIDE,
        _BOTH,
        _unreordered,
        "cuDNN needs the reordering F8_128x4 on {found}",
        "store the scales in its tiles, and pass reordering_type",
        unsupported=False,
    ),
    Rule(
        Code.STRIDE,
        (SdpaMxfp8,),
        lambda n: n.strided(["descale_q", "descale_k"]),
        "{found}, but cuDNN needs a last stride of 1",
        "use row-major strides",
    ),
)


def stored_dequantization(view: NodeView) -> Iterator[Problem]:
    if isinstance(view.node, DequantizeNode) and not view.outputs["output"].is_virtual:
        message = "its result is an output, but in cuDNN it must be virtual"
        yield view.invalid(Code.NOT_IN_CUDNN, message, "pass it on to another node")
