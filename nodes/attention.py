"""The four composite attention nodes. They exist only until `expand`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import ClassVar

from sdpa_graph.nodes.enums import AttentionImplementation, DiagonalAlignment
from sdpa_graph.nodes.operations import Node
from sdpa_graph.nodes.tensor import Shape

BATCH, HEADS, ROWS, COLUMNS = range(4)

# A bit of `block_mask` covers this many queries and keys.
MASK_BLOCK = 128

LENGTH_PORTS = ("seq_len_q", "seq_len_kv", "cu_seq_len_q", "cu_seq_len_kv")
PAGE_TABLES = {"k": "paged_attention_k_table", "v": "paged_attention_v_table"}
# A callback is traced into ordinary nodes. They start from these tensors, which the attention node
# supplies, and end at the port that has the callback's name.
CALLBACK_ARGUMENTS = ("score", "dScore")
CALLBACKS = ("score_mod", "mask_mod", "score_mod_bprop")
# What a forward node can give of each row.
STATISTICS = ("Stats", "stats_residual", "score_max", "score_sum_exp")
# The inputs that the shape of the scores depends on.
SHAPING_PORTS = ("q", "k", "v", "bias", *PAGE_TABLES.values())

ATTENTION_OPTIONS = (
    *LENGTH_PORTS,
    *PAGE_TABLES.values(),
    *("attn_scale", "bias", "alibi_slopes", "sink_token", "attn_mask", "block_mask"),
    *("seed", "offset", "dropout_mask", "dropout_scale"),
    *("score", "score_mod", "mask_mod"),
)
_BACKWARD_OPTIONS = (
    *ATTENTION_OPTIONS,
    *("dropout_scale_inv", "stats_residual", "dStats", "dScore", "score_mod_bprop"),
)
_CACHE_SCALES = ("descale_k", "descale_v")


@dataclass(frozen=True, eq=False, kw_only=True)
class AttentionNode(Node):
    IS_FP8: ClassVar[bool] = False

    attn_scale: float = 1.0
    # Query i sees the keys in (i + shift - left_bound, i + shift + right_bound]. None is unbounded.
    left_bound: int | None = None
    right_bound: int | None = None
    diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT
    use_padding_mask: bool = False
    use_alibi_mask: bool = False
    dropout_probability: float | None = None
    paged_attention_max_seq_len_kv: int | None = None
    max_total_seq_len_q: int | None = None
    max_total_seq_len_kv: int | None = None

    def is_paged(self, port: str) -> bool:
        return PAGE_TABLES.get(port) in self.inputs

    def max_total_seq_len(self, side: str) -> int | None:
        return self.max_total_seq_len_q if side == "q" else self.max_total_seq_len_kv

    def score_shape(self, dims: Mapping[str, Shape]) -> Shape:
        """(b, h_q, s_q, s_kv) from the dims on the ports, or () if those are malformed."""
        tables = {port: dims[table] for port, table in PAGE_TABLES.items() if table in dims}
        if any(len(dim) != 4 for dim in (dims["q"], dims["k"], dims["v"], *tables.values())):
            return ()
        columns = [dims[port][-1] for port in ("bias", "rng_dump") if dims.get(port)]
        key_counts = [
            self.paged_attention_max_seq_len_kv if tables else None,
            *(dims[port][ROWS] for port in "kv" if port not in tables),
            *(size for size in columns if size > 1),
            min((table[ROWS] * dims[port][ROWS] for port, table in tables.items()), default=None),
        ]
        return (*dims["q"][:COLUMNS], next(size for size in key_counts if size is not None))


@dataclass(frozen=True, eq=False, kw_only=True)
class Sdpa(AttentionNode):
    KIND = "sdpa"
    INPUTS: ClassVar[tuple[str, ...]] = ("q", "k", "v")
    OUTPUTS: ClassVar[tuple[str, ...]] = ("O",)
    OPTIONAL_INPUTS: ClassVar[tuple[str, ...]] = (*ATTENTION_OPTIONS, *_CACHE_SCALES)
    OPTIONAL_OUTPUTS: ClassVar[tuple[str, ...]] = (*STATISTICS, "rng_dump")

    implementation: AttentionImplementation = AttentionImplementation.AUTO
    stats_use_log2: bool = False
    unfuse_fma: bool = False
    kv_splits: int | None = None
    kv_split_size: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaBackward(AttentionNode):
    KIND = "sdpa_backward"
    INPUTS: ClassVar[tuple[str, ...]] = ("q", "k", "v", "o", "dO", "stats")
    OUTPUTS: ClassVar[tuple[str, ...]] = ("dQ", "dK", "dV")
    OPTIONAL_INPUTS: ClassVar[tuple[str, ...]] = (*_BACKWARD_OPTIONS, *_CACHE_SCALES)
    OPTIONAL_OUTPUTS: ClassVar[tuple[str, ...]] = ("dBias", "dSink_token", "rng_dump")

    use_deterministic_algorithm: bool = False

    @property
    def is_repeatable(self) -> bool:
        return self.use_deterministic_algorithm

    @property
    def captured(self) -> dict[str, str]:
        """The port of each tensor whose gradient is asked for, and the port of that gradient."""
        return dict(takewhile(lambda ports: ports[0] in self.inputs, map(captured_ports, count())))

    @property
    def input_ports(self) -> tuple[str, ...]:
        return (*self.INPUTS, *self.captured)

    @property
    def output_ports(self) -> tuple[str, ...]:
        return (*self.OUTPUTS, *self.captured.values())


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaFp8(Sdpa):
    KIND = "sdpa_fp8"
    IS_FP8 = True
    INPUTS = (
        *Sdpa.INPUTS,
        *("descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o"),
    )
    OUTPUTS = (*Sdpa.OUTPUTS, "amax_s", "amax_o")
    OPTIONAL_INPUTS = ATTENTION_OPTIONS


@dataclass(frozen=True, eq=False, kw_only=True)
class SdpaFp8Backward(SdpaBackward):
    KIND = "sdpa_fp8_backward"
    IS_FP8 = True
    INPUTS = (
        *SdpaBackward.INPUTS,
        *("descale_q", "descale_k", "descale_v", "descale_o", "descale_dO", "descale_s"),
        *("descale_dP", "scale_s", "scale_dQ", "scale_dK", "scale_dV", "scale_dP"),
    )
    OUTPUTS = (*SdpaBackward.OUTPUTS, "amax_dQ", "amax_dK", "amax_dV", "amax_dP")
    OPTIONAL_INPUTS = _BACKWARD_OPTIONS


def captured_ports(number: int) -> tuple[str, str]:
    return f"captured_{number}", f"dCaptured_{number}"


def is_scale_port(port: str) -> bool:
    """These hold one number for a tensor, or one for each head."""
    return port.startswith(("scale_", "descale_", "amax_"))
