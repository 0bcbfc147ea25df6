"""Reads a batch, a cache of slots or a pool of pages as the one run of rows that the engine takes."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._runtime.tracing import needs_operator, share_storage


def as_rows(x: Tensor) -> Tensor:
    """`[1, rows, heads, dim]`, from a packed or a dense tensor."""
    return x.unsqueeze(0) if x.ndim == 3 else x.reshape(1, x.shape[0] * x.shape[1], x.shape[2], x.shape[3])


def pitch_of(k: Tensor, v: Tensor, paged: bool) -> int:
    """The rows from one slot of a cache to the next, if both are to be read as one run of rows without a copy.

    That run also passes over whatever lies between the slots: the rest of a sliced cache, other heads, or V.
    """
    slots, length = k.shape[:2]
    if slots < 2 or not length or needs_operator(k, v) or k.requires_grad or v.requires_grad or not k.stride(1):
        return length
    pitch, rest = divmod(k.stride(0), k.stride(1))
    fits = not rest and pitch >= length and v.stride(0) == pitch * v.stride(1) and slots * pitch < 1 << 28
    return pitch if fits and not (paged and pitch % length) else length


def cache_rows(cache: Tensor, pitch: int) -> Tensor:
    slots, length, heads, dim = cache.shape
    if pitch == length:
        return cache.reshape(1, slots * length, heads, dim)
    rows, strides = (slots - 1) * pitch + length, cache.stride()
    return cache.as_strided((1, rows, heads, dim), (rows * strides[1], *strides[1:]))


def spaced_pages(page_table: Tensor, page_size: int, pitch: int) -> Tensor:
    """The table for `cache_rows`."""
    return page_table if pitch == page_size else page_table * (pitch // page_size)


def fill(out: Tensor | None, result: Tensor) -> Tensor:
    """Returns the result in the caller's `out`, if any. A kernel may have written it there already."""
    if out is None:
        return result
    return out if not needs_operator(out, result) and share_storage(out, result) else out.copy_(result)


def in_layout(q: Tensor, result: Tensor, lse: Tensor | None, out: Tensor | None = None) -> tuple[Tensor, Any]:
    """Converts from sequences laid end to end to the layout of the caller's `q`."""
    if q.ndim == 3:
        return fill(out, result.squeeze(0)), None if lse is None else lse.squeeze(0)
    batch, length, heads, _ = q.shape
    if lse is not None:
        lse = lse.view(heads, batch, length).transpose(0, 1).contiguous()
    return fill(out, result.view(batch, length, heads, result.shape[3])), lse
