"""Stochastic depth over nested crops, as DINOv2 trains, timed with fusedops and with plain PyTorch.

Each residual branch runs on only some of the crops. `index_select_cat` gathers the kept ones of every
size into one packed sequence, and `scaled_index_add` adds the branch's result back, with its layer scale.
"""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusedops
from fusedops.fmha import BlockDiagonalMask

KEEP = 0.6


class Block(nn.Module):
    def __init__(self, width: int, fused: bool = True) -> None:
        super().__init__()
        self.fused = fused
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), fusedops.SwiGLU(width, 3 * width))
        self.scales = nn.Parameter(torch.full((2, width), 0.1))

    def attend(self, x: Tensor, shapes: list[tuple[int, int]]) -> Tensor:
        qkv = self.qkv(x).view(1, len(x), 3, -1, 64)
        if self.fused:
            mask = BlockDiagonalMask.from_seqlens([n for crops, n in shapes for _ in range(crops)], device=x.device)
            q, k, v = fusedops.unbind(qkv, 2)
            return self.project(fusedops.memory_efficient_attention(q, k, v, mask).view(x.shape))
        parts = qkv[0].split([crops * n for crops, n in shapes])
        split = (part.unflatten(0, shape).permute(2, 0, 3, 1, 4) for part, shape in zip(parts, shapes, strict=True))
        outs = [F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(-1, x.shape[1]) for q, k, v in split]
        return self.project(torch.cat(outs))

    def residual(
        self, crops: list[Tensor], branch: Callable[[Tensor, list[tuple[int, int]]], Tensor], scale: Tensor
    ) -> list[Tensor]:
        kept = [torch.randperm(len(x), device=x.device)[: int(KEEP * len(x))] for x in crops]
        shapes = [(len(index), x.shape[1]) for x, index in zip(crops, kept, strict=True)]
        if self.fused:
            packed = fusedops.index_select_cat([x.flatten(1) for x in crops], kept)
        else:
            packed = torch.cat([x[index].flatten() for x, index in zip(crops, kept, strict=True)])
        updates = branch(packed.view(-1, len(scale)), shapes).split([count * n for count, n in shapes])
        triples = [
            (x, index, update.unflatten(0, shape))
            for x, index, update, shape in zip(crops, kept, updates, shapes, strict=True)
        ]
        if self.fused:
            return [fusedops.scaled_index_add(x, index, update, scale, 1 / KEEP) for x, index, update in triples]
        return [x.index_add(0, index, update * scale, alpha=1 / KEEP) for x, index, update in triples]

    def forward(self, crops: list[Tensor]) -> list[Tensor]:
        crops = self.residual(crops, self.attend, self.scales[0])
        return self.residual(crops, lambda x, _: self.mlp(x), self.scales[1])


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    images, width, depth = (64, 1024, 8) if on_gpu else (2, 128, 2)
    fused = nn.Sequential(*(Block(width) for _ in range(depth))).to(device, dtype)
    plain = copy.deepcopy(fused)
    for block in plain.modules():
        if isinstance(block, Block):
            block.fused = False
    crops = [
        torch.randn(count * images, length, width, device=device, dtype=dtype) for count, length in ((2, 197), (8, 37))
    ]

    for name, model in (("fusedops", fused), ("PyTorch", plain)):
        seconds = []
        for _ in range(10):
            torch.manual_seed(0)
            started = time.perf_counter()
            loss = torch.stack([x.float().square().mean() for x in model([x.clone() for x in crops])]).sum()
            loss.backward()
            value = loss.item()
            seconds.append(time.perf_counter() - started)
        print(f"{name:<10} loss {value:.4f}  step {statistics.median(seconds) * 1e3:.1f} ms")


if __name__ == "__main__":
    main()
