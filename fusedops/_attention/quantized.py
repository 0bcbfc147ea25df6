"""The arithmetic of quantised inputs: 8 bits with scales, and xFormers' caches of int4 or FP8 codes in int32 words."""

from __future__ import annotations

import torch
from torch import Tensor

from .mask import Mask

FP8 = torch.float8_e4m3fn
SCALE_TILE = 128
"""The rows that share a scale, where a tensor has more than one scale but fewer than it has rows."""


def canonical_scale(scale: Tensor) -> Tensor:
    """`[batch or sequences, length, heads]`, each full or 1."""
    return scale.reshape(1, 1, -1) if scale.ndim < 2 else scale[:, None] if scale.ndim == 2 else scale


def without_tiles(scale: Tensor, length: int) -> Tensor:
    """A canonical scale for each tile becomes one for each row."""
    return scale if scale.shape[1] in (1, length) else scale.repeat_interleave(SCALE_TILE, 1)[:, :length]


def times_scale(x: Tensor, scale: Tensor) -> Tensor:
    batch, length, *_ = *x.shape, 1, 1
    scale = without_tiles(canonical_scale(scale), length)
    heads = scale.shape[2]
    return (x.reshape(batch, length, heads, x.shape[2:].numel() // max(heads, 1)) * scale[..., None]).reshape(x.shape)


def scales_by_row(scale: Tensor, mask: Mask, rows: int, of_keys: bool) -> Tensor:
    """Spreads the scales of packed sequences over their rows, on the device. Others stay as they are."""
    if mask.seqs is None or len(scale) == 1:
        return scale
    starts = (mask.seqs.kv_start if of_keys else mask.seqs.q_start)[1 : len(scale)]
    sequence = torch.searchsorted(starts, torch.arange(rows, dtype=torch.int32, device=scale.device), right=True)
    return scale[None, sequence, 0]


def scale_of_head(scale: Tensor, batch: int, heads: int) -> Tensor:
    """`[batch, heads]`, from a scale that is the same in every row."""
    return scale[:, 0, :, None].expand(batch, -1, heads // scale.shape[2]).flatten(1)


def _coefficients(words: Tensor) -> tuple[Tensor, ...]:
    return (
        words.clone(memory_format=torch.contiguous_format)
        .view(torch.float16)
        .float()
        .unflatten(-1, (-1, 2, 1))
        .unbind(-2)
    )


def decoded(words: Tensor, coefficients: Tensor | None, dim: int) -> Tensor:
    """A cache in float32. Without `coefficients`, it is int4 and each row starts with its own."""
    if coefficients is not None:
        codes = words.clone(memory_format=torch.contiguous_format).view(FP8).float().unsqueeze(-2)
    else:
        coefficients, packed = words.split([words.shape[-1] - dim // 8, dim // 8], -1)
        codes = packed[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=words.device) & 15
        codes = codes.reshape(*coefficients.shape, -1)
    scale, shift = _coefficients(coefficients)
    return (codes * scale + shift).flatten(-2)
