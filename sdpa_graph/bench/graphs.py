"""Declares a case through cuDNN frontend's API, which `cudnn` and `sdpa_graph` both offer."""

from collections.abc import Mapping
from types import ModuleType
from typing import Any

from sdpa_graph.bench import ports
from sdpa_graph.bench.cases import DROPOUT_RATE, SOFTCAP, Case, Variant

# These need a `mask_mod`, or the gradient of a `score_mod`, and only sdpa_graph has either.
CALLBACK_VARIANTS = (Variant.SOFTCAP, Variant.DOCUMENTS, Variant.PREFIX_LM, Variant.RELATIVE_BIAS)


def declare(api: ModuleType, case: Case, **graph_options: object) -> tuple[Any, dict[str, Any]]:
    """The graph of one attention node, and its tensors by port."""
    kind, shape = case.kind, case.shape
    graph = api.pygraph(
        io_data_type=getattr(api.data_type, kind.dtype.name),
        intermediate_data_type=api.data_type.FLOAT,
        compute_data_type=api.data_type.FLOAT,
        **graph_options,
    )

    def layout(name: str) -> tuple[list[int], list[int], Any]:
        port = ports.describe(shape, kind.dtype, name)
        return list(port.dims), list(port.strides), getattr(api.data_type, port.dtype.name)

    passed_in = [port for port in ports.outputs(case) if port not in kind.outputs]
    tensors = {port: graph.tensor(*layout(port)) for port in (*ports.inputs(case), *passed_in)}
    outputs = getattr(graph, kind.method)(
        **{port: tensors[port] for port in kind.inputs},
        attn_scale=shape.attn_scale,
        use_causal_mask=shape.causal,
        **({} if kind.is_backward else {"generate_stats": not shape.is_decoding}),
        **_cache_options(case, tensors),
        **_variant_options(case, tensors),
    )
    for port, output in zip(kind.outputs, outputs, strict=True):
        if port in ports.outputs(case):
            dims, strides, dtype = layout(port)
            output.set_output(True).set_dim(dims).set_stride(strides).set_data_type(dtype)
            tensors[port] = output
    if shape.variant is Variant.PACKED:
        for port in tensors.keys() & ports.OFFSETS.keys():
            tensors[port].set_ragged_offset(tensors[ports.OFFSETS[port]])
    return graph, tensors


def _padding(tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {"use_padding_mask": True, **{port: tensors[port] for port in ports.LENGTHS}}


def _cache_options(case: Case, tensors: Mapping[str, Any]) -> dict[str, Any]:
    shape = case.shape
    options: dict[str, Any] = {}
    if shape.has_fp8_cache:
        options |= {port: tensors[port] for port in ("descale_k", "descale_v")}
    if shape.page_size:
        options |= _padding(tensors) | {port: tensors[port] for port in ports.PAGE_TABLES}
        options["paged_attention_max_seq_len_kv"] = ports.pages_a_sequence(shape) * shape.page_size
    return options


def _variant_options(case: Case, tensors: Mapping[str, Any]) -> dict[str, Any]:
    shape, is_backward = case.shape, case.kind.is_backward
    match shape.variant:
        case Variant.WINDOW:
            return {"sliding_window_length": shape.window}
        case Variant.ALIBI:
            return {"use_alibi_mask": True}
        case Variant.BIAS:
            return {"bias": tensors["bias"]}
        case Variant.DROPOUT:
            return {"dropout": (DROPOUT_RATE, tensors["seed"], tensors["offset"])}
        case Variant.PACKED if is_backward:
            totals = ("max_total_seq_len_q", "max_total_seq_len_kv")
            return _padding(tensors) | dict.fromkeys(totals, sum(shape.lengths))
        case Variant.PADDED | Variant.PACKED:
            return _padding(tensors)
        case Variant.DETERMINISTIC if is_backward:
            return {"use_deterministic_algorithm": True}
        case Variant.SOFTCAP:
            return {"score_mod": lambda g, s: SOFTCAP * g.tanh(s / SOFTCAP)}
        case Variant.DOCUMENTS:
            documents = tensors["documents"]
            return {"mask_mod": lambda g, b, h, i, j: g.cmp_eq(documents[b, i], documents[b, j])}
        case Variant.PREFIX_LM:
            return {"mask_mod": lambda g, b, h, i, j: (j <= i) | (j < tensors["prefixes"][b])}
        case Variant.RELATIVE_BIAS:
            table = tensors["table"]

            def add_bias(g: Any, s: Any) -> Any:
                h, i, j = (g.gen_index(s, axis) for axis in (1, 2, 3))
                return s + table[h, i - j + (shape.length - 1)]

            gradients = {"captured_gradients": {table: tensors["d_table"]}} if is_backward else {}
            return {"score_mod": add_bias, **gradients}
    return {}
