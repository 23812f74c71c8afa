"""The graph's 16-bit and FP8 attention methods, with cuDNN frontend's arguments in its order."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from sdpa_graph.frontend.arguments import NOT_SET, AnyDataType
from sdpa_graph.frontend.building.attention_options import read_options
from sdpa_graph.frontend.building.builder import Builder
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.attention import AttentionNode, Sdpa, SdpaBackward, SdpaFp8, SdpaFp8Backward
from sdpa_graph.nodes.enums import AttentionImplementation, DiagonalAlignment

Dropout: TypeAlias = tuple[float | GraphTensor, ...]
ScoreMod: TypeAlias = Callable[[Any, GraphTensor], GraphTensor | float]
MaskMod: TypeAlias = Callable[
    [Any, GraphTensor, GraphTensor, GraphTensor, GraphTensor], GraphTensor
]
# Tensors, but for a None in place of Stats that were not asked for.
Results: TypeAlias = list[Any]


class AttentionMethods:
    _builder: Builder

    def sdpa(
        self,
        q: GraphTensor,
        k: GraphTensor,
        v: GraphTensor,
        is_inference: bool | None = None,
        attn_scale: float | GraphTensor | None = None,
        bias: GraphTensor | None = None,
        block_mask: GraphTensor | None = None,
        use_alibi_mask: bool | None = False,
        use_padding_mask: bool | None = False,
        seq_len_q: GraphTensor | None = None,
        seq_len_kv: GraphTensor | None = None,
        use_causal_mask: bool | None = False,
        use_causal_mask_bottom_right: bool | None = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: Dropout | None = None,
        rng_dump: GraphTensor | None = None,
        paged_attention_k_table: GraphTensor | None = None,
        paged_attention_v_table: GraphTensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
        score_mod: ScoreMod | None = None,
        generate_stats: bool | None = None,
        implementation: AttentionImplementation = AttentionImplementation.AUTO,
        score_max: GraphTensor | None = None,
        score_sum_exp: GraphTensor | None = None,
        sink_token: GraphTensor | None = None,
        unfuse_fma: bool | None = False,
        *,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        cu_seq_len_q: GraphTensor | None = None,
        cu_seq_len_kv: GraphTensor | None = None,
        stats_use_log2: bool | None = False,
        alibi_slopes: GraphTensor | None = None,
        attn_mask: GraphTensor | None = None,
        mask_mod: MaskMod | None = None,
        kv_splits: int | None = None,
        kv_split_size: int | None = None,
        descale_k: GraphTensor | None = None,
        descale_v: GraphTensor | None = None,
        stats_residual: GraphTensor | None = None,
    ) -> Results:
        """Returns [O, Stats or None]. Without `attn_scale` the scale is 1, not 1/sqrt(d)."""
        return self._attention(Sdpa, locals())

    def sdpa_backward(
        self,
        q: GraphTensor,
        k: GraphTensor,
        v: GraphTensor,
        o: GraphTensor,
        dO: GraphTensor,
        stats: GraphTensor,
        attn_scale: float | GraphTensor | None = None,
        bias: GraphTensor | None = None,
        dBias: GraphTensor | None = None,
        use_alibi_mask: bool | None = False,
        use_padding_mask: bool | None = False,
        seq_len_q: GraphTensor | None = None,
        seq_len_kv: GraphTensor | None = None,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        use_causal_mask: bool | None = False,
        use_causal_mask_bottom_right: bool | None = False,
        sliding_window_length: int | None = None,
        diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        dropout: Dropout | None = None,
        rng_dump: GraphTensor | None = None,
        use_deterministic_algorithm: bool | None = False,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
        score_mod: ScoreMod | None = None,
        score_mod_bprop: ScoreMod | None = None,
        sink_token: GraphTensor | None = None,
        dSink_token: GraphTensor | None = None,
        *,
        cu_seq_len_q: GraphTensor | None = None,
        cu_seq_len_kv: GraphTensor | None = None,
        paged_attention_k_table: GraphTensor | None = None,
        paged_attention_v_table: GraphTensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        block_mask: GraphTensor | None = None,
        alibi_slopes: GraphTensor | None = None,
        attn_mask: GraphTensor | None = None,
        mask_mod: MaskMod | None = None,
        dStats: GraphTensor | None = None,
        captured_gradients: Mapping[GraphTensor, GraphTensor] | None = None,
        descale_k: GraphTensor | None = None,
        descale_v: GraphTensor | None = None,
        stats_residual: GraphTensor | None = None,
    ) -> Results:
        """Returns [dQ, dK, dV]. dK and dV are summed over each group of query heads."""
        return self._attention(SdpaBackward, locals())

    def sdpa_fp8(
        self,
        q: GraphTensor,
        k: GraphTensor,
        v: GraphTensor,
        descale_q: GraphTensor,
        descale_k: GraphTensor,
        descale_v: GraphTensor,
        descale_s: GraphTensor,
        scale_s: GraphTensor,
        scale_o: GraphTensor,
        is_inference: bool | None = None,
        attn_scale: float | GraphTensor | None = None,
        bias: GraphTensor | None = None,
        use_alibi_mask: bool | None = False,
        use_padding_mask: bool | None = False,
        seq_len_q: GraphTensor | None = None,
        seq_len_kv: GraphTensor | None = None,
        use_causal_mask: bool | None = False,
        use_causal_mask_bottom_right: bool | None = False,
        sliding_window: int | None = None,
        diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        dropout: Dropout | None = None,
        rng_dump: GraphTensor | None = None,
        paged_attention_k_table: GraphTensor | None = None,
        paged_attention_v_table: GraphTensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
        fn: ScoreMod | None = None,
        generate_stats: bool | None = None,
        score_max: GraphTensor | None = None,
        score_sum_exp: GraphTensor | None = None,
        sink_token: GraphTensor | None = None,
        *,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        cu_seq_len_q: GraphTensor | None = None,
        cu_seq_len_kv: GraphTensor | None = None,
        stats_use_log2: bool | None = False,
        unfuse_fma: bool | None = False,
        implementation: AttentionImplementation = AttentionImplementation.AUTO,
        score_mod: ScoreMod | None = None,
        block_mask: GraphTensor | None = None,
        alibi_slopes: GraphTensor | None = None,
        attn_mask: GraphTensor | None = None,
        mask_mod: MaskMod | None = None,
        kv_splits: int | None = None,
        kv_split_size: int | None = None,
        stats_residual: GraphTensor | None = None,
    ) -> Results:
        """Returns [O, Stats or None, amax_s, amax_o]."""
        return self._attention(SdpaFp8, locals())

    def sdpa_fp8_backward(
        self,
        q: GraphTensor,
        k: GraphTensor,
        v: GraphTensor,
        o: GraphTensor,
        dO: GraphTensor,
        stats: GraphTensor,
        descale_q: GraphTensor,
        descale_k: GraphTensor,
        descale_v: GraphTensor,
        descale_o: GraphTensor,
        descale_dO: GraphTensor,
        descale_s: GraphTensor,
        descale_dP: GraphTensor,
        scale_s: GraphTensor,
        scale_dQ: GraphTensor,
        scale_dK: GraphTensor,
        scale_dV: GraphTensor,
        scale_dP: GraphTensor,
        attn_scale: float | GraphTensor | None = None,
        use_padding_mask: bool | None = False,
        seq_len_q: GraphTensor | None = None,
        seq_len_kv: GraphTensor | None = None,
        use_causal_mask: bool | None = False,
        use_causal_mask_bottom_right: bool | None = False,
        diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
        left_bound: int | None = None,
        right_bound: int | None = None,
        use_deterministic_algorithm: bool | None = False,
        dropout: Dropout | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
        sink_token: GraphTensor | None = None,
        dSink_token: GraphTensor | None = None,
        *,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
        bias: GraphTensor | None = None,
        dBias: GraphTensor | None = None,
        use_alibi_mask: bool | None = False,
        sliding_window: int | None = None,
        rng_dump: GraphTensor | None = None,
        score_mod: ScoreMod | None = None,
        score_mod_bprop: ScoreMod | None = None,
        cu_seq_len_q: GraphTensor | None = None,
        cu_seq_len_kv: GraphTensor | None = None,
        paged_attention_k_table: GraphTensor | None = None,
        paged_attention_v_table: GraphTensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        block_mask: GraphTensor | None = None,
        alibi_slopes: GraphTensor | None = None,
        attn_mask: GraphTensor | None = None,
        mask_mod: MaskMod | None = None,
        dStats: GraphTensor | None = None,
        captured_gradients: Mapping[GraphTensor, GraphTensor] | None = None,
        stats_residual: GraphTensor | None = None,
    ) -> Results:
        """Returns [dQ, dK, dV, amax_dQ, amax_dK, amax_dV, amax_dP]."""
        return self._attention(SdpaFp8Backward, locals())

    scaled_dot_product_flash_attention = sdpa
    scaled_dot_product_flash_attention_backward = sdpa_backward

    def _attention(self, kind: type[AttentionNode], arguments: Mapping[str, Any]) -> Results:
        """Takes a method's whole argument list, so that none can go unread."""
        unread = {name: value for name, value in arguments.items() if name != "self"}
        compute_data_type, name = unread.pop("compute_data_type"), unread.pop("name")
        options = read_options(kind, unread)
        results = self._builder.add_attention(
            kind,
            options.inputs,
            options.outputs,
            {port: partial(callback, self) for port, callback in options.callbacks.items()},
            options.has_stats,
            compute_data_type=compute_data_type,
            name=name,
            **options.fields,
        )
        ports = list(kind.OUTPUTS)
        if issubclass(kind, Sdpa):
            ports.insert(1, "Stats")
        return [results.get(port) for port in ports]
