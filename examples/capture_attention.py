"""Saves Q, K, V and dO from some layers of a language model, as it learns from a text on the CPU.

The file holds bf16 tensors named `<layer>.<q|k|v|dO>`, as (batch, heads, length, head size), and
each layer's `<layer>.attn_scale` in its metadata. Q and K are taken after any rotary embedding.
"""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import torch
import torch.nn.functional as F
import typer
from safetensors.torch import save
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from sdpa_graph.whole_files import write_whole

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def language_reference():
    """English prose that every Python installation has."""
    return "\n".join(topics[name] for name in ("objects", "execmodel", "types"))


def capture(model, token_ids, layers):
    """Tensors and metadata from one forward and backward pass of the next-token loss."""
    tensors, metadata, outputs = {}, {}, {}

    def recording_attention(module, q, k, v, attention_mask, scaling=None, **_):
        scaling = q.shape[-1] ** -0.5 if scaling is None else scaling
        o = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scaling, enable_gqa=True)
        layer = module.layer_idx
        if layer in layers:
            tensors.update({f"{layer}.q": q, f"{layer}.k": k, f"{layer}.v": v})
            metadata[f"{layer}.attn_scale"] = repr(scaling)
            outputs[f"{layer}.dO"] = o.requires_grad_()
        return o.transpose(1, 2).contiguous(), None

    AttentionInterface.register("recording", recording_attention)
    model.set_attn_implementation("recording")
    model.eval().requires_grad_(False)
    loss = model(token_ids, labels=token_ids, use_cache=False).loss
    tensors.update(zip(outputs, torch.autograd.grad(loss, list(outputs.values())), strict=True))
    print(f"loss {loss.item():.3f} over {token_ids.shape[1]} tokens")
    return {name: x.detach().bfloat16().contiguous() for name, x in tensors.items()}, metadata


def main(
    output: Annotated[Path, typer.Argument(dir_okay=False, help="The safetensors file to write.")],
    model: Annotated[str, typer.Option(help="A model's name or folder.")] = DEFAULT_MODEL,
    text: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, show_default="Python's language reference"),
    ] = None,
    tokens: Annotated[int, typer.Option(min=2, help="How much of the text to use.")] = 2048,
    layer: Annotated[
        list[int] | None,
        typer.Option(min=0, help="Repeatable.", show_default="first, middle, last"),
    ] = None,
):
    """Capture attention's inputs from a pretrained model."""
    if text and output.exists() and output.samefile(text):
        raise typer.BadParameter("the output would replace it", param_hint="--text")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    depth, context = network.config.num_hidden_layers, network.config.max_position_embeddings
    layers = set(layer or (0, depth // 2, depth - 1))
    if max(layers) >= depth:
        raise typer.BadParameter(f"the model has {depth} layers", param_hint="--layer")
    if tokens > context:
        raise typer.BadParameter(f"the model takes {context} tokens", param_hint="--tokens")

    prose = text.read_text(encoding="utf-8") if text else language_reference()
    token_ids = AutoTokenizer.from_pretrained(model).encode(prose, verbose=False)
    if len(token_ids) < tokens:
        raise typer.BadParameter(f"the text has {len(token_ids)} tokens", param_hint="--tokens")

    tensors, metadata = capture(network, torch.tensor([token_ids[:tokens]]), layers)
    output.parent.mkdir(parents=True, exist_ok=True)
    write_whole(output, save(tensors, {"model": model, **metadata}))
    print(f"wrote layers {sorted(layers)} to {output}")


if __name__ == "__main__":
    typer.run(main)
