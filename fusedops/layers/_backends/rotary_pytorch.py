"""Rotary embedding from tables, and a step on a cache, in plain operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_private import assert_async
from .._rotary import BAD_NEW_OFFSETS, CACHE_IS_FULL, NO_SUCH_SLOT, TABLE_IS_SHORT, CacheStep, Places, Prepared, Rotary


class _Tokens(NamedTuple):
    """Each is `[batch, length]`."""

    sequence: Tensor
    number: Tensor
    """Within its sequence."""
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

    def counted_from(self, first: Tensor | int, advance: bool = True) -> Tensor:
        own = first[self.sequence] if isinstance(first, Tensor) else first
        return own + self.number * advance


def _turned(x: Tensor, rotary: Rotary, positions: Tensor, real: Tensor, backwards: bool = False) -> Tensor:
    table_rows, pairs = rotary.cos.shape
    assert_async((((positions >= 0) & (positions < table_rows)) | ~real).all(), TABLE_IS_SHORT)
    dtype = torch.float64 if x.dtype == torch.float64 else torch.float32
    positions, real = positions.clamp(0, table_rows - 1), real[..., None, None]
    cos = rotary.cos[positions][:, :, None].to(dtype).where(real, 1)
    sin = rotary.sin[positions][:, :, None].to(dtype).where(real, 0)
    sin = -sin if backwards else sin
    turning, rest = x.to(dtype).split([2 * pairs, x.shape[-1] - 2 * pairs], -1)
    a, b = (turning[..., ::2], turning[..., 1::2]) if rotary.interleaved else turning.chunk(2, -1)
    turned = torch.stack((a * cos - b * sin, b * cos + a * sin), -1 if rotary.interleaved else -2).flatten(-2)
    return torch.cat((turned, rest), -1).to(x.dtype)


def rotate(x: Tensor, rotary: Rotary, places: Places, backwards: bool, inplace: bool) -> Tensor:
    tokens = _Tokens.of(x, places.starts)
    out = _turned(x, rotary, tokens.counted_from(places.first), tokens.real, backwards)
    return x.copy_(out) if inplace else out


def _new_counts(step: CacheStep) -> Tensor | int:
    if step.k is None or step.new_start is None:
        return 0 if step.k is None else step.k.shape[1]
    counts = step.new_start.diff()
    rises = (counts >= 0).all() & (step.new_start[0] == 0) & (step.new_start[-1] <= step.k.shape[1])
    assert_async(rises, BAD_NEW_OFFSETS)
    return counts


def _check_slots(step: CacheStep, slots: Tensor) -> None:
    assert_async(((slots >= 0) & (slots < step.k_cache.shape[0])).all(), NO_SUCH_SLOT)


def _describe(step: CacheStep, prepared: Prepared) -> None:
    numbers = torch.arange(step.sequences + 1, dtype=torch.int32, device=step.q.device)
    left = torch.zeros_like(numbers[1:]) if step.left_padding is None else step.left_padding
    before = step.lengths + torch.zeros_like(left)
    end = before + _new_counts(step)
    assert_async(((left >= 0) & (left <= before) & (end <= step.capacity)).all(), CACHE_IS_FULL)
    if step.slots is not None:
        _check_slots(step, step.slots)
    if step.q_start is None:
        prepared.q_start.copy_(numbers * step.q.shape[1])
    slots = numbers[:-1] if step.slots is None else step.slots
    paged = step.page_table is not None
    last = numbers[-1:] * step.pitch
    prepared.kv_start.copy_(torch.cat([left if paged else slots * step.pitch + left, last]))
    prepared.kv_len.copy_(end if paged else end - left)


def _write(step: CacheStep, tokens: _Tokens, k: Tensor, v: Tensor) -> None:
    slot, row = tokens.sequence, tokens.counted_from(step.lengths).where(tokens.real, 0)
    if step.page_table is not None:
        page_size = step.k_cache.shape[1]
        slot = step.page_table[slot, row // page_size].where(tokens.real, 0)
        row = row % page_size
        _check_slots(step, slot)
    elif step.slots is not None:
        slot = step.slots[slot]
    for cache, new in ((step.k_cache, k), (step.v_cache, v)):
        if step.new_start is None:
            cache[slot, row] = new
            continue
        # Leaving out the rows after the last sequence would take a sync, so they repeat the first row's write.
        source = torch.arange(row.shape[1], device=row.device).where(tokens.real[0], 0)
        place = slot[0, source], row[0, source]
        cache[place] = new[0, source].where(tokens.real[0, 0], cache[place])


def append(step: CacheStep, prepared: Prepared) -> None:
    _describe(step, prepared)
    if step.k is None or step.v is None:
        return
    k, tokens = step.k, _Tokens.of(step.k, step.new_start)
    if step.rotary is not None:
        first = step.lengths if step.positions is None else step.positions
        queries = _Tokens.of(step.q, step.q_start)
        prepared.q.copy_(_turned(step.q, step.rotary, queries.counted_from(first, step.queries_advance), queries.real))
        k = _turned(k, step.rotary, tokens.counted_from(first), tokens.real)
    if k.numel():
        _write(step, tokens, k, step.v)


def plan_append() -> Callable[[CacheStep, Prepared], None]:
    return append
