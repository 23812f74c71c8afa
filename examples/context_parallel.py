"""Trains one attention layer on a sequence that is spread over several processes.

    torchrun --standalone --nproc-per-node 2 examples/context_parallel.py

It uses NCCL if every process has a GPU, and else gloo on the CPU. Each step is checked against the
same step on the whole sequence.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import sdpa_graph

VOCABULARY, HEADS, KEY_HEADS, FEATURES = 64, 4, 2, 64
STEPS = 5
# The two runs round alike, but sum in different orders.
TOLERANCE = 0.02


class Model(nn.Module):
    def __init__(self, length):
        super().__init__()
        width = HEADS * FEATURES
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(length, width)
        self.qkv = nn.Linear(width, (HEADS + 2 * KEY_HEADS) * FEATURES)
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.logits = nn.Linear(width, VOCABULARY)

    def forward(self, tokens, positions, attention):
        x = self.tokens(tokens) + self.positions(positions)
        heads = self.qkv(x).unflatten(-1, (-1, FEATURES)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KEY_HEADS, KEY_HEADS], 1)
        mixed = attention(q, k, v, is_causal=True, enable_gqa=True, sinks=self.sinks)
        return self.logits(x + mixed.transpose(1, 2).flatten(2))


def loss_and_gradients(model, batch, attention, total_tokens):
    """Of these tokens' share in the mean over the whole sequence."""
    tokens, positions, labels = batch
    with torch.autocast(tokens.device.type, torch.bfloat16):
        logits = model(tokens, positions, attention)
    loss = F.cross_entropy(logits[0].float(), labels[0], reduction="sum") / total_tokens
    return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))


def train(device):
    """Returns the largest relative difference of a gradient from the whole sequence's."""
    parallel = sdpa_graph.ContextParallel()
    length = dist.get_world_size() * (4096 if device.type == "cuda" else 64)
    torch.manual_seed(0)  # every rank makes the same model and the same text
    model = Model(length).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    text = torch.randint(VOCABULARY, (1, length + 1), device=device)

    # The labels are shifted, and the positions counted, before the tokens are parted.
    whole = text[:, :-1], torch.arange(length, device=device)[None], text[:, 1:]
    shards = [parallel.shard(x, dim=1) for x in whole]

    worst = 0.0
    for step in range(STEPS):
        loss, gradients = loss_and_gradients(model, shards, parallel.attention, length)
        for term in (loss, *gradients):
            dist.all_reduce(term, group=parallel.group)

        own_loss, expected = loss_and_gradients(model, whole, sdpa_graph.attention, length)
        pairs = zip(gradients, expected, strict=True)
        error = torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max()
        worst = max(worst, error.nan_to_num(torch.inf).item())
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.4f}, whole {own_loss:.4f}, gradients off {error:.4f}")

        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    return worst


def main():
    if "LOCAL_RANK" not in os.environ:
        sys.exit(f"start this with torchrun:\n{__doc__}")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        worst = train(device)
    finally:
        dist.destroy_process_group()
    if worst > TOLERANCE:
        sys.exit(f"a gradient differs from the whole sequence's by {worst:.3g}")


if __name__ == "__main__":
    main()
