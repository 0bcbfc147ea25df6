"""Block-causal video attention with a learned relative bias, in fusedops and in PyTorch's FlexAttention.

A patch sees its own frame and all earlier ones. The bias depends on how far apart two patches are in time, in height
and in width. It starts at zero, and learns to copy each patch from the frame before.
"""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention as pytorch_flex_attention

import fusedops

REACH = 3
"""Distances beyond this share a bias."""
STEPS = 8


class Video(NamedTuple):
    frames: int
    side: int
    heads: int

    @property
    def patches(self) -> int:
        """Of one frame."""
        return self.side**2


def distance(a: Tensor, b: Tensor) -> Tensor:
    return (a - b).clamp(-REACH, REACH) + REACH


def relative_bias(video: Video, table: Tensor) -> Callable[..., Tensor]:
    side, patches = video.side, video.patches

    def score_mod(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        frames = distance(query // patches, key // patches)
        rows = distance(query // side % side, key // side % side)
        return score + table[head, frames, rows, distance(query % side, key % side)]

    return score_mod


def median_ms(step: Callable[[], Tensor]) -> float:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        step().sum().item()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds) * 1e3


def main() -> None:
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    video = Video(frames=8, side=32, heads=8) if on_gpu else Video(frames=4, side=10, heads=2)
    patches, length = video.patches, video.frames * video.patches
    mask = fusedops.create_block_mask(
        lambda b, h, q, k: q // patches >= k // patches, None, None, length, length, device
    )
    print(fusedops.flex.format_tiles(mask, width=16))

    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, video.heads, length, 64, device=device, dtype=dtype)
    table = torch.zeros(video.heads, *[2 * REACH + 1] * 3, device=device, requires_grad=True)
    score_mod = relative_bias(video, table)
    verdict = fusedops.flex.explain(q, k, v, score_mod, mask)
    print(f"{verdict.forward} forward, {verdict.backward} backward")

    def loss_with(attention: Callable[..., Tensor]) -> Tensor:
        out = attention(q, k, v, score_mod, mask)
        return (out[:, :, patches:].float() - v[:, :, :-patches]).square().mean()

    optimiser = torch.optim.Adam([table], lr=0.5)
    for step in range(STEPS):
        optimiser.zero_grad()
        loss = loss_with(fusedops.flex_attention)
        loss.backward()
        optimiser.step()
        if step in (0, STEPS - 1):
            print(f"step {step:<3} loss {loss.item():.4f}")

    # On a CPU, PyTorch's has no backward pass.
    table.requires_grad_(on_gpu)
    theirs: Callable[..., Any] = pytorch_flex_attention
    if on_gpu:  # with more stages, its loads from the table do not fit in shared memory
        theirs = functools.partial(torch.compile(theirs), kernel_options={"num_stages": 1})
    for name, attention in (("fusedops", fusedops.flex_attention), ("PyTorch", theirs)):

        def run(attention: Callable[..., Tensor] = attention) -> Tensor:
            loss = loss_with(attention)
            return torch.autograd.grad(loss, table)[0] if on_gpu else loss

        print(f"{name:<8} loss {loss_with(attention).item():.6f}  {median_ms(run):.1f} ms")


if __name__ == "__main__":
    main()
