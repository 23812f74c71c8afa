"""The libraries that race. To add one, give it an entry here and a module beside this one.

The module imports its library, and has the two functions of `adapter.Adapter`.
"""

from dataclasses import dataclass

OURS = "sdpa_graph"


@dataclass(frozen=True)
class Entrant:
    title: str
    module: str
    features: str  # that it has, out of `Row.features`
    packages: str = ""  # whose versions are reported; the first is the one to install

    def lacks(self, features: set[str]) -> list[str]:
        return sorted(features - {*self.features.split()})


_FLASH = "causal bottom_right lengths packed softcap "
_NODES = (
    "backward causal bottom_right lengths packed window alibi sinks bias learned_bias dropout "
    "deterministic page_size fp8 "
)
_MODS = "softcap relative_bias documents prefix_lm "
_PATTERNS = "block_size blocks_seen neighbourhood "
_FLEX = "backward causal bottom_right lengths window alibi bias learned_bias deterministic "

# The ways into sdpa_graph.
OUR_ENTRANTS = {
    "attention": Entrant(OURS, "attention", _NODES + _MODS + _PATTERNS + "latent top_k fp8_module"),
    "graph": Entrant(OURS, "graph", _NODES + _MODS + "fp8_cache"),
    "portable": Entrant(OURS, "graph", _NODES + _MODS + "fp8_cache"),
}
PEERS = {
    "cudnn": Entrant(
        "cuDNN", "cudnn", _NODES, "nvidia-cudnn-frontend nvidia-cudnn-cu13 nvidia-cudnn-cu12"
    ),
    "fa3": Entrant("FlashAttention-3", "fa3", _FLASH + "fp8", "fa3-fwd"),
    "fa4": Entrant(
        "FlashAttention-4",
        "fa4",
        _FLASH + "backward window sinks page_size deterministic",
        "flash-attn-4",
    ),
    "flashinfer": Entrant(
        "FlashInfer",
        "flashinfer",
        "causal bottom_right lengths packed page_size latent top_k fp8 fp8_cache",
        "flashinfer-python",
    ),
    "flex": Entrant("FlexAttention", "flex", _FLEX + _MODS + _PATTERNS),
    "flex-fa4": Entrant("Flex on FA4", "flex_fa4", _FLEX + _MODS + _PATTERNS, "flash-attn-4"),
    "torch": Entrant("PyTorch", "pytorch", "backward causal bias learned_bias dropout"),
}


def title_of(name: str) -> str:
    """Of a peer, of sdpa_graph, or of one of its baselines."""
    return PEERS[name].title if name in PEERS else name if name == OURS else f"ours, {name}"
