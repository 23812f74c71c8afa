"""Trains a small GPT on text, once for each kind of attention, and compares the loss curves.

Every run starts from the same weights and sees the same batches. The default text is the source
of Python's standard library, code and prose, read as bytes. The default sizes are for a GPU.
"""

import io
import json
import math
import sysconfig
import time
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from torch import nn
from torch.nn import functional as F

import sdpa_graph
from sdpa_graph.whole_files import check_writable, write_whole

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# Each entry makes the attention of one layer. Under tensor scaling, each has a history of its own.
ATTENTIONS = {
    "pytorch": lambda: F.scaled_dot_product_attention,
    # On a GPU no two runs add in the same order, so this shows the noise of the comparison.
    "pytorch-again": lambda: F.scaled_dot_product_attention,
    "bf16": lambda: sdpa_graph.attention,
    "fp8": sdpa_graph.Fp8Attention,
    "fp8-current": partial(sdpa_graph.Fp8Attention, "current"),
    "fp8-delayed": partial(sdpa_graph.Fp8Attention, "delayed"),
    "fp8-e4m3": partial(sdpa_graph.Fp8Attention, "current", fp8_format="e4m3"),
    "fp8-forward": partial(sdpa_graph.Fp8Attention, "current", fp8_backward=False),
    # Each token sees only itself, which shows how much of the loss is attention's to win.
    "none": lambda: lambda query, key, value, is_causal: value,
}


class Block(nn.Module):
    def __init__(self, width, head_size, attend):
        super().__init__()
        self.head_size, self.attend = head_size, attend
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x, cos, sin):
        q, k, v = self.qkv(normalised(x)).unflatten(-1, (3, -1, self.head_size)).unbind(2)
        q, k = (rotated(normalised(t).to(v.dtype), cos, sin) for t in (q, k))
        heads = self.attend(*(t.transpose(1, 2) for t in (q, k, v)), is_causal=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(normalised(x))))


def normalised(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


def rotated(x, cos, sin):
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


class Gpt(nn.Module):
    """Predicts the next byte. It has rotary positions, and normalises its queries and keys."""

    def __init__(self, settings, make_attention):
        super().__init__()
        width, size = settings.heads * settings.head_size, settings.head_size
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(
            Block(width, size, make_attention()) for _ in range(settings.layers)
        )
        self.unembed = nn.Linear(width, 256, bias=False)
        rates = 10_000 ** (-torch.arange(0, size, 2) / size)
        angles = torch.arange(settings.context).view(-1, 1, 1) * torch.cat([-rates, rates])
        self.register_buffer("cos", angles.cos().bfloat16())
        self.register_buffer("sin", angles.sin().bfloat16())

    def forward(self, windows):
        """The mean loss, in nats a byte."""
        with torch.autocast(DEVICE, torch.bfloat16):
            x = self.embed(windows[:, :-1].long())
            for block in self.blocks:
                x = block(x, self.cos, self.sin)
            logits = self.unembed(normalised(x))
        return F.cross_entropy(logits.float().flatten(0, 1), windows[:, 1:].long().flatten())


@dataclass(frozen=True)
class Settings:
    steps: int
    batch: int
    context: int
    layers: int
    heads: int
    head_size: int
    learning_rate: float
    seed: int


def standard_library():
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "encodings", "idlelib", "lib2to3"}
    files = sorted(path.relative_to(root) for path in root.rglob("*.py"))
    return b"".join((root / path).read_bytes() for path in files if left_out.isdisjoint(path.parts))


def batches_of(text, settings):
    """(training batches, held-out batches). Every twentieth window of the text is held out."""
    size, batch = settings.context + 1, settings.batch
    if len(text) < 20 * size:
        raise typer.BadParameter(
            f"it has {len(text)} bytes, and this context needs {20 * size}", param_hint="--text"
        )
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, size, size)
    is_held_out = torch.arange(len(windows)) % 20 == 0
    training, needed = windows[~is_held_out], settings.steps * batch
    generator = torch.Generator().manual_seed(settings.seed)
    epochs = range(math.ceil(needed / len(training)))
    order = torch.cat([torch.randperm(len(training), generator=generator) for _ in epochs])
    held_out = windows[is_held_out][: 16 * batch]
    return training[order[:needed]].to(DEVICE).split(batch), held_out.to(DEVICE).split(batch)


