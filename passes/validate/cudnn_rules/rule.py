"""The form of one of cuDNN's rules on an attention node."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from sdpa_graph.nodes.attention import AttentionNode, Sdpa, SdpaBackward, SdpaFp8, SdpaFp8Backward
from sdpa_graph.nodes.block_scales import SdpaMxfp8, SdpaMxfp8Backward
from sdpa_graph.nodes.errors import Code
from sdpa_graph.passes.validate.cudnn_rules.facts import Facts

F, B = (Sdpa,), (SdpaBackward,)
# To cuDNN, MXFP8 is a mode of its FP8 nodes.
F8, B8 = (SdpaFp8, SdpaMxfp8), (SdpaFp8Backward, SdpaMxfp8Backward)
ALL = F + B + F8 + B8

PADDING_FIX = "pass use_padding_mask=True with seq_len_q and seq_len_kv"


@dataclass(frozen=True)
class Rule:
    """In `message` and `fix`, `n` is the node's facts, and `found` is what `broken` returned."""

    code: Code
    nodes: tuple[type[AttentionNode], ...]
    broken: Callable[[Facts], object]
    message: str
    fix: str
    generations: Container[int] = range(100)  # the compute capability's major number
    unsupported: bool = True
