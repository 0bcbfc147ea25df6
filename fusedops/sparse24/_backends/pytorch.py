"""Every step in plain PyTorch, for any device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import torch_private
from ..._runtime.device import Device
from .._format import ABSENT, ALGORITHMS, SQUARE, Algorithm, masks_shape, meta_shape, values_shape


def _padded(x: Tensor, multiple: int, value: float = 0) -> Tensor:
    return F.pad(x, (0, -x.shape[1] % multiple, 0, -x.shape[0] % multiple), value=value)


def ranked(x: Tensor, magnitude: bool) -> Tensor:
    """The indices of the last dimension from the highest rank down. NaN leads, and the lower index wins a tie."""
    keys = x.abs() if magnitude else torch.where(x.isnan(), torch.nan, x + 0.0)
    return keys.sort(dim=-1, descending=True, stable=True).indices


def to_tiles(x: Tensor) -> Tensor:
    down, across = x.shape[0] // 4, x.shape[1] // 4
    return x.reshape(down, 4, across, 4).transpose(1, 2).reshape(down * across, 4, 4)


def from_tiles(tiles: Tensor, rows: int, columns: int) -> Tensor:
    return tiles.reshape(rows // 4, columns // 4, 4, 4).transpose(1, 2).reshape(rows, columns)


def select(x: Tensor, algorithm: Algorithm) -> Tensor:
    """The mask, as booleans."""
    # Padding ranks last and follows the elements of its row and column, so it never takes their place.
    padded = _padded(x, 4, 0 if algorithm.magnitude else -torch.inf)
    tiles = to_tiles(padded)
    if algorithm.rule == "greedy":
        order = ranked(tiles.flatten(1), algorithm.magnitude)
    else:
        order = (ranked(tiles, algorithm.magnitude) + torch.arange(0, 16, 4, device=x.device)[:, None]).flatten(1)

    # A count of two bits for each row and each column, then the mask; the high bit of a count means "full".
    state = torch.full((len(tiles),), 0b0101 if algorithm.rule == "causal" else 0, device=x.device)
    for index in order.unbind(1):
        counts = 1 << (index // 4 * 2)
        if algorithm.both_ways:
            counts |= 256 << (index % 4 * 2)
        state += (counts | (1 << 16 << index)) * (state & 2 * counts == 0)
    keep = state[:, None] & (1 << torch.arange(16, 32, device=x.device)) != 0
    return from_tiles(keep, *padded.shape)[: x.shape[0], : x.shape[1]]


def to_bits(keep: Tensor) -> Tensor:
    """Each eight booleans of the last dimension as a byte, the first in its lowest bit."""
    return (keep.to(torch.uint8) << torch.arange(8, dtype=torch.uint8, device=keep.device)).sum(-1, dtype=torch.uint8)


def from_bits(octets: Tensor) -> Tensor:
    return (octets[..., None] >> torch.arange(8, dtype=torch.uint8, device=octets.device) & 1).bool()


def encode_masks(keep: Tensor) -> Tensor:
    down, across, _ = masks_shape(*keep.shape)
    blocks = _padded(keep, SQUARE).reshape(down, 2, 4, across, 2, 4).permute(0, 3, 1, 4, 2, 5)
    return to_bits(blocks.reshape(down, across, 8, 8))


def decode_masks(masks: Tensor, flipped: bool, rows: int, columns: int) -> Tensor:
    down, across, _ = masks.shape
    keep = from_bits(masks).reshape(down, across, 2, 2, 4, 4).permute(0, 2, 4, 1, 3, 5).reshape(8 * down, 8 * across)
    return (keep.t() if flipped else keep)[:rows, :columns]


def split(groups: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Groups of four as their two values and their nibble."""
    k0, k1, k2, _ = keep.unbind(-1)
    first = torch.where(k0, 0, torch.where(k1, 1, 2 * k2))
    second = torch.where(k0 & k1, 1, torch.where((k0 | k1) & k2, 2, 3))
    positions = torch.stack([first, second], -1)
    return torch.where(keep, groups, 0).gather(-1, positions), (first + 4 * second).to(torch.uint8)


