"""Trains a small GPT on one long sequence of packed documents, whose tokens and weights the ranks share.

    torchrun --standalone --nproc-per-node 4 examples/train_long_context.py

Every other layer has a window and sinks. The loss is the same with any number of ranks. It runs on GPUs or on CPUs.
"""

from __future__ import annotations

import argparse
import os
import random
import time
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from fusedops.distributed import ring_attention, shard_sequence

HEAD_DIM = 64


def draw_documents(draw: random.Random, tokens: int) -> list[bytes]:
    """Chapters of Python's language reference, with `tokens` predictions in all. The last is cut to fit."""
    documents, chapters = [], list(topics.values())
    while tokens:
        documents.append(draw.choice(chapters).encode()[: tokens + 1])
        tokens -= len(documents[-1]) - 1
    return documents


def rotate(x: Tensor, positions: Tensor) -> Tensor:
    angles = positions[:, None, None] * 10000 ** -torch.linspace(0, 1, HEAD_DIM // 2, device=x.device)
    first, second = x.float().chunk(2, -1)
    rotated = [first * angles.cos() - second * angles.sin(), first * angles.sin() + second * angles.cos()]
    return torch.cat(rotated, -1).to(x.dtype)


class Block(nn.Module):
    def __init__(self, heads: int, window: int | None) -> None:
        super().__init__()
        width, self.window = heads * HEAD_DIM, window
        self.qkv = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width))
        self.sinks = nn.Parameter(torch.zeros(heads)) if window else None
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, positions: Tensor, lengths: list[int]) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, HEAD_DIM)).unbind(2)
        q, k = rotate(q, positions), rotate(k, positions)
        out = ring_attention(
            q, k, v, causal=True, balanced=True, documents=lengths, window=self.window, sinks=self.sinks
        )
        x = x + self.project(out.flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, layers: int, heads: int, window: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, heads * HEAD_DIM)
        self.blocks = nn.ModuleList(Block(heads, None if layer % 2 else window) for layer in range(layers))
        self.head = nn.Sequential(nn.RMSNorm(heads * HEAD_DIM), nn.Linear(heads * HEAD_DIM, 256))

    def forward(self, tokens: Tensor, positions: Tensor, lengths: list[int]) -> Tensor:
        x = self.embedding(tokens)[None]
        for block in self.blocks:
            x = block(x, positions, lengths)
        return self.head(x[0])


def own_share(documents: list[bytes], device: torch.device) -> tuple[Tensor, Tensor, Tensor, list[int]]:
    """Returns this rank's tokens, targets and positions, and the lengths of all the documents."""
    lengths = [len(text) - 1 for text in documents]
    tokens = [byte for text in documents for byte in text[:-1]]
    targets = [byte for text in documents for byte in text[1:]]
    positions = [position for length in lengths for position in range(length)]
    share = shard_sequence(torch.tensor([tokens, targets, positions]), balanced=True, documents=lengths).to(device)
    return share[0], share[1], share[2], lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, help="in a step, over all ranks; default: 2048 on CPUs, 131072 on GPUs")
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)
    model = (GPT(8, 8, 1024) if on_gpu else GPT(2, 2, 64)).to(device)
    precision = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if on_gpu else MixedPrecisionPolicy()
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=precision)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    draw = random.Random(0)  # every rank draws the same documents
    for step in range(1, options.steps + 1):
        documents = draw_documents(draw, options.tokens or (131072 if on_gpu else 2048))
        tokens, targets, positions, lengths = own_share(documents, device)
        started = time.perf_counter()
        loss = F.cross_entropy(model(tokens, positions, lengths).float(), targets)
        loss.backward()  # FSDP averages the ranks' gradients, and all ranks have as many tokens
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach())
        if dist.get_rank() == 0:
            mean = total.item() / dist.get_world_size()
            print(f"step {step:3}  loss {mean:.4f}  {(time.perf_counter() - started) * 1e3:.0f} ms", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
