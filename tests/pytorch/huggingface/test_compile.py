"""torch.compile of whole models, with no graph break."""

import copy

import pytest
import torch
import transformers

from sdpa_graph.pytorch.huggingface.pattern import LazyMask
from tests.pytorch.huggingface.models import (
    assert_same_generation,
    assert_same_training,
    batch,
    eagerly,
    generated,
    tiny,
    trained,
)
from tests.support.sweeps import slow


@pytest.fixture
def compiler():
    """A back end that runs Dynamo's graphs as they are, and keeps them."""

    def compile_graph(graph, example_inputs):
        assert "torch.ops.sdpa_graph" in graph.print_readable(print_output=False)
        compile_graph.graphs.append(graph)
        return graph

    compile_graph.graphs = []
    torch.compiler.reset()
    return compile_graph


def assert_one_graph_trains_as_eager(model, batches, compiler, **options):
    compiled = copy.deepcopy(model)
    compiled.compile(backend=compiler, fullgraph=True, **options)
    for inputs in batches:
        assert_same_training(trained(compiled, inputs), eagerly(trained, model, inputs))
    assert len(compiler.graphs) == 1


def test_padded_batches_of_two_lengths(compiler):
    batches = [batch("left", 12), batch("right", 9)]
    model = tiny("gemma2", use_cache=False)
    assert_one_graph_trains_as_eager(model, batches, compiler, dynamic=True)


@pytest.mark.parametrize("name", ["modernbert", slow("llama4_text")])
def test_two_sided_windows_and_chunks_are_told_from_causal_windows(name, compiler):
    assert_one_graph_trains_as_eager(tiny(name, use_cache=False), [batch("left")], compiler)


def test_packed_batches(compiler):
    positions = [torch.cat([torch.arange(n) for n in row]) for row in ([7, 1, 4], [2, 10])]
    batches = [{**batch(), "position_ids": row[None]} for row in positions]
    model = tiny("mistral", use_cache=False, num_hidden_layers=1)
    assert_one_graph_trains_as_eager(model, batches, compiler)


def test_a_checkpointed_layer_is_given_no_square_mask(compiler, monkeypatch):
    """GPT-2 passes its mask by position, so the checkpoint has it among its own arguments."""
    no_dropout = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
    model = tiny("gpt2", n_layer=1, use_cache=False, **no_dropout).train()
    model.gradient_checkpointing_enable()
    model.disable_input_require_grads()  # its hook would break the graph
    monkeypatch.delattr(LazyMask, "dense")
    assert_one_graph_trains_as_eager(model, [batch("left")], compiler)


@pytest.mark.parametrize("name", [slow("llama"), "gemma2"])
def test_decoding_from_a_static_cache(name, compiler):
    model, inputs = tiny(name), batch("left")
    config = transformers.CompileConfig(fullgraph=True, backend=compiler, mode=None)
    config._compile_all_devices = True
    actual = generated(model, inputs, cache_implementation="static", compile_config=config)
    assert_same_generation(actual, eagerly(generated, model, inputs))
    # A sliding layer counts its tokens in a Python int, which the second graph makes dynamic.
    assert len(compiler.graphs) == (1 if name == "llama" else 2)
