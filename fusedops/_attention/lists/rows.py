"""Turns lists into rows of K, in plain operations. `csrc/fmha/lists/resolve.cu` does the same for `hopper`."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.device_values import require
from ..mask import Mask, row_keys

BAD_INDEX = "indices must be -1, or name a key of the query's own sequence"
NO_ROW = -1

Chunk = tuple[slice, slice]
"""Whole batch entries, or some queries of one entry. So a chunk of a contiguous tensor is contiguous."""


def chunks(queries: Tensor, elements_per_query: int) -> Iterator[Chunk]:
    """Cuts `[batch, queries, ...]` so that the temporaries of a chunk stay small, however long the call is."""
    batch, q_len = queries.shape[:2]
    at_once = max((1 << 22 if queries.is_cpu else 1 << 26) // max(elements_per_query, 1), 1)
    at_once = 1 << int(math.log2(at_once))
    entries = max(at_once // max(q_len, 1), 1)
    for entry in range(0, batch, entries):
        for first in range(0, q_len, at_once):
            yield slice(entry, entry + entries), slice(first, min(first + at_once, q_len))


def listed_rows(mask: Mask, chunk: Chunk, kv_len: int) -> Tensor:
    """Returns int32 `[entries, queries, 1 or key heads, keys]`, where the keys of a block lie together.

    `NO_ROW` takes the place of a repeat and of a key outside the band. It also fills each list to a multiple of 16.
    """
    band, seqs, lists = mask
    assert lists is not None
    indices, block_size = lists.indices[chunk].sort(3).values, lists.block_size
    queries = torch.arange(chunk[1].start, chunk[1].stop, device=indices.device).view(-1, 1, 1)
    length: Tensor | int = kv_len
    if seqs is not None:
        seen = row_keys(seqs, band, queries)
        start, length = (x[seen.sequence] for x in seqs.key_spans())
        indices = indices.where(queries < seqs.q_start[-1], -1)
    lowest, highest = indices[..., :1], indices[..., -1:]
    require(((lowest >= -1) & (highest < (length + block_size - 1) // block_size)).all(), BAD_INDEX)

    indices = indices.int()
    indices[..., 1:].masked_fill_(indices[..., 1:] == indices[..., :-1], -1)
    keys = indices
    if block_size > 1:
        within = torch.arange(block_size, dtype=torch.int32, device=indices.device)
        keys = (indices[..., None] * block_size + within).flatten(3)
    if seqs is None:
        diagonal = queries + band.shift(lists.indices.shape[1], kv_len)
        first = 0 if band.left is None else (diagonal - min(band.left, 1 << 40)).clamp_min(0)
        end = kv_len if band.right is None else (diagonal + min(band.right, 1 << 40) + 1).clamp_max(kv_len)
        rows = keys.where((keys >= first) & (keys < end), NO_ROW)
    else:
        is_seen = (keys >= seen.first) & (keys < seen.end)
        rows = (keys + start).where(is_seen, 0)
        if seqs.page_table is not None:
            page_size = seqs.packing.page_size
            rows = seqs.page_table[seen.sequence, rows // page_size] * page_size + rows % page_size
        rows = rows.where(is_seen, NO_ROW)
    return F.pad(rows, (0, -rows.shape[3] % 16), value=NO_ROW).contiguous()
