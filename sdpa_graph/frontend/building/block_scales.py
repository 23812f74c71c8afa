"""The graph's methods for block scales, with cuDNN frontend's arguments in its order."""

from collections.abc import Iterable

from sdpa_graph.frontend.arguments import NOT_SET, AnyDataType, as_flag, as_int, as_ints
from sdpa_graph.frontend.building.attention import AttentionMethods, Dropout, Results
from sdpa_graph.frontend.building.tensor import GraphTensor
from sdpa_graph.nodes.block_scales import DequantizeNode, QuantizeNode, SdpaMxfp8, SdpaMxfp8Backward
from sdpa_graph.nodes.enums import AttentionImplementation, DiagonalAlignment


class BlockScaleMethods(AttentionMethods):
    def block_scale_quantize(
        self,
        input: GraphTensor,
        block_size: int,
        axis: int | None = None,
        transpose: bool | None = False,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> list[GraphTensor]:
        """Returns [Y, scale]: FP8 or FP4, and a scale for each block along `axis`, or the last."""
        results = self._builder.add_node(
            QuantizeNode,
            {"input": input},
            compute_data_type,
            name,
            result_ports=QuantizeNode.OUTPUTS,
            block_size=as_int(block_size, "block_size"),
            axis=None if axis is None else as_int(axis, "axis"),
            transpose=as_flag(transpose, "transpose"),
        )
        return list(results.values())

    def block_scale_dequantize(
        self,
        input: GraphTensor,
        descale: GraphTensor,
        block_size: Iterable[int],
        is_negative_scale: bool | None = False,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
    ) -> GraphTensor:
        """Each element times its block's scale. `block_size` is for the last axes."""
        return self._builder.add_node(
            DequantizeNode,
            {"input": input, "descale": descale},
            compute_data_type,
            name,
            block_size=as_ints(block_size, "block_size"),
            is_negative_scale=as_flag(is_negative_scale, "is_negative_scale"),
        )["output"]

    def sdpa_mxfp8(
        self,
        q: GraphTensor,
        k: GraphTensor,
        v: GraphTensor,
        descale_q: GraphTensor,
        descale_k: GraphTensor,
        descale_v: GraphTensor,
        attn_scale: float | GraphTensor | None = None,
        use_causal_mask: bool | None = False,
        use_causal_mask_bottom_right: bool | None = False,
        diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT,
        diagonal_band_left_bound: int | None = None,
        diagonal_band_right_bound: int | None = None,
        compute_data_type: AnyDataType = NOT_SET,
        name: str = "",
        generate_stats: bool | None = None,
        sink_token: GraphTensor | None = None,
        unfuse_fma: bool | None = False,
        *,
        implementation: AttentionImplementation = AttentionImplementation.AUTO,
        use_padding_mask: bool | None = False,
        seq_len_q: GraphTensor | None = None,
        seq_len_kv: GraphTensor | None = None,
        cu_seq_len_q: GraphTensor | None = None,
        cu_seq_len_kv: GraphTensor | None = None,
        paged_attention_k_table: GraphTensor | None = None,
        paged_attention_v_table: GraphTensor | None = None,
        paged_attention_max_seq_len_kv: int | None = None,
        max_total_seq_len_q: int | None = None,
        max_total_seq_len_kv: int | None = None,
    ) -> Results:
        """Returns [O, Stats or None, amax_o]."""
        if generate_stats is None:
            raise RuntimeError(
                "sdpa_mxfp8: pass generate_stats; True gives the Stats that the backward pass needs"
            )
        return self._attention(SdpaMxfp8, locals())

    def sdpa_mxfp8_backward(
        self,
        q: GraphTensor,
        q_T: GraphTensor,
        k: GraphTensor,
        k_T: GraphTensor,
        v: GraphTensor,
        o_f16: GraphTensor,
        dO_f16: GraphTensor,
        dO: GraphTensor,
        dO_T: GraphTensor,
        stats: GraphTensor,
        descale_q: GraphTensor,
        descale_q_T: GraphTensor,
        descale_k: GraphTensor,
        descale_k_T: GraphTensor,
        descale_v: GraphTensor,
        descale_dO: GraphTensor,
        descale_dO_T: GraphTensor,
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
    ) -> Results:
        """Returns [dQ, dK, dV, amax_dQ, amax_dK, amax_dV], which are always deterministic."""
        return self._attention(SdpaMxfp8Backward, locals())
