"""What a call of `attention` and of `Fp8Attention` costs the host, beside PyTorch's attention.

The problems are small and nothing synchronises, so the GPU's time stays out of the figures.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
import typer

import sdpa_graph

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NEW_LENGTHS = 3  # a round: PyTorch may plan each for a long time
Call = Callable[[], object]


def operands(queries: int, keys: int, requires_grad: bool = False) -> list[torch.Tensor]:
    options = {"dtype": torch.bfloat16, "device": DEVICE, "requires_grad": requires_grad}
    return [torch.randn(2, 4, rows, 64, **options) for rows in (queries, keys, keys)]


def cases(
    attention: Callable[..., torch.Tensor], calls: int
) -> dict[str, Callable[[], list[Call]]]:
    """Each gives a round's calls. All the operands have addresses of their own, as layers' do."""
    lengths = iter(range(1100, 10**6))
    is_ours = attention is not F.scaled_dot_product_attention
    causal = {"mask_mod": lambda b, h, i, j: i >= j} if is_ours else {"is_causal": True}

    def warm(queries: int, keys: int, requires_grad: bool = False, **options: object) -> list[Call]:
        sets = (operands(queries, keys, requires_grad) for _ in range(calls))
        return [partial(attention, *each, **options) for each in sets]

    def masked(queries: int) -> list[Call]:
        mask = torch.ones(2, 1, queries, 128, dtype=torch.bool, device=DEVICE)
        return warm(128, 128, attn_mask=mask)

    def both_directions(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> object:
        return torch.autograd.grad(attention(q, k, v, is_causal=True), (q, k, v), q)

    return {
        "forward": lambda: warm(128, 128, is_causal=True),
        "forward, recorded for autograd": lambda: warm(128, 128, True, is_causal=True),
        "decoding, keys split": lambda: warm(1, 2048),
        "forward with a causal mask_mod": lambda: warm(128, 128, **causal),
        "forward with a padding mask": lambda: masked(1),
        "forward with a full mask": lambda: masked(128),
        "forward with dropout": lambda: warm(128, 128, dropout_p=0.1),
        "forward and backward": lambda: [
            partial(both_directions, *operands(128, 128, True)) for _ in range(calls)
        ],
        "decoding, a new length each call": lambda: [
            partial(attention, *operands(1, next(lengths))) for _ in range(NEW_LENGTHS)
        ],
    }


def microseconds(calls: list[Call]) -> float:
    """The median call's."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main(rounds: int = 15, calls: int = 50) -> None:
    functions = {
        "attention": sdpa_graph.attention,
        "Fp8Attention": sdpa_graph.Fp8Attention(),
        "PyTorch": F.scaled_dot_product_attention,
    }
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):  # no FP8 matmuls
        del functions["Fp8Attention"]
    sides = [cases(function, calls) for function in functions.values()]
    where = torch.cuda.get_device_name() if DEVICE == "cuda" else "the CPU, work included"
    print(f"median µs a call on {where}, torch {torch.__version__}")
    print(f"{'':34}", *(f"{name:>14}" for name in functions), sep="")
    for name in sides[0]:
        times = [[microseconds(side[name]()) for side in sides] for _ in range(1 + rounds)]
        medians = (statistics.median(column) for column in zip(*times[1:], strict=True))
        print(f"{name:34}", *(f"{median:14.1f}" for median in medians), sep="")


if __name__ == "__main__":
    typer.run(main)
