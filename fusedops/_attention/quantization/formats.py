"""The formats of quantised inputs, each with its layout and its definition in plain operations.

Those are 8 bits with scales, and xFormers' caches of int4 or FP8 codes in int32 words.
"""

from __future__ import annotations

import enum
import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_private import without_autocast
from ..mask import Mask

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
    starts = (mask.seqs.kv_start if of_keys else mask.seqs.q_start)[1 : len(scale)].clone()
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


TINY = 1e-12
ROTATED_DIMS = (16, 32, 64, 128, 256)
_CENTRE_SAMPLE = 128


class Format(enum.IntFlag):
    """Without BY_ROW or BY_TILE, a head has one scale."""

    INTEGER = 1
    """INT8, and not FP8."""
    ROTATED = 2
    CENTRED = 4
    """The mean of a sample of each head's rows is kept apart, as a shift."""
    BY_ROW = 8
    BY_TILE = 16
    """The codes then lie head by head, padded to whole tiles."""
    TRANSPOSED = 32
    """With BY_TILE, this lays each channel's codes together."""


class Quantized(NamedTuple):
    codes: Tensor
    scale: Tensor
    shift: Tensor
    """`[batch, 1, heads, dim]`, or empty."""


def tile_strides(shape: tuple[int, ...], transposed: bool) -> tuple[int, int, int, int]:
    """Returns the strides of codes with a scale for each tile."""
    _, length, heads, dim = shape
    padded = (length + SCALE_TILE - 1) // SCALE_TILE * SCALE_TILE
    row_stride, channel_stride = (1, padded) if transposed else (dim, 1)
    return heads * padded * dim, row_stride, padded * dim, channel_stride


def allocate(x: Tensor, form: Format) -> Quantized:
    batch, length, heads, dim = shape = x.shape
    dtype = torch.int8 if Format.INTEGER in form else FP8
    shift = x.new_empty((batch, 1, heads, dim) if Format.CENTRED in form else 0, dtype=torch.float32)
    if Format.BY_TILE not in form:
        scale = shift.new_empty((batch, length, heads) if Format.BY_ROW in form else (batch, heads))
        return Quantized(x.new_empty(shape, dtype=dtype), scale, shift)
    strides = tile_strides(shape, Format.TRANSPOSED in form)
    codes = x.new_empty(batch * strides[0], dtype=dtype).as_strided(shape, strides)
    return Quantized(codes, shift.new_empty(batch, (length + SCALE_TILE - 1) // SCALE_TILE, heads), shift)


@functools.cache
def rotation(dim: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A Hadamard matrix with scrambled signs, times `sqrt(dim)`. Cached keys depend on it, so it must never change."""
    signs = [[1 - ((i & j).bit_count() + (i**3 * 0x9E3779B1 >> 16)) % 2 * 2 for j in range(dim)] for i in range(dim)]
    with torch.inference_mode(False):
        return torch.tensor(signs, dtype=dtype, device=device)


def _largest(real: Tensor, form: Format) -> Tensor:
    """`[batch, rows or tiles or 1, heads]`. FP8 has a code for NaN, so there a shared scale overlooks such values."""
    sizes = real.abs()
    if Format.BY_ROW in form:
        return sizes.amax(3)
    sizes = (sizes if Format.INTEGER in form else sizes.nan_to_num(0, 0)).amax(3)
    if Format.BY_TILE in form:
        return F.pad(sizes, (0, 0, 0, -real.shape[1] % SCALE_TILE)).unflatten(1, (-1, SCALE_TILE)).amax(2)
    return sizes.amax(1, keepdim=True)


def quantize_plainly(x: Tensor, form: Format) -> Quantized:
    (_, length, _, dim), real, result = x.shape, x.float(), allocate(x, form)
    if Format.ROTATED in form:
        with without_autocast():
            real = real @ rotation(dim, x.dtype, x.device).float() * dim**-0.5
    if Format.CENTRED in form:
        sample = torch.arange(_CENTRE_SAMPLE, device=x.device) * length // _CENTRE_SAMPLE
        real = real - result.shift.copy_(real[:, sample].mean(1, keepdim=True))
    scale = _largest(real, form).clamp_min(TINY) / (127 if Format.INTEGER in form else 448)
    result.scale.copy_(scale.view(result.scale.shape))
    if Format.BY_TILE in form:
        scale = scale.repeat_interleave(SCALE_TILE, 1)[:, :length]
    scaled = real / scale[..., None]
    result.codes.copy_(scaled.nan_to_num(0).round() if Format.INTEGER in form else scaled)
    return result
