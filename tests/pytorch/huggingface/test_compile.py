"""torch.compile of whole models, with no graph break."""

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend

from tests.pytorch.huggingface.models import (
    assert_same_generation,
    assert_same_training,
    batch,
    eagerly,
    generated,
    tiny,
    trained,
)


@pytest.fixture
def compiler():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def assert_holds_our_op(compiler):
    assert compiler.graphs
    assert all("sdpa_graph" in graph.code for graph in compiler.graphs)


def compiled(model, compiler, **options):
    return torch.compile(model, backend=compiler, fullgraph=True, **options)


@pytest.mark.parametrize("name", ["gemma2", "modernbert"])
def test_padded_batches_of_two_lengths_share_a_graph(name, compiler):
    model = tiny(name, use_cache=False)
    fast = compiled(model, compiler, dynamic=True)
    for inputs in (batch("left", 12), batch("right", 9)):
        assert_same_training(trained(fast, inputs), eagerly(trained, model, inputs))
    assert compiler.frame_count == 1
    assert_holds_our_op(compiler)


def test_packed_batches_share_a_graph(compiler):
    model = tiny("mistral", use_cache=False, num_hidden_layers=1)
    fast = compiled(model, compiler)
    for lengths in ([7, 1, 4], [2, 10]):
        positions = torch.cat([torch.arange(n) for n in lengths])[None]
        inputs = {**batch(), "position_ids": positions}
        assert_same_training(trained(fast, inputs), eagerly(trained, model, inputs))
    assert compiler.frame_count == 1
    assert_holds_our_op(compiler)


def test_chunks_are_not_taken_for_a_window(compiler):
    model, inputs = tiny("llama4_text", use_cache=False), batch("left")
    assert_same_training(
        trained(compiled(model, compiler), inputs), eagerly(trained, model, inputs)
    )


def test_decoding_from_a_static_cache_compiles_once(compiler):
    model, inputs = tiny("llama"), batch("left")
    config = transformers.CompileConfig(fullgraph=True, backend=compiler, mode=None)
    config._compile_all_devices = True
    actual = generated(model, inputs, cache_implementation="static", compile_config=config)
    assert_same_generation(actual, eagerly(generated, model, inputs))
    assert compiler.frame_count == 1
    assert_holds_our_op(compiler)
