"""The shapes that are measured."""

from __future__ import annotations

import random
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

FP16, BF16 = torch.float16, torch.bfloat16
_NAMES = {FP16: "fp16", BF16: "bf16", torch.float32: "fp32"}


class Case(NamedTuple):
    batch: int
    length: int
    heads: int
    dim: int
    dtype: torch.dtype = BF16
    causal: bool = False
    window: int = 0
    kv_heads: int = 0
    kv_length: int = 0
    value_dim: int = 0
    lengths: tuple[int, ...] = ()
    """Of packed sequences."""
    title: str = ""
    spread: float = 1.0
    """The standard deviation of q, k and v."""

    def __str__(self) -> str:
        length = f"{self.length}:{self.kv_length}" if self.kv_length else self.length
        heads = f"{self.heads}/{self.kv_heads}" if self.kv_heads else self.heads
        dim = f"{self.dim}/{self.value_dim}" if self.value_dim else self.dim
        shape = f"{self.title} H{heads} K{dim}" if self.title else f"{self.batch}x{length}x{heads}x{dim}"
        mask = f" window {self.window}" if self.window else " causal" * self.causal
        return f"{shape} {_NAMES[self.dtype]}{mask}"

    def tensors(self) -> list[Tensor]:
        """q, k, v and the output's gradient."""
        keys, value_dim = (
            (self.batch, self.kv_length or self.length, self.kv_heads or self.heads),
            self.value_dim or self.dim,
        )
        queries = (self.batch, self.length, self.heads)
        shapes = ((*queries, self.dim), (*keys, self.dim), (*keys, value_dim), (*queries, value_dim))
        *inputs, d_out = (torch.randn(shape, dtype=self.dtype, device="cuda") for shape in shapes)
        return [*(x.mul_(self.spread) for x in inputs), d_out]

    def mask(self, masks: ModuleType) -> Any:
        """Built from either library's `attn_bias` module."""
        if self.lengths:
            packed = masks.BlockDiagonalMask.from_seqlens(list(self.lengths))
            return (
                packed.make_local_attention(self.window)
                if self.window
                else packed.make_causal()
                if self.causal
                else packed
            )
        if self.window:
            return masks.LowerTriangularFromBottomRightLocalAttentionMask(self.window)
        return masks.LowerTriangularMask() if self.causal else None

    @property
    def flops(self) -> float:
        """Of the forward pass; the backward counts as 2.5 times that."""

        def pairs(n: int) -> float:
            reach = min(self.window or n, n)
            return reach * (n - reach / 2) if self.causal else n * (self.kv_length or n)

        return (
            2
            * sum(map(pairs, self.lengths or [self.length] * self.batch))
            * self.heads
            * (self.dim + (self.value_dim or self.dim))
        )


def document_lengths(count: int, seed: int = 0) -> tuple[int, ...]:
    """Log-normal with a median near 545, and at most 8192."""
    draw = random.Random(seed)
    return tuple(min(max(round(draw.lognormvariate(6.3, 1.0)), 1), 8192) for _ in range(count))


def packed(title: str, lengths: tuple[int, ...], heads: int, dim: int, causal: bool = False, window: int = 0) -> Case:
    return Case(1, sum(lengths), heads, dim, causal=causal, window=window, lengths=lengths, title=title)


LONG = [
    Case(16384 // length, length, 2048 // dim, dim, causal=causal)
    for dim in (64, 128, 256)
    for length in (1024, 4096, 16384)
    for causal in (False, True)
] + [Case(*shape, causal=True) for shape in ((1, 2048, 4, 128), (2, 4096, 8, 128), (8, 2048, 20, 128))]

SHARP = [case._replace(spread=3.0) for case in LONG]

DETERMINISTIC = [
    *(case for case in LONG if case.heads * case.dim == 2048 and case.dim <= 128),
    Case(4, 4096, 8, 256, causal=True),
    Case(2, 2048, 16, 128, causal=True, kv_heads=1),
    Case(4, 4096, 32, 128, causal=True, kv_heads=8),
    Case(1, 8192, 32, 128, causal=True, kv_heads=8),
    Case(2, 4096, 32, 128, causal=True, kv_heads=8),
    Case(2, 8192, 32, 128, causal=True, kv_heads=4),
    Case(1, 16384, 32, 128, causal=True, kv_heads=8, window=4096),
    Case(32, 197, 16, 64),
]

_VISION_SHAPES = """
    384x197x1x88 1024x197x1x64 32x197x16x80 32x197x16x64 32x197x16x128 16x197x16x88 1024x82x8x64 150x256x16x64
    1x4096x16x40 4x4096x16x40 4x4096x16x80 1x16384x16x80 16x128x16x32 16x512x16x16 16x1024x16x32 16x1024x16x160
"""
VISION = [Case(b, m, h, k, FP16) for b, m, h, k in (map(int, shape.split("x")) for shape in _VISION_SHAPES.split())]

_DOCUMENTS = document_lengths(32)
PACKED = [
    packed("crops 128x197+512x37", (197,) * 128 + (37,) * 512, 16, 64),
    packed(f"32 documents ({sum(_DOCUMENTS)} tokens)", _DOCUMENTS, 32, 128, causal=True),
    Case(2, 16384, 16, 128, causal=True, window=1024),
]

_SWEPT = (50, 100, 160, 257, 300, 384, 577, 730, 1100, 1370, 2500, 5000)
SWEEP = [
    Case(max(16384 // length, 1), length, 16, dim, dtype, causal)
    for dim, dtype, causal in ((48, FP16, False), (64, BF16, False), (112, FP16, True), (128, BF16, False))
    for length in _SWEPT
]

_TINY = tuple(random.Random(0).choices(range(33), k=20000))
VARIED = [
    Case(4, 4096, 16, 128, FP16, causal=True),
    Case(4, 4096, 32, 128, causal=True, kv_heads=8),
    Case(1, 4096, 32, 128, causal=True, kv_heads=8),
    Case(2, 2048, 16, 128, causal=True, kv_heads=1),
    Case(3, 5500, 28, 128, causal=True, kv_heads=4),
    Case(1, 16384, 32, 128, causal=True, kv_heads=8, window=4096),
    Case(2, 8192, 32, 128, causal=True, kv_heads=4, window=1024),
    Case(1, 4608, 16, 128, kv_heads=4),
    packed("32 documents", _DOCUMENTS, 32, 128, causal=True)._replace(kv_heads=8),
    Case(4, 4096, 16, 192, causal=True, value_dim=128),
    Case(4, 4096, 16, 192, causal=True),
    Case(1, 16384, 8, 192, causal=True),
    Case(1, 16384, 8, 256, causal=True, window=1024),
    Case(4, 4096, 16, 96, causal=True),
    Case(8, 1024, 12, 64, causal=True),
    Case(4, 4096, 16, 72),
    Case(4, 4096, 32, 64, causal=True, window=256),
    Case(2, 4096, 8, 40, FP16, kv_length=77),
    Case(32, 1024, 10, 64, FP16, kv_length=77),
    packed("20000 sequences of 0 to 32", _TINY, 4, 64, causal=True),
    packed("documents of 1 to 8192", (8192, 1, 3000, *document_lengths(24, seed=1)), 16, 64, causal=True),
    packed("24 documents up to 2048", tuple(min(n, 2048) for n in document_lengths(24)), 8, 256, causal=True),
    packed("32 documents", _DOCUMENTS, 16, 192, causal=True),
]

SUITES = {"long": LONG, "vision": VISION, "packed": PACKED, "sweep": SWEEP, "varied": VARIED}
