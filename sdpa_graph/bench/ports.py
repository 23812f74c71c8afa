"""The tensors that a case reads and writes, as a graph declares them."""

from dataclasses import dataclass
from math import ceil, prod

from sdpa_graph.bench.cases import Case, Layout, Shape, Variant
from sdpa_graph.nodes.dtypes import FLOAT, DataType

# Each tensor with a row for each token, and the one whose ragged offsets it shares when packed.
TOKEN_PORTS = {
    **{port: port for port in ("q", "k", "v", "o", "stats")},
    **{f"d{port.upper()}": port for port in ("q", "k", "v", "o")},
}
LENGTHS = ("seq_len_q", "seq_len_kv")
PAGE_TABLES = ("paged_attention_k_table", "paged_attention_v_table")
OFFSETS = {port: f"offsets_{owner}" for port, owner in TOKEN_PORTS.items()}

_VARIANT_INPUTS = {
    Variant.BIAS: ("bias",),
    Variant.DROPOUT: ("seed", "offset"),
    Variant.PADDED: LENGTHS,
    Variant.PACKED: (*LENGTHS, *dict.fromkeys(OFFSETS.values())),
    Variant.DOCUMENTS: ("documents",),
    Variant.PREFIX_LM: ("prefixes",),
    Variant.RELATIVE_BIAS: ("table",),
}


@dataclass(frozen=True)
class Port:
    dims: tuple[int, ...]
    dtype: DataType
    has_heads_innermost: bool = False

    @property
    def strides(self) -> tuple[int, ...]:
        if self.has_heads_innermost:
            _, heads, rows, features = self.dims
            return rows * heads * features, features, heads * features, 1
        return tuple(prod(self.dims[axis + 1 :]) for axis in range(len(self.dims)))


def option_inputs(shape: Shape) -> tuple[str, ...]:
    """What the shape's options add to the inputs of any pass."""
    paging = (*LENGTHS, *PAGE_TABLES) if shape.page_size else ()
    descales = ("descale_k", "descale_v") if shape.has_fp8_cache else ()
    return *_VARIANT_INPUTS.get(shape.variant, ()), *paging, *descales


def inputs(case: Case) -> tuple[str, ...]:
    return *option_inputs(case.shape), *case.kind.inputs


def outputs(case: Case) -> tuple[str, ...]:
    ports = tuple(x for x in case.kind.outputs if x != "stats" or not case.shape.is_decoding)
    is_learned = case.kind.is_backward and case.shape.variant is Variant.RELATIVE_BIAS
    return (*ports, "d_table") if is_learned else ports


def pages_a_sequence(shape: Shape) -> int:
    return ceil(shape.length / (shape.page_size or shape.length))


def describe(shape: Shape, dtype: DataType, port: str) -> Port:
    """`dtype` is that of the pass."""
    if port in TOKEN_PORTS:
        return _token_port(shape, dtype, port)
    if port in OFFSETS.values():
        return Port((shape.batch + 1, 1, 1, 1), DataType.INT32)
    if port in LENGTHS:
        return Port((shape.batch, 1, 1, 1), DataType.INT32)
    if port in PAGE_TABLES:
        return Port((shape.batch, 1, pages_a_sequence(shape), 1), DataType.INT32)
    match port:
        case "bias":
            return Port((1, shape.heads, shape.length, shape.length), dtype)
        case "seed" | "offset":
            return Port((1, 1, 1, 1), DataType.INT64)
        case "documents":
            return Port((shape.batch, shape.length), DataType.INT32)
        case "prefixes":
            return Port((shape.batch,), DataType.INT32)
        case "table" | "d_table":  # an entry for each distance from query to key
            return Port((shape.heads, 2 * shape.length - 1), FLOAT)
    return Port((1, 1, 1, 1), FLOAT)


def _token_port(shape: Shape, dtype: DataType, port: str) -> Port:
    dims, is_packed = shape.dims(port), shape.variant is Variant.PACKED
    if port == "stats":
        return Port(dims, FLOAT, has_heads_innermost=is_packed)
    if port in ("k", "v"):
        dtype = DataType.FP8_E4M3 if shape.has_fp8_cache else dtype
        if shape.page_size:
            dims = shape.batch * pages_a_sequence(shape), dims[1], shape.page_size, dims[3]
    return Port(dims, dtype, has_heads_innermost=is_packed or shape.layout is Layout.BSHD)
