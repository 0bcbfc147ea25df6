"""Latent decoding against the card's limits: the rate of a copy at 16 heads, and 550 TFLOP/s at 128."""

from __future__ import annotations

import functools
import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import fusedops
from fusedops.fmha import attn_bias as masks

from .cases import BF16
from .results import Row
from .timing import Call, device_us

_KEY_DIM, _VALUE_DIM, _PAGE = 576, 512, 64
_WANTED_TFLOPS = 550
SHAPES = [(128, 4096), (128, 8192), (64, 16384), (32, 32768)]
"""The batch, and the keys of each sequence."""


def _attend(backend: str, q: Tensor, cache: Tensor, mask: Any) -> Tensor:
    with fusedops.backend(backend):
        return fusedops.memory_efficient_attention_forward(q, cache, cache[..., :_VALUE_DIM], mask)


def calls_for(lengths: Sequence[int], heads: int, tokens: int, spread: float = 1) -> dict[str, Call]:
    """On pages in random order, once the kernels have been seen to agree with plain operations on one sequence."""
    batch, padding = len(lengths), -(-max(lengths) // _PAGE) * _PAGE
    q = torch.randn(1, batch * tokens, heads, _KEY_DIM, dtype=BF16, device="cuda") * spread
    cache = torch.randn(1, batch * padding, 1, _KEY_DIM, dtype=BF16, device="cuda")
    table = torch.randperm(batch * padding // _PAGE, device="cuda").int().view(batch, -1)
    padded = masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens([tokens] * batch, padding, list(lengths))
    mask = padded.make_paged(table, _PAGE, masks.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask)
    calls: dict[str, Call] = {name: functools.partial(_attend, name, q, cache, mask) for name in ("hopper", "triton")}

    keys = cache.view(-1, _PAGE, 1, _KEY_DIM)[table[-1]].flatten(0, 1)[None, : lengths[-1]]
    expected = _attend("torch", q[:, -tokens:].float(), keys.float(), masks.LowerTriangularFromBottomRightMask())
    for name, call in calls.items():
        last = torch.as_tensor(call())[:, -tokens:]
        assert (last - expected).norm() < 0.01 * expected.norm(), f"{name} is wrong"
    return calls


def row(direction: str, lengths: Sequence[int], heads: int, tokens: int, spread: float = 1) -> Row:
    calls, keys = calls_for(lengths, heads, tokens, spread), sum(lengths)
    flops = 2 * keys * heads * tokens * (_KEY_DIM + _VALUE_DIM)
    if direction != "arithmetic":
        half_of_cache = torch.empty(keys * _KEY_DIM, dtype=torch.uint8, device="cuda")  # it is read and written
        calls["a copy of its bytes" if direction == "memory" else "copy"] = half_of_cache.clone
    us = device_us(calls)
    if direction == "arithmetic":
        us[f"at {_WANTED_TFLOPS} TFLOP/s"] = flops / _WANTED_TFLOPS / 1e6
    cache = f"cache {lengths[0]}" if min(lengths) == max(lengths) else f"ragged, {keys} keys"
    name = f"batch {len(lengths)} {cache}, {heads} heads x {tokens}{', sharp' * (spread > 1)}"
    return Row(direction, name, us, flops)


def rows() -> Iterator[Row]:
    for direction, heads, tokens in (("memory", 16, 1), ("arithmetic", 128, 2)):
        for batch, keys in SHAPES:
            yield row(direction, [keys] * batch, heads, tokens)
    generator = random.Random(0)
    ragged = [min(int(generator.lognormvariate(8, 1)) + 4, 32768) for _ in range(100)]
    yield row("other", ragged, 16, 1)
    yield row("other", ragged, 128, 2)
    yield row("other", [327680] * 16, 16, 1)
    yield row("other", [32768], 16, 1)
    yield row("other", [5003] * 96, 128, 1)
    yield row("other", [8192] * 64, 32, 4)
    yield row("other", [8192] * 64, 128, 2, spread=9)
