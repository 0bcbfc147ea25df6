"""Trains a small GPT with top-k attention, beside the same model with dense attention.

    python examples/train_sparse_attention.py --plot sparse.svg

Both share a first, dense stage. Then the indexers warm up: with the model frozen, they learn its attention weights over
all keys. After that each query attends only to the keys that its indexer selects, and both go on learning.
"""

from __future__ import annotations

import argparse
import copy
import time
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops

DENSE, WARMING_UP, SPARSE = "dense", "warming up", "sparse"


def rotate(x: Tensor) -> Tensor:
    """Rotary embedding of `[batch, length, heads, size]`."""
    positions = torch.arange(x.shape[1], device=x.device)[:, None, None]
    angles = positions * 10000 ** -torch.linspace(0, 1, x.shape[3] // 2, device=x.device)
    first, second = x.float().chunk(2, -1)
    rotated = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.cat(rotated, -1).to(x.dtype)


class Indexer(nn.Module):
    def __init__(self, width: int, heads: int = 2, size: int = 32) -> None:
        super().__init__()
        self.heads, self.size = heads, size
        self.vectors = nn.Linear(width, (heads + 1) * size)
        self.weights = nn.Linear(width, heads)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Its input is detached, so that its loss leaves the rest of the model alone."""
        vectors = rotate(self.vectors(x.detach()).unflatten(2, (-1, self.size)))
        return vectors[:, :, 1:], vectors[:, :, 0], self.weights(x.detach()) * self.size**-0.5


class Block(nn.Module):
    """All heads share one key and value, so a gathered key serves them all."""

    def __init__(self, width: int, heads: int, size: int, count: int) -> None:
        super().__init__()
        self.heads, self.count = heads, count
        self.norm, self.indexer = nn.RMSNorm(width), Indexer(width)
        self.qkv, self.project = nn.Linear(width, (heads + 2) * size), nn.Linear(heads * size, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, stage: str) -> tuple[Tensor, Tensor]:
        normed, index_loss = self.norm(x), x.new_zeros(())
        q, k, v = self.qkv(normed).unflatten(2, (self.heads + 2, -1)).split([self.heads, 1, 1], 2)
        q, k = rotate(q), rotate(k)
        if stage == SPARSE:
            index_q, index_k, weights = self.indexer(normed)
            indices = fusedops.select_keys(index_q, index_k, weights, self.count, causal=True)
            out = fusedops.sparse_attention(q, k, v, indices, causal=True)
            index_loss = fusedops.selection_loss(index_q, index_k, weights, q, k, indices)
        else:
            out = fusedops.memory_efficient_attention(q, k, v, fusedops.LowerTriangularMask())
        if stage == WARMING_UP:
            all_keys = torch.arange(x.shape[1], device=x.device).expand(*x.shape[:2], -1)
            index_q, index_k, weights = self.indexer(normed)
            index_loss = fusedops.selection_loss(index_q, index_k, weights, q, k, all_keys, causal=True)
        x = x + self.project(out.flatten(2))
        return x + self.mlp(x), index_loss


class Model(nn.Module):
    def __init__(self, width: int, heads: int, size: int, count: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(Block(width, heads, size, count) for _ in range(2))
        self.head = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 256))

    def forward(self, text: Tensor, stage: str) -> Tensor:
        """Returns the loss of the next byte, and the indexers' mean loss."""
        x, index_losses = self.embed(text[:, :-1]), []
        with torch.autocast("cuda", torch.bfloat16, enabled=text.is_cuda):
            for block in self.blocks:
                x, index_loss = block(x, stage)
                index_losses.append(index_loss)
        loss = F.cross_entropy(self.head(x).flatten(0, 1), text[:, 1:].flatten())
        return torch.stack([loss, torch.stack(index_losses).mean()])


def train(model: Model, batches: Tensor, stage: str) -> list[float]:
    optimizer, history = torch.optim.AdamW(model.parameters(), 1e-2 if stage == WARMING_UP else 2e-3), []
    for text in batches:
        losses = model(text, stage)
        optimizer.zero_grad()
        losses.sum().backward()
        if stage == WARMING_UP:
            for name, parameter in model.named_parameters():
                parameter.grad = parameter.grad if "indexer" in name else None
        optimizer.step()
        history.append(losses.detach())
    (first, first_index), (last, last_index) = history[0], torch.stack(history[-5:]).mean(0)
    print(f"{stage:<10} loss {first:.3f} -> {last:.3f}, indexers' loss {first_index:.3f} -> {last_index:.3f}")
    return torch.stack(history)[:, 0].tolist()


def milliseconds(model: Model, text: Tensor, stage: str) -> float:
    """Times both passes, after a step that compiles the kernels."""
    for _ in range(2):
        started = time.perf_counter()
        model(text, stage).sum().backward()
        torch.get_device_module(text.device).synchronize()
    return 1e3 * (time.perf_counter() - started)


def plot(path: str, losses: dict[str, list[float]], times: dict[str, dict[int, float]]) -> None:
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for stage in (DENSE, SPARSE):
        left.plot(losses[stage], label=stage, linewidth=1)
        right.loglog(list(times[stage]), list(times[stage].values()), "o-", base=2, label=stage)
    left.set(xlabel="step after the dense stage", ylabel="loss")
    right.set(xlabel="tokens", ylabel="milliseconds a step")
    left.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, help="of each stage; default: 150 on a GPU, 30 on a CPU")
    parser.add_argument("--plot", help="a file for the losses and the step times; needs matplotlib")
    arguments = parser.parse_args()
    on_gpu = arguments.device != "cpu"
    width, heads, size, count, length = (256, 64, 128, 128, 2048) if on_gpu else (64, 4, 16, 16, 128)
    steps = arguments.steps or (150 if on_gpu else 30)

    torch.manual_seed(0)
    corpus = torch.tensor(list("".join(topics.values()).encode()), device=arguments.device)
    starts = torch.randint(len(corpus) - length - 1, (3, steps, 4, 1), device=arguments.device)
    shared, warm_up, rest = corpus[starts + torch.arange(length + 1, device=arguments.device)]
    model = Model(width, heads, size, count).to(arguments.device)
    train(model, shared, DENSE)
    train(model, warm_up, WARMING_UP)
    losses = {stage: train(copy.deepcopy(model), rest, stage) for stage in (DENSE, SPARSE)}

    lengths = [length << doublings for doublings in range(6 if on_gpu else 3)]
    times = {stage: {n: milliseconds(model, corpus[None, : n + 1], stage) for n in lengths} for stage in losses}
    for n in lengths:
        print(f"{n:>6} tokens: dense {times[DENSE][n]:.1f} ms, sparse {times[SPARSE][n]:.1f} ms")
    if arguments.plot:
        plot(arguments.plot, losses, times)


if __name__ == "__main__":
    main()
