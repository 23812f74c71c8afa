"""The nodes of the block recipe on operands that torch has quantised, beside float64."""

import math

import torch
import torch.nn.functional as F

import sdpa_graph
from sdpa_graph.frontend.pygraph import builder_of
from sdpa_graph.nodes.dtypes import FLOAT
from sdpa_graph.nodes.int8_attention import KEY_BLOCK, MAX_ROW_LENGTH, QUERY_BLOCK, SdpaInt8, SdpaInt8Backward

E4M3 = torch.float8_e4m3fn


def _block_maxima(rows, block=KEY_BLOCK):
    return F.pad(rows, (0, -rows.shape[2] % block)).unflatten(2, (-1, block)).amax(3, True)


def _per_row(blocks, rows, block=KEY_BLOCK):
    return blocks.repeat_interleave(block, 2)[:, :, :rows]


def _power_of_two(x):
    return x.log2().ceil().exp2()


def _under(x, descale):
    return torch.where(descale > 0, x / descale, 0)


def quantised_operands(q, k, v):
    q, k, v, keys = q.float(), k.float(), v.float(), k.shape[2]
    mean = k.mean(2, True)
    found = {
        "q_descale": _per_row(_block_maxima(q.abs().amax(3), QUERY_BLOCK), q.shape[2], QUERY_BLOCK) / 127,
        "k_descale": _block_maxima((k - mean).abs().amax(3)) / 127,
        "v_descale": _power_of_two(_block_maxima(v.norm(dim=3)) / MAX_ROW_LENGTH),
        "score_offset": (q * mean.repeat_interleave(q.shape[1] // k.shape[1], 1)).sum(3, True),
        "key_mean": mean,
    }
    return found | {
        "q": _under(q, found["q_descale"]).round().to(torch.int8),
        "k": _under(k - mean, _per_row(found["k_descale"], keys)).round().to(torch.int8),
        "v": _under(v, _per_row(found["v_descale"], keys)).to(E4M3),
    }


def quantised_gradient(do, total):
    do = _under(do.float(), total)
    descale = _power_of_two(do.norm(dim=3, keepdim=True) / MAX_ROW_LENGTH)
    return {"dO": _under(do, descale).to(E4M3), "dO_descale": descale}


def graph_of(kind, inputs, outputs, score_mod=None, **fields):
    """With the buffer of each of its tensors. `inputs` and `outputs` are torch's, by port."""
    graph = sdpa_graph.pygraph(intermediate_data_type=FLOAT, compute_data_type=FLOAT)
    ports = {*kind.INPUTS, *kind.OPTIONAL_INPUTS}
    given = {port: graph.tensor_like(x, name=port) for port, x in inputs.items() if port in ports}
    own = {*kind.OUTPUTS, "Stats"}
    extra = {
        port: graph.tensor_like(x, name=port) for port, x in outputs.items() if port not in own
    }
    callbacks = {"score_mod": lambda score: score_mod(graph, score)} if score_mod else {}
    results = builder_of(graph).add_attention(
        kind, given, extra, callbacks, "Stats" in outputs, **fields
    )
    for port, result in results.items():
        x = outputs[port]
        result.set_output(True).set_dim(x.shape).set_stride(x.stride()).set_data_type(x.dtype)
    tensors = inputs | outputs
    return graph, {tensor: tensors[port] for port, tensor in (given | extra | results).items()}


def attend(run, q, k, v, do, extra=None, **fields):
    """O, Stats and the gradients. `run(graph, buffers)` executes a graph."""
    inputs = quantised_operands(q, k, v) | (extra or {})
    fields = {"attn_scale": q.shape[3] ** -0.5, **fields}
    rows = ("Stats", "score_max", "score_sum_exp")
    found = {port: q.new_full((*q.shape[:3], 1), math.nan, dtype=torch.float32) for port in rows}
    found["O"] = torch.full_like(do, math.nan)
    forward_fields = {n: x for n, x in fields.items() if n in {*vars(SdpaInt8), *_COMMON}}
    run(*graph_of(SdpaInt8, inputs, found, **forward_fields))
    inputs |= quantised_gradient(do, found["score_sum_exp"])
    inputs |= {"o": found["O"], "score_max": found["score_max"]}
    gradients = {
        f"d{n}": torch.full_like(x, math.nan) for n, x in zip("QKV", (q, k, v), strict=True)
    }
    run(*graph_of(SdpaInt8Backward, inputs, gradients, **fields))
    return found | gradients


_COMMON = {"score_mod", *SdpaInt8.__dataclass_fields__}
