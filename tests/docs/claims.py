"""What must be true once a `python` block has run, beyond its having raised nothing."""

import importlib

from sdpa_graph.frontend.pygraph import compilation_of


def is_attention(result, is_causal):
    def check(names):
        functional = importlib.import_module("torch.nn.functional")
        q, k, v = (x.double() for x in (names.q, names.k, names.v))
        exact = functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
        assert (getattr(names, result) - exact).norm() < 0.004 * exact.norm()

    return check


def tanh_lands_in_the_attention_kernel(names):
    assert names.out.shape == names.q.shape
    assert names.out.abs().max() <= 1
    assert [stage.name for stage in compilation_of(names.graph).plan.kernels.stages] == ["fwd"]


def graph_is_valid(names):
    names.graph.validate()


# By page and a piece of the block's code.
CLAIMS = {
    ("README.md", "o = sdpa_graph.attention("): is_attention("o", is_causal=True),
    ("README.md", "graph(q=q, k=k, v=v)"): is_attention("o", is_causal=True),
    ("api.md", "graph.tanh(o)"): tanh_lands_in_the_attention_kernel,
    ("attention.md", "captured_gradients="): graph_is_valid,
    ("cudnn.md", "o = graph(q, k, v)"): is_attention("o", is_causal=False),
}


def claims_of(block):
    return [
        check
        for (page, piece), check in CLAIMS.items()
        if page == block.page.name and piece in block.code
    ]
