"""Draws the pictures of the docs: `python -m benchmarks.charts`. Needs matplotlib."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from . import report, results

_DOCS = Path(__file__).parent.parent / "docs"
_GROUPS = {
    "whole models": ("models", "step"),
    "long, forward": ("long", "forward"),
    "long, backward": ("long", "backward"),
    "vision, forward": ("vision", "forward"),
    "vision, backward": ("vision", "backward"),
    "packed, forward": ("packed", "forward"),
    "packed, backward": ("packed", "backward"),
    "bias, dropout, float32, forward": ("extras", "forward"),
    "bias, dropout, float32, backward": ("extras", "backward"),
    "FlexAttention, forward": ("flex", "forward"),
    "FlexAttention, backward": ("flex", "backward"),
    "decoding": ("decode", "full"),
    "an engine's step": ("serving", "step"),
    "real activations": ("activations", "real"),
    "latent attention": ("latent", "forward"),
    "top-k latent attention": ("top-k", "latent"),
    "8 bits": ("fp8", "forward"),
    "2:4 pruning": ("sparse24", "prune"),
    "2:4 product": ("sparse24", "product"),
    "2:4 fused MLP": ("fused", "weights"),
    "2:4, up to 64 tokens": ("frozen", "product"),
    "indexing": ("indexing", "both"),
}


def _random_groups() -> dict[str, tuple[str, str]]:
    return {
        f"{report.RANDOM_SUITES[suite][0].lower()}, {row.direction}": (suite, row.direction)
        for suite in report.RANDOM_SUITES
        for row in results.load(suite)[1]
    }


def draw_ratios(groups: dict[str, tuple[str, str]], name: str) -> None:
    """Draws every saved row of each group, which is a suite and a direction."""
    figure = Figure((7, 0.9 + 0.24 * len(groups)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="the fastest peer's time over ours")
    for height, (suite, direction) in enumerate(groups.values()):
        ratios = [
            row.best_peer / row.ours for row in results.load(suite)[1] if row.direction == direction and row.best_peer
        ]
        axes.scatter(ratios, [height] * len(ratios), 22, ["C0" if ratio >= 1 else "C3" for ratio in ratios], alpha=0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(groups)), groups)
    ticks = [tick for tick in (0.5, 0.75, 1, 1.5, 2, 3, 5, 10) if tick < axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.set_ylim(len(groups) - 0.5, -0.5)
    figure.savefig(_DOCS / f"images/{name}.png", dpi=110)


def draw_patterns() -> None:
    """With the code that stands under the picture."""
    torch.manual_seed(0)
    names: dict[str, Any] = {}
    for block in re.findall(r"```python\n(.*?)```", (_DOCS / "flex.md").read_text(), re.DOTALL):
        exec(block, names)
    names["figure"].savefig(_DOCS / "images/patterns.png", dpi=90)


if __name__ == "__main__":
    draw_ratios(_GROUPS, "ratios")
    draw_ratios(_random_groups(), "random_calls")
    draw_patterns()