def join(pairs: Tensor, nibbles: Tensor) -> Tensor:
    positions = torch.arange(4, dtype=torch.uint8, device=pairs.device)
    first, second = nibbles[..., None] & 3, nibbles[..., None] >> 2
    return torch.where(positions == first, pairs[..., :1], torch.where(positions == second, pairs[..., 1:], 0))


def _swizzled(values: Tensor) -> Tensor:
    """Its own inverse."""
    chunks = torch.arange(32, device=values.device)
    return values.reshape(values.numel() // 256, 32, 8)[:, chunks ^ chunks // 8].reshape(values.shape)


def meta_of(nibbles: Tensor) -> Tensor:
    """Packs the nibbles of a matrix of whole squares, `[rows, groups]`."""
    down, across, _ = shape = meta_shape(len(nibbles), 4 * nibbles.shape[1])
    octets = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).reshape(down, 8, 2, 8, across, 4, 2)
    return octets.permute(0, 4, 1, 3, 5, 2, 6).reshape(shape)


def nibbles_of(meta: Tensor) -> Tensor:
    down, across, _ = meta.shape
    octets = meta.reshape(down, across, 8, 8, 4, 2, 2).permute(0, 2, 5, 3, 1, 4, 6)
    return torch.stack([octets & 15, octets >> 4], -1).reshape(down * SQUARE, across * 16)


def _form(x: Tensor, keep: Tensor, wanted: bool, with_meta: bool) -> tuple[Tensor, Tensor]:
    absent = x.new_empty(ABSENT, dtype=torch.uint8)
    if not wanted:
        return x.new_empty(ABSENT), absent
    down, across, *_ = shape = values_shape(*x.shape)
    groups = (down, SQUARE, across, 16, 4)
    pairs, nibbles = split(_padded(x, SQUARE).reshape(groups), _padded(keep, SQUARE).reshape(groups))
    values = _swizzled(pairs.transpose(1, 2).reshape(shape))
    if not with_meta:
        return values, absent
    return values, meta_of(nibbles.reshape(down * SQUARE, across * 16))


def prune(x: Tensor, algo: str) -> tuple[Tensor, ...]:
    keep = select(x, ALGORITHMS[algo])
    return *_form(x, keep, True, True), *_form(x.t(), keep.t(), ALGORITHMS[algo].both_ways, True), encode_masks(keep)


def pack(
    x: Tensor, masks: Tensor, flipped: bool, straight: bool, transpose: bool, with_meta: bool
) -> tuple[Tensor, ...]:
    keep = decode_masks(masks, flipped, *x.shape)
    return *_form(x, keep, straight, with_meta), *_form(x.t(), keep.t(), transpose, with_meta)


def unpack(values: Tensor, meta: Tensor, rows: int, columns: int) -> Tensor:
    down, across, *_ = values.shape
    nibbles = nibbles_of(meta).reshape(down, SQUARE, across, 16)
    pairs = _swizzled(values).reshape(down, across, SQUARE, 16, 2).transpose(1, 2)
    return join(pairs, nibbles).reshape(down * SQUARE, across * 64)[:rows, :columns].contiguous()


def rounded(factor: float, dtype: torch.dtype) -> float:
    return torch.tensor(factor, dtype=dtype, device="cpu").item()


def scale(x: Tensor, masks: Tensor, flipped: bool, pruned: float, kept: float) -> Tensor:
    def times(factor: float) -> Tensor:
        return x * factor if factor else x.new_zeros(())

    keep = decode_masks(masks, flipped, *x.shape)
    return torch.where(keep, times(rounded(kept, x.dtype)), times(rounded(pruned, x.dtype))).contiguous()


def multiply(matrix: Tensor, dense: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    left, right = (dense, matrix.t()) if transposed else (matrix, dense)
    with torch_private.without_autocast():
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def product(values: Tensor, meta: Tensor, rows: int, dense: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
    return multiply(unpack(values, meta, rows, dense.shape[transposed]), dense, bias, transposed)


def masked_product(a: Tensor, b: Tensor, masks: Tensor) -> Tensor:
    return scale(multiply(a.t(), b, None, False), masks, False, 0, 1)


def _planner(step: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
    return lambda device, *arguments: step


PLANNERS = {step.__name__: _planner(step) for step in (prune, pack, unpack, scale, product, masked_product)}


def objections(step: str, device: Device, dtype: torch.dtype) -> list[str]:
    return []
