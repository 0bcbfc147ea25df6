"""Trains a small GPT on packed documents, once with fusedops and once with PyTorch's attention.

The text is the docstrings of Python's standard library, read as bytes. Each step packs whole
documents end to end, and no token may look into another document. PyTorch's function needs a dense
mask for that; fusedops needs only the lengths.
"""

from __future__ import annotations

import argparse
import ast
import copy
import random
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops
from fusedops.fmha.attn_bias import BlockDiagonalCausalMask

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


class Size(NamedTuple):
    layers: int
    heads: int
    head_dim: int
    longest: int
    tokens: int
    steps: int


SIZES = {"cpu": Size(2, 4, 32, 256, 1536, 120), "cuda": Size(6, 8, 64, 2048, 16384, 200)}


def documents() -> list[bytes]:
    found = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if (
                isinstance(node, (ast.Module, ast.ClassDef, ast.FunctionDef))
                and len(text := ast.get_docstring(node) or "") > 40
            ):
                found.append(text.encode())
    if not found:
        sys.exit("this Python has no standard library sources to read")
    return found


def batches(texts: list[bytes], size: Size) -> Iterator[list[bytes]]:
    """Each holds exactly `size.tokens` predictions; the last document is cut to fit."""
    draw = random.Random(0)
    for _ in range(size.steps):
        batch, room = [], size.tokens
        while room:
            batch.append(draw.choice(texts)[: min(size.longest, room) + 1])
            room -= len(batch[-1]) - 1
        yield batch


def with_fusedops(lengths: list[int], device: torch.device) -> Attention:
    mask = BlockDiagonalCausalMask.from_seqlens(lengths, device=device)
    return lambda q, k, v: fusedops.memory_efficient_attention(q, k, v, mask)


def with_pytorch(lengths: list[int], device: torch.device) -> Attention:
    document = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device)
    mask = (document[:, None] == document).tril_()

    def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)

    return attention


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.heads * size.head_dim, size.heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, attention: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        x = x + self.project(attention(q, k, v).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width = size.heads * size.head_dim
        self.token, self.position = nn.Embedding(256, width), nn.Embedding(size.longest, width)
        self.blocks = nn.ModuleList(Block(size) for _ in range(size.layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        x = (self.token(tokens) + self.position(positions))[None]
        for block in self.blocks:
            x = block(x, attention)
        return self.head(x[0])


class Trainer:
    def __init__(self, model: GPT, make_attention: Callable[[list[int], torch.device], Attention]) -> None:
        self.model, self.make_attention = model, make_attention
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=0.4 / model.token.embedding_dim, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, batch: list[bytes], device: torch.device) -> None:
        lengths = [len(text) - 1 for text in batch]
        tokens, targets = (
            torch.tensor([byte for text in batch for byte in text[part]], device=device)
            for part in (slice(-1), slice(1, None))
        )
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device)
        started = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = F.cross_entropy(self.model(tokens, positions, self.make_attention(lengths, device)), targets)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=SIZES, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, help="default: 120 on a CPU, 200 on a GPU")
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 1:
        parser.error(f"--steps must be at least 1, got {arguments.steps}")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: PyTorch finds no GPU")
    device, size = torch.device(arguments.device), SIZES[arguments.device]
    size = size._replace(steps=arguments.steps or size.steps)

    torch.manual_seed(0)
    model, texts = GPT(size).to(device), documents()
    millions = sum(p.numel() for p in model.parameters()) / 1e6
    trainers = {"fusedops": Trainer(model, with_fusedops), "PyTorch": Trainer(copy.deepcopy(model), with_pytorch)}
    print(f"{millions:.1f}M parameters, {len(texts)} documents, {size.tokens} tokens a step")
    sample = torch.empty(
        1,
        size.tokens,
        size.heads,
        size.head_dim,
        device=device,
        dtype=torch.bfloat16 if device.type == "cuda" else None,
    )
    lengths = [len(text) - 1 for text in next(batches(texts, size))]
    chosen = fusedops.explain(sample, sample, sample, BlockDiagonalCausalMask.from_seqlens(lengths, device=device))
    print(f"backends on {device}: {chosen.forward} forward, {chosen.backward} backward")

    for step, batch in enumerate(batches(texts, size), 1):
        for trainer in trainers.values():
            trainer.step(batch, device)
        losses = "  ".join(f"{name} {trainer.losses[-1]:.3f}" for name, trainer in trainers.items())
        print(
            f"\r[{'#' * (30 * step // size.steps):<30}] {step}/{size.steps}  loss: {losses}",
            end="",
            file=sys.stderr,
            flush=True,
        )

    print(file=sys.stderr)
    print(f"{'attention':<10}{'first loss':>12}{'last 10':>10}{'step':>12}")
    for name, trainer in trainers.items():
        late, step_ms = statistics.mean(trainer.losses[-10:]), statistics.median(trainer.seconds) * 1e3
        print(f"{name:<10}{trainer.losses[0]:>12.3f}{late:>10.3f}{step_ms:>9.1f} ms")


if __name__ == "__main__":
    main()
