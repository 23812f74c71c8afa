"""The libraries that race. To add one, give it an entry here and a module beside this one.

The module imports its library, and has the two functions of `adapter.Adapter`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

OURS = "sdpa_graph"


@dataclass(frozen=True)
class Entrant:
    title: str
    module: str
    features: str  # that it has, out of `Row.features`
    packages: str = ""  # whose versions are reported; the first is the one to install
    fixed: Mapping[str, str] = field(default_factory=dict)  # added to each of its settings

    def lacks(self, features: set[str]) -> list[str]:
        return sorted(features - {*self.features.split()})


_FLASH = "causal bottom_right lengths inference "
_BIASED = _FLASH + "backward window alibi bias learned_bias deterministic "
_NODES = _BIASED + "packed sinks dropout page_size fp8 "
_MODS = "softcap relative_bias documents prefix_lm "
_FLEX = _BIASED + _MODS + "block_size blocks_seen neighbourhood "
_FA4 = _FLASH + "packed softcap backward window sinks page_size deterministic"
_INFER = _FLASH + "packed page_size latent top_k fp8 fp8_cache"

# The ways into sdpa_graph.
OUR_ENTRANTS = {
    "attention": Entrant(OURS, "attention", _NODES + _FLEX + "latent top_k fp8_module"),
    "graph": Entrant(OURS, "graph", _NODES + _MODS + "fp8_cache"),
    "portable": Entrant(OURS, "graph", _NODES + _MODS + "fp8_cache"),
}
PEERS = {
    "cudnn": Entrant("cuDNN", "cudnn", _NODES, "nvidia-cudnn-frontend nvidia-cudnn-cu13"),
    "fa3": Entrant("FlashAttention-3", "fa3", _FLASH + "packed softcap fp8", "fa3-fwd"),
    "fa4": Entrant("FlashAttention-4", "fa4", _FA4, "flash-attn-4"),
    "flashinfer": Entrant("FlashInfer", "flashinfer", _INFER, "flashinfer-python"),
    "flex": Entrant("FlexAttention", "flex", _FLEX),
    "flex-fa4": Entrant("Flex on FA4", "flex", _FLEX, "flash-attn-4", {"BACKEND": "FLASH"}),
    "torch": Entrant("PyTorch", "pytorch", "backward causal bias learned_bias dropout"),
}


def title_of(name: str) -> str:
    """Of a peer, of sdpa_graph, or of one of its baselines."""
    return PEERS[name].title if name in PEERS else name if name == OURS else f"ours, {name}"
