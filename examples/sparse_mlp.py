"""Trains an MLP language model three ways: dense, with 2:4 weights, and with 2:4 activations.

It predicts the next byte of the Python language reference, which ships with Python. Parameters are
float32, and on a GPU the steps run under bfloat16 autocast.
"""

from __future__ import annotations

import argparse
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops

CONTEXT = 16
KINDS = ("dense", "2:4 weights", "2:4 activations")
Curve = dict[int, float]


class Block(nn.Module):
    def __init__(self, width: int, sparse_activations: bool) -> None:
        super().__init__()
        self.sparse_activations, self.norm = sparse_activations, nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.up(self.norm(x))
        return x + self.down(F.gelu(fusedops.sparsify24(hidden) if self.sparse_activations else hidden))


def build(kind: str, width: int) -> nn.Module:
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Block(width, kind == "2:4 activations") for _ in range(3)))
    if kind == "2:4 weights":
        fusedops.sparsify_linears(blocks)
    embed = nn.Embedding(256, width // CONTEXT)
    return nn.Sequential(embed, nn.Flatten(), blocks, nn.RMSNorm(width), nn.Linear(width, 256))


def windows(device: str) -> tuple[Tensor, Tensor]:
    """For training and for validation. Repeated paragraphs count once, and every tenth is held out."""
    paragraphs = list(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    texts = ("\n\n".join(text for i, text in enumerate(paragraphs) if (i % 10 == 0) == held) for held in (False, True))
    training, held_out = (torch.tensor(list(text.encode()), device=device).unfold(0, CONTEXT + 1, 1) for text in texts)
    return training, held_out


def train(kind: str, device: str, steps: int) -> tuple[Curve, float]:
    """The validation loss by step, and the median milliseconds of a step."""
    on_gpu = device != "cpu"
    width, batch, rate = (2048, 16384, 5e-4) if on_gpu else (64, 256, 1e-2)
    model, (training, held_out) = build(kind, width).to(device), windows(device)
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps + 1)

    def loss_on(rows: Tensor) -> Tensor:
        with torch.autocast(torch.device(device).type, torch.bfloat16, enabled=on_gpu):
            return F.cross_entropy(model(rows[:, :-1]), rows[:, -1])

    curve, seconds = {}, []
    for step in range(steps + 1):
        if step % max(steps // 20, 1) == 0 or step == steps:
            with torch.no_grad():
                curve[step] = loss_on(held_out[:: max(len(held_out) // batch, 1)]).item()
        started = time.perf_counter()
        loss = loss_on(training[torch.randint(len(training), (batch,), device=device)])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        loss.item()
        seconds.append(time.perf_counter() - started)
    return curve, statistics.median(seconds) * 1e3


def plot(runs: dict[str, tuple[Curve, float]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="step", ylabel="validation loss (nats a byte)")
    for kind, (curve, milliseconds) in runs.items():
        axes.plot(list(curve)[1:], list(curve.values())[1:], label=f"{kind}, {milliseconds:.1f} ms a step")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--plot", type=Path, help="where to draw the loss curves; needs matplotlib")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    runs = {kind: train(kind, arguments.device, arguments.steps) for kind in KINDS}
    for kind, (curve, milliseconds) in runs.items():
        print(f"{kind:<16} loss {curve[0]:.3f} -> {curve[arguments.steps]:.3f}  step {milliseconds:.1f} ms")
    if arguments.plot:
        plot(runs, "CPU" if arguments.device == "cpu" else torch.cuda.get_device_name(arguments.device), arguments.plot)


if __name__ == "__main__":
    main()
