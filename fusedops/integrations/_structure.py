"""Recognises padding, packing and windows in a boolean mask."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from .._attention.mask import Band, Mask, Sequences
from .._runtime.transfer import index_tensors


def intervals(chunks: Iterable[Tensor]) -> tuple[Tensor, Tensor] | None:
    """From `[batch, some rows, keys]` at a time: each row's first key and end, if it sees one unbroken run."""
    found = []
    for visible in chunks:
        octets = visible.to(torch.uint8)
        first, count = octets.argmax(2), visible.sum(2, dtype=torch.int32)
        starts = (visible[..., 1:] > visible[..., :-1]).sum(2, dtype=torch.int32) + octets[..., 0]
        found.append(torch.stack([first, first + count, starts]))
    first, end, runs = torch.cat(found, 2).cpu()
    return (first, end) if runs.max() <= 1 else None


def _band(first: Tensor, end: Tensor, diagonal: Tensor, length: Tensor, bottom_right: bool) -> Band | None:
    """The band under which each row sees keys `first` to `end` of `length`, with no bound that it can do without."""
    seeing = first < end
    left, right = (int(distance[seeing].max().clamp_min(0)) for distance in (diagonal - first, end - 1 - diagonal))
    for band in itertools.product((None, left), (None, right)):
        low = torch.zeros_like(first) if band[0] is None else (diagonal - left).clamp_min(0)
        high = length if band[1] is None else torch.minimum(diagonal + right + 1, length)
        if torch.where(seeing, (low == first) & (high == end), low >= high).all():
            return Band(*band, bottom_right and band != (None, None))
    return None


def recognize(first: Tensor, end: Tensor, keys: int, device: torch.device) -> Mask | None:
    """A band, with sequences if needed, for which the batch must be laid end to end."""
    (batch, rows), seeing = first.shape, (first < end).flatten()
    if not seeing.any():
        return None
    # A sequence starts with each batch entry, and wherever a row sees nothing that an earlier one did.
    reached = end.cummax(1).values.roll(1, 1)
    starts = (first < end) & (first >= reached) & (reached > 0)
    starts[:, 0] = True
    offsets = torch.arange(batch)[:, None] * keys
    first, end, sequence = (first + offsets).flatten(), (end + offsets).flatten(), starts.flatten().cumsum(0) - 1
    q_start = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([batch * rows])])
    own = q_start[:-1] // rows * keys
    kv_start, kv_end = (
        own.scatter_reduce(0, sequence[seeing], x[seeing], how, include_self=False)
        for x, how in ((first, "amin"), (end, "amax"))
    )
    q_len, kv_len = q_start.diff(), kv_end - kv_start
    position, origin = torch.arange(batch * rows) - q_start[sequence], kv_start[sequence]
    for bottom_right in (False, True):
        diagonal = position + (kv_len - q_len)[sequence] * bottom_right
        if band := _band(first - origin, end - origin, diagonal, kv_len[sequence], bottom_right):
            break
    else:
        return None
    if len(q_len) == batch and (kv_len == keys).all():
        return Mask(band)
    packed = rows == keys and torch.equal(kv_start, q_start[:-1]) and torch.equal(kv_len, q_len)
    max_q_len, max_kv_len = int(q_len.max()), int(kv_len.max())
    lists = (q_start.tolist(), [*kv_start.tolist(), batch * keys], kv_len.tolist())
    q_start, kv_start, kv_len = index_tensors(lists, torch.device(device))
    if packed:
        return Mask(
            band, Sequences.from_offsets(q_start, q_start, batch * rows, batch * rows, max_q_len, max_q_len, True)
        )
    return Mask(
        band, Sequences.over_cache(q_start, kv_start, kv_len, batch * rows, batch * keys, max_q_len, max_kv_len)
    )