def clock():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def train(make_attention, settings, training, held_out):
    torch.manual_seed(settings.seed)
    model = Gpt(settings, make_attention).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    steps, warm_up, losses = settings.steps, settings.steps // 10, []
    for step, windows in enumerate(training):
        if step == warm_up:  # by now every kernel is compiled
            start = clock()
        share = min((step + 1) / (warm_up + 1), (steps - step) / (steps - warm_up))
        optimizer.param_groups[0]["lr"] = share * settings.learning_rate
        loss = model(windows)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    step_ms = 1e3 * (clock() - start) / (steps - warm_up)

    model.eval()
    with torch.no_grad():
        total = sum(model(windows) * len(windows) for windows in held_out)
    curve = torch.stack(losses)
    return {
        "final_loss": curve[-max(warm_up, 1) :].mean().item(),  # over the last tenth of the steps
        "held_out_loss": total.item() / sum(map(len, held_out)),
        "step_ms": step_ms,
        "losses": curve.tolist(),
    }


def plot(runs, path):
    """The curves, and how far each lies from the first. A point is a mean of some steps."""
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    curves = {name: torch.tensor(run["losses"]) for name, run in runs.items()}
    first = next(iter(curves))
    span = max(len(curves[first]) // 40, 1)
    means = {name: curve.unfold(0, span, span).mean(1) for name, curve in curves.items()}
    steps = [span * (n + 1) for n in range(len(means[first]))]
    for name, mean in means.items():
        (line,) = left.plot(steps, mean.tolist(), label=name, linewidth=1)
        if name != "none":
            gap = 100 * (mean / means[first] - 1)
            right.plot(steps, gap.tolist(), color=line.get_color(), linewidth=1)
    right.axhspan(-1, 1, color="0.93", zorder=0)
    left.set(xlabel="step", ylabel="training loss, nats a byte")
    right.set(xlabel="step", ylabel=f"% above {first}")
    left.legend(ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    write_whole(path, picture.getvalue())


def positive(help):
    return typer.Option(min=1, help=help)


def main(
    out: Annotated[Path, typer.Argument(help="The folder for losses.json and losses.svg.")],
    text: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A file to train on.")
    ] = None,
    attention: Annotated[
        list[str] | None,
        typer.Option(help=f"A run to make, of {', '.join(ATTENTIONS)}. The default is all."),
    ] = None,
    steps: Annotated[int, positive("Steps of the optimiser.")] = 600,
    batch: Annotated[int, positive("Windows of text a step.")] = 8,
    context: Annotated[int, positive("Bytes a window.")] = 4096,
    layers: Annotated[int, positive("Blocks of the model.")] = 4,
    heads: Annotated[int, positive("Heads a block.")] = 4,
    head_size: Annotated[int, positive("Features a head: an even number.")] = 128,
    learning_rate: Annotated[float, typer.Option(min=0, help="At its peak.")] = 1e-3,
    seed: Annotated[int, typer.Option(help="Of the weights and the order of the text.")] = 0,
):
    """Trains a small GPT with PyTorch's attention, and with sdpa_graph's in bf16 and FP8."""
    if unknown := set(attention or ()) - set(ATTENTIONS):
        message = f"{min(unknown)!r} is not one of {', '.join(ATTENTIONS)}"
        raise typer.BadParameter(message, param_hint="--attention")
    if head_size % 2:
        raise typer.BadParameter("rotary positions need an even size", param_hint="--head-size")
    settings = Settings(steps, batch, context, layers, heads, head_size, learning_rate, seed)
    corpus = text.read_bytes() if text else standard_library()
    batches = batches_of(corpus, settings)
    out.mkdir(parents=True, exist_ok=True)
    for name in ("losses.json", "losses.svg"):
        check_writable(out / name)

    machine = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
    epochs = steps * batch * context / (0.95 * len(corpus))
    print(f"{machine}, torch {torch.__version__}: {epochs:.2f} passes over {len(corpus):,} bytes")
    print(f"{'attention':14}{'final loss':>20}{'held-out loss':>20}{'ms a step':>12}")
    runs = {}
    for name in attention or ATTENTIONS:
        run = runs[name] = train(ATTENTIONS[name], settings, *batches)
        first = next(iter(runs.values()))
        cells = (
            f"{run[key]:.4f} ({run[key] / first[key] - 1:+.2%})".rjust(20)
            for key in ("final_loss", "held_out_loss")
        )
        print(f"{name:14}{''.join(cells)}{run['step_ms']:12.2f}", flush=True)

    report = {"machine": machine, "settings": asdict(settings), "runs": runs}
    write_whole(out / "losses.json", json.dumps(report).encode())
    plot(runs, out / "losses.svg")


if __name__ == "__main__":
    typer.run(main)
