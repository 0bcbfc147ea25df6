"""Rotary embedding from tables, and a step on a cache, in plain operations."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.device_values import require
from ..check_sequences import BAD_PAGE
from .step import (
    BAD_NEW_OFFSETS,
    CACHE_IS_FULL,
    LARGEST_FP8,
    NO_SUCH_SLOT,
    TABLE_IS_SHORT,
    CacheStep,
    Places,
    Prepared,
    Rotary,
)


class _Tokens(NamedTuple):
    """Each is `[batch, length]`."""

    sequence: Tensor
    number: Tensor
    """This is the token's number within its sequence."""
    real: Tensor

    @classmethod
    def of(cls, x: Tensor, starts: Tensor | None) -> _Tokens:
        batch, length = x.shape[:2]
        rows = torch.arange(length, device=x.device).expand(batch, length)
        if starts is None:
            sequence = torch.arange(batch, device=x.device)[:, None].expand(batch, length)
            return cls(sequence, rows, torch.ones_like(rows, dtype=torch.bool))
        starts = starts.long()
        sequence = torch.searchsorted(starts[1:-1].clone(), rows.contiguous(), right=True)
        return cls(sequence, rows - starts[sequence], (rows >= starts[0]) & (rows < starts[-1]))

    def without_idle(self, lengths: Tensor | int) -> _Tokens:
        return self._replace(real=self.real & (lengths[self.sequence] >= 0)) if isinstance(lengths, Tensor) else self

    def counted_from(self, first: Tensor | int, advance: bool = True) -> Tensor:
        own = first[self.sequence] if isinstance(first, Tensor) else first
        return own + self.number * advance


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 saturates, where a plain conversion would give NaN."""
    return (x.clamp(-LARGEST_FP8, LARGEST_FP8) if dtype == torch.float8_e4m3fn != x.dtype else x).to(dtype)


def _turned(x: Tensor, rotary: Rotary, positions: Tensor, real: Tensor, backwards: bool = False) -> Tensor:
    table_rows, pairs = rotary.cos.shape
    require((((positions >= 0) & (positions < table_rows)) | ~real).all(), TABLE_IS_SHORT)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    positions, real = positions.clamp(0, table_rows - 1), real[..., None, None]
    cos = rotary.cos[positions][:, :, None].to(dtype).where(real, 1)
    sin = rotary.sin[positions][:, :, None].to(dtype).where(real, 0)
    sin = -sin if backwards else sin
    turning, rest = x.to(dtype).split([2 * pairs, x.shape[-1] - 2 * pairs], -1)
    a, b = (turning[..., ::2], turning[..., 1::2]) if rotary.interleaved else turning.chunk(2, -1)
    turned = torch.stack((a * cos - b * sin, b * cos + a * sin), -1 if rotary.interleaved else -2).flatten(-2)
    return _rounded(torch.cat((turned, rest), -1), x.dtype)


def rotate(x: Tensor, rotary: Rotary, places: Places, backwards: bool, inplace: bool) -> Tensor:
    tokens = _Tokens.of(x, places.starts)
    out = _turned(x, rotary, tokens.counted_from(places.first), tokens.real, backwards)
    return x.copy_(out) if inplace else out


def _new_counts(step: CacheStep) -> Tensor | int:
    if step.k is None or step.new_start is None:
        return 0 if step.k is None else step.k.shape[1]
    counts = step.new_start.diff()
    rises = (counts >= 0).all() & (step.new_start[0] == 0) & (step.new_start[-1] <= step.k.shape[1])
    require(rises, BAD_NEW_OFFSETS)
    return counts


def describe(step: CacheStep, prepared: Prepared) -> None:
    """Checks the lengths, and fills the offsets of `prepared`."""
    numbers = torch.arange(step.sequences + 1, dtype=torch.int32, device=step.q.device)
    before = step.lengths + torch.zeros_like(numbers[1:])
    counts = _new_counts(step)
    idle = before < 0
    if step.q_start is None:
        prepared.q_start.copy_(numbers * step.q.shape[1])
    else:
        idle = idle | ((step.q_start.diff() == 0) & (counts == 0))
    left = torch.zeros_like(before) if step.left_padding is None else step.left_padding.masked_fill(idle, 0)
    fits = (left >= 0) & (left <= before) & (before <= step.capacity - counts)
    require((fits | idle).all(), CACHE_IS_FULL)
    end = (before + counts).masked_fill(idle, 0)
    slots = numbers[:-1]
    if step.slots is not None:
        slots = step.slots.masked_fill(idle, 0)
        require(((slots >= 0) & (slots < step.k_cache.shape[0])).all(), NO_SUCH_SLOT)
    paged = step.page_table is not None
    last = numbers[-1:] * step.pitch
    prepared.kv_start.copy_(torch.cat([left if paged else slots * step.pitch + left, last]))
    prepared.kv_len.copy_(end if paged else end - left)


def _places(step: CacheStep, tokens: _Tokens) -> tuple[Tensor, Tensor]:
    """The slot and the row of each new token. Both are 0 for a token that is not written."""
    slot, row = tokens.sequence, tokens.counted_from(step.lengths).where(tokens.real, 0)
    if step.page_table is not None:
        page_size = step.k_cache.shape[1]
        page = step.page_table[slot, row // page_size].where(tokens.real, 0)
        require(((page >= 0) & (page < step.k_cache.shape[0])).all(), BAD_PAGE)
        return page, row % page_size
    return (slot if step.slots is None else step.slots[slot]).where(tokens.real, 0), row


def _write(step: CacheStep, tokens: _Tokens, k: Tensor, v: Tensor) -> None:
    # Leaving out the tokens that are not real would take a sync, so they repeat the first real token's write.
    real = tokens.real.flatten()
    first_real = real.to(torch.uint8).argmax(0, keepdim=True)
    source = torch.arange(real.shape[0], device=real.device).where(real, first_real)
    place = tuple(x.flatten()[source] for x in _places(step, tokens))
    for cache, new, descale in zip((step.k_cache, step.v_cache), (k, v), step.descales, strict=True):
        if descale is not None:
            new = new.float() / descale[tokens.sequence, :, None].float()
        cache[place] = _rounded(new, cache.dtype).flatten(0, 1)[source].where(real.any(), cache[place])


def append(step: CacheStep, prepared: Prepared) -> None:
    describe(step, prepared)
    if step.k is None or step.v is None:
        return
    k, tokens = step.k, _Tokens.of(step.k, step.new_start).without_idle(step.lengths)
    if k.dtype != step.k_cache.dtype:  # it is then rounded only once
        k = k.float()
    if step.rotary is not None:
        first = step.lengths if step.positions is None else step.positions
        queries = _Tokens.of(step.q, step.q_start).without_idle(step.lengths)
        prepared.q.copy_(_turned(step.q, step.rotary, queries.counted_from(first, step.queries_advance), queries.real))
        k = _turned(k, step.rotary, tokens.counted_from(first), tokens.real)
    if k.numel():
        _write(step, tokens, k, step.v)
