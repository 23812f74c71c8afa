"""Seven kinds of attention, each in a few lines. Run this to see what each one compiles to.

Every function takes a graph and its inputs, and returns its results by name.
"""

import inspect

import torch

import sdpa_graph
from sdpa_graph import data_type

BATCH, HEADS, LENGTH, FEATURES = 2, 2, 160, 64
SCALE = FEATURES**-0.5
CAP = 5.0
MAX_DISTANCE = 32


def attend(graph, q, k, v, **options):
    o, _ = graph.sdpa(q, k, v, attn_scale=SCALE, generate_stats=False, **options)
    return {"o": o}


def softcap(graph, q, k, v):
    return attend(graph, q, k, v, score_mod=lambda g, s: CAP * g.tanh(s / CAP))


def document_mask(graph, q, k, v, documents):
    """The mask reads data, so a small kernel first lists the tiles that it leaves."""

    def same_document(g, b, h, i, j):
        return g.cmp_eq(documents[b, i], documents[b, j])

    return attend(graph, q, k, v, mask_mod=same_document, use_causal_mask=True)


def prefix_lm(graph, q, k, v, prefixes):
    return attend(graph, q, k, v, mask_mod=lambda g, b, h, i, j: (j <= i) | (j < prefixes[b]))


def relative_position(graph, q, k, v, table, dO):
    """Forward and backward. The table's gradient is derived from the same function."""

    def add_position(g, s):
        h, i, j = (g.gen_index(s, axis) for axis in (1, 2, 3))
        return s + table[h, g.min(abs(i - j), MAX_DISTANCE - 1)]

    options = {"attn_scale": SCALE, "score_mod": add_position}
    o, stats = graph.sdpa(q, k, v, generate_stats=True, **options)
    d_table = graph.tensor_like(table)
    dq, dk, dv = graph.sdpa_backward(
        q, k, v, o, dO, stats, captured_gradients={table: d_table}, **options
    )
    return {"o": o, "dq": dq, "dk": dk, "dv": dv, "d_table": d_table}


def sigmoid_attention(graph, q, k, v):
    """With no softmax there is no node for it, and the same kernel comes from its parts."""
    s = q @ graph.transpose(k, (0, 1, 3, 2)) * SCALE
    weights = graph.sigmoid(s - graph.log(float(LENGTH))).set_data_type(data_type.BFLOAT16)
    return {"o": weights @ v}


def output_gate(graph, q, k, v, gate):
    return {"o": attend(graph, q, k, v)["o"] * graph.sigmoid(gate)}


def rope(graph, q, k, v, cos, sin):
    """Q and K are rotated once, ahead of the attention kernel."""

    def rotated(x):
        b, h, i, d = (graph.gen_index(x, axis) for axis in range(4))
        partner = x[b, h, i, (d + FEATURES // 2) % FEATURES]
        turned = graph.binary_select(-partner, partner, d < FEATURES // 2)
        return (x * cos + turned * sin).set_data_type(data_type.BFLOAT16)

    return attend(graph, rotated(q), rotated(k), v, use_causal_mask=True)


EXAMPLES = (
    softcap,
    document_mask,
    prefix_lm,
    relative_position,
    sigmoid_attention,
    output_gate,
    rope,
)


def random_inputs(device):
    torch.manual_seed(0)
    operands = torch.randn(5, BATCH, HEADS, LENGTH, FEATURES, dtype=torch.bfloat16)
    speeds = 10000 ** -torch.linspace(0, 1, FEATURES // 2).repeat(2)
    angles = torch.arange(LENGTH).view(-1, 1) * speeds
    tensors = dict(zip(("q", "k", "v", "dO", "gate"), operands, strict=True)) | {
        "documents": (torch.rand(BATCH, LENGTH) < 0.02).cumsum(1).int(),
        "prefixes": torch.randint(LENGTH, (BATCH,), dtype=torch.int32),
        "table": torch.randn(HEADS, MAX_DISTANCE),
        "cos": angles.cos(),
        "sin": angles.sin(),
    }
    return {name: x.to(device) for name, x in tensors.items()}


def build(example, tensors, backend="auto"):
    """The example's graph, and those of `tensors` that it takes."""
    names = list(inspect.signature(example).parameters)[1:]
    graph = sdpa_graph.pygraph(
        example.__name__, data_type.BFLOAT16, data_type.FLOAT, backend=backend
    )
    results = example(graph, **{name: graph.tensor_like(tensors[name], name) for name in names})
    for name, result in results.items():
        result.set_output(True).set_name(name)
    return graph, {name: tensors[name] for name in names}


def main():
    tensors = random_inputs("cuda" if torch.cuda.is_available() else "cpu")
    for example in EXAMPLES:
        graph, inputs = build(example, tensors)
        shapes = {name: tuple(result.shape) for name, result in graph(**inputs).items()}
        print(f"\n{example.__name__}: {shapes}\n{graph.explain()}")


if __name__ == "__main__":
    main()
