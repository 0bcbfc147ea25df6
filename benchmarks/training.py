"""Whole training steps, in bf16 with AdamW, that differ only in their attention."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops

from . import peers
from .cases import Case, document_lengths, packed
from .results import WITH_TORCH_UNBIND, Row

Packed = Callable[[Tensor], Tensor]
"""Attention over `[batch, length, 3, heads, dim]`."""


class _Block(nn.Module):
    def __init__(self, heads: int, dim: int) -> None:
        super().__init__()
        width, self.heads = heads * dim, heads
        self.qkv, self.project = (
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)),
            nn.Linear(width, width),
        )
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attention: Packed) -> Tensor:
        x = x + self.project(attention(self.qkv(x).unflatten(-1, (3, self.heads, -1))).flatten(2))
        return x + self.mlp(x)


class _Transformer(nn.Module):
    def __init__(self, embed: nn.Module, case: Case, layers: int, classes: int) -> None:
        super().__init__()
        width = case.heads * case.dim
        self.embed, self.position, self.pooled = (
            embed,
            nn.Parameter(torch.randn(case.length, width) * 0.02),
            not case.causal,
        )
        self.blocks = nn.ModuleList(_Block(case.heads, case.dim) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, inputs: Tensor, attention: Packed) -> Tensor:
        x = self.embed(inputs) + self.position
        for block in self.blocks:
            x = block(x, attention)
        return self.head(x[:, 0] if self.pooled else x[0])


def _attentions(case: Case) -> dict[str, Packed]:
    found = peers.contenders(case)
    mask = None
    if case.lengths:
        document = torch.arange(len(case.lengths)).repeat_interleave(torch.tensor(case.lengths)).cuda()
        mask = (document[:, None] == document).tril_()

    def pytorch(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return peers.pytorch_attention(q, k, v, attn_mask=mask)

    def after(unbind: Callable[[Tensor, int], Sequence[Tensor]], attention: peers.Attention) -> Packed:
        return lambda qkv: attention(*unbind(qkv, 2))

    chosen = {
        "auto": after(fusedops.unbind, found["auto"]),
        WITH_TORCH_UNBIND: after(torch.unbind, found["auto"]),
        "PyTorch": after(torch.unbind, pytorch),
    }
    if xops := peers.xformers():
        chosen["xFormers"] = after(xops.unbind, found["FA3"])
    return chosen | ({"PyTorch varlen": after(torch.unbind, found["FA2"])} if case.lengths else {})


def _measure(title: str, case: Case, model: nn.Module, inputs: Tensor, targets: Tensor) -> Row:
    optimizer = torch.optim.AdamW(model.bfloat16().parameters(), lr=0.0, fused=True)

    def step(attention: Packed) -> float:
        loss = F.cross_entropy(model(inputs, attention).float(), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    steps: dict[str, Callable[[], float]] = {
        name: functools.partial(step, attention) for name, attention in _attentions(case).items()
    }
    losses = {name: run() for name, run in steps.items()}
    if not all(abs(loss - losses["PyTorch"]) < 0.02 for loss in losses.values()):
        raise AssertionError(f"the losses of {title} disagree: {losses}")
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _, (name, run) in itertools.product(range(5), steps.items()):
        started = time.perf_counter()
        run()
        seconds[name].append(time.perf_counter() - started)
    size = sum(parameter.numel() for parameter in model.parameters())
    return Row(
        "step",
        f"{title}, {size / 1e6:.0f}M parameters",
        {name: statistics.median(x) * 1e6 for name, x in seconds.items()},
    )


def steps() -> Iterator[Row]:
    with torch.device("cuda"):
        vit = _Transformer(nn.Linear(3 * 16 * 16, 1024), images := Case(128, 197, 16, 64), 24, 1000)
        patches, labels = torch.randn(128, 197, 768).bfloat16(), torch.randint(1000, (128,))
    yield _measure("ViT-L/16, 128 images", images, vit, patches, labels)

    lengths = document_lengths(16)
    with torch.device("cuda"):
        decoder = _Transformer(nn.Embedding(32000, 2048), text := packed("", lengths, 16, 128, causal=True), 18, 32000)
        tokens = torch.randint(32000, (1, text.length + 1))
    yield _measure(f"decoder, 16 documents of {text.length} tokens", text, decoder, tokens[:, :-1], tokens[0, 1:])
