import pytest
import torch
import transformers

import sdpa_graph

TOKENS = torch.zeros(2, 256, dtype=torch.int64, device="meta")


@pytest.fixture
def model():
    config = transformers.Gemma2Config(
        vocab_size=100, hidden_size=64, num_hidden_layers=4, head_dim=64, sliding_window=32
    )
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa_graph", dtype=torch.bfloat16
        )


def test_a_model_on_the_meta_device_gives_a_graph_for_each_kind_of_layer(model):
    with sdpa_graph.record("sm_90") as graphs:
        model(TOKENS).logits.sum().backward()
    assert ["sdpa_backward" in graph.to_json() for graph in graphs] == [False, False, True, True]
    assert graphs[0].explain().startswith("hopper")


def test_a_mask_on_the_meta_device_gives_the_graphs_of_a_padded_batch(model):
    def keys(device):
        mask = (torch.arange(256, device=device) >= 5).expand(2, -1).long()
        with sdpa_graph.record("sm_90") as graphs:
            model(mask, attention_mask=mask)
        return [graph.key() for graph in graphs]

    on_meta = keys("meta")
    model.to_empty(device="cpu")
    assert on_meta == keys("cpu") != []
