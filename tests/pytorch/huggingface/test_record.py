import torch
import transformers

import sdpa_graph


def test_a_model_on_the_meta_device_gives_a_graph_for_each_kind_of_layer():
    config = transformers.Gemma2Config(
        vocab_size=100, hidden_size=64, num_hidden_layers=4, head_dim=64, sliding_window=32
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa_graph", dtype=torch.bfloat16
        )
    tokens = torch.zeros(2, 256, dtype=torch.int64, device="meta")
    with sdpa_graph.record("sm_90") as graphs:
        model(tokens).logits.sum().backward()
    assert ["sdpa_backward" in graph.to_json() for graph in graphs] == [False, False, True, True]
    assert graphs[0].explain().startswith("hopper")
