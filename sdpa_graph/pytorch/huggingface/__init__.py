"""`attn_implementation="sdpa_graph"` for Hugging Face Transformers."""

from sdpa_graph.pytorch.huggingface.registration import register_transformers

__all__ = ["register_transformers"]
