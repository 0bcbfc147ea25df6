"""Translates FlashAttention's ways of placing sequences into the engine's `Sequences`, all on the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._attention.cache.layout import spaced_pages
from .._attention.check_sequences import (
    BAD_KEY_OFFSETS,
    BAD_QUERY_OFFSETS,
    TOO_MANY_KEYS,
    TOO_MANY_QUERIES,
    are_offsets,
)
from .._attention.mask import PACKED, PADDED, PAGED_GAPPY, Packing, Sequences
from .._attention.offsets import as_indices, check_integers, check_offsets, longest_bound
from .._runtime.device_values import require


class Side(NamedTuple):
    """The sequences of the queries, or of the keys."""

    starts: Tensor
    rows: int
    longest: int
    used: Tensor | None = None
    """How many rows of each count, if not all."""

    @classmethod
    def dense(cls, x: Tensor) -> Side:
        batch, length = x.shape[:2]
        return cls(torch.arange(batch + 1, dtype=torch.int32, device=x.device) * length, batch * length, length)

    @classmethod
    def of(cls, name: str, x: Tensor, offsets: Any, longest: Any, used: Any = None) -> Side:
        """`name` is "q" or "k". Without offsets, `x` is a dense batch."""
        if offsets is None:
            offsets, rows, longest, _ = cls.dense(x)
        else:
            check_offsets(f"cu_seqlens_{name}", offsets)
            rows = x.shape[0]
            longest = longest_bound(f"max_seqlen_{name}", longest, rows)
        starts = as_indices(offsets, x.device)
        if used is None:
            return cls(starts, rows, longest)
        # Attention checks the offsets that it gets, but with `used` it gets others.
        check_integers(f"seqused_{name}", used, entries=offsets.shape[0] - 1)
        used = as_indices(used, x.device)
        require(are_offsets(starts, rows), BAD_QUERY_OFFSETS if name == "q" else BAD_KEY_OFFSETS)
        fits = (used >= 0) & (used <= starts.diff())
        require(fits.all(), f"seqused_{name} must lie between 0 and each sequence's length")
        require((used <= longest).all(), TOO_MANY_QUERIES if name == "q" else TOO_MANY_KEYS)
        return cls(starts, rows, longest, used)

    @property
    def size(self) -> int:
        return self.starts.shape[0] - 1


def packed(queries: Side, keys: Side, left_padding: Tensor | None = None) -> Sequences:
    """`queries.used` is left to `cut`."""
    if queries.size != keys.size:
        raise ValueError(f"cu_seqlens_q describes {queries.size} sequences, but cu_seqlens_k {keys.size}")
    sizes = (queries.rows, keys.rows, queries.longest, keys.longest)
    if keys.used is None and left_padding is None:
        return Sequences.from_offsets(queries.starts, keys.starts, *sizes)
    starts, lengths = keys.starts, keys.starts.diff() if keys.used is None else keys.used
    if left_padding is not None:
        left = _left_padding(left_padding, lengths)
        starts, lengths = torch.cat([starts[:-1] + left, starts[-1:]]), lengths - left
    return Sequences(Packing(PADDED, *sizes, filled=False), queries.starts, starts, lengths)


def _left_padding(given: Tensor, lengths: Tensor) -> Tensor:
    check_integers("leftpad_k", given, entries=lengths.shape[0])
    left = as_indices(given, lengths.device)
    require(((left >= 0) & (left <= lengths)).all(), "leftpad_k must lie between 0 and each sequence's length")
    return left


def paged(
    queries: Side, kv_start: Tensor | None, kv_end: Tensor, page_table: Tensor, page_size: int, filled: bool = False
) -> Sequences:
    return Sequences.over_pages(
        queries.starts, kv_start, kv_end, page_table, queries.rows, queries.longest, page_size, filled
    )


def paged_by_offsets(
    queries: Side, offsets: Any, used: Any, left_padding: Any, page_table: Any, page_size: int, pitch: int
) -> Sequences:
    """Builds the sequences of a varlen call with a page table, whose `cu_seqlens_k` gives only the lengths."""
    device = queries.starts.device
    check_integers("block_table", page_table, ndim=2, entries=queries.size)
    if used is None:
        check_integers("cu_seqlens_k", offsets, entries=queries.size + 1)
        used = offsets.diff()
    check_integers("seqused_k", used, entries=queries.size)
    ends = as_indices(used, device)
    starts = None if left_padding is None else _left_padding(left_padding, ends)
    return paged(queries, starts, ends, spaced_pages(as_indices(page_table, device), page_size, pitch), page_size)


def cut(seqs: Sequences, q_used: Tensor | None, chunk: int) -> Sequences:
    """Cuts every sequence into the same number of pieces, which are sequences of their own.

    Each chunk of keys makes a piece with the queries whose diagonal lies in it. The two end together, so the piece
    keeps the bottom-right band. The queries before the first key, and those after `q_used`, make pieces without keys.
    """
    packing, q_start = seqs.packing, seqs.q_start[:-1, None]
    kv_start, kv_len = (x[:, None] for x in seqs.key_spans())
    q_len = (seqs.q_start.diff() if q_used is None else q_used)[:, None]
    nothing = torch.zeros_like(q_len)
    max_q_len, max_kv_len = packing.max_q_len, packing.max_kv_len
    if chunk:
        count = min(-(-max_kv_len // chunk), -(-max_q_len // chunk) + 1)
        surplus = kv_len - q_len
        chunks = surplus.clamp_min(0) // chunk + torch.arange(count + 1, device=q_len.device)
        key_edges = (chunks * chunk).minimum(kv_len).int()
        query_edges = torch.cat([nothing, (key_edges - surplus).clamp_min(0).minimum(q_len)], 1)
        key_edges = torch.cat([key_edges[:, :1], key_edges, key_edges[:, -1:]], 1)
        max_kv_len = min(max_kv_len, chunk)
    else:
        query_edges = torch.cat([nothing, q_len], 1)
        key_edges = torch.cat([nothing, kv_len, kv_len], 1)

    q_starts = torch.cat([(q_start + query_edges).flatten(), seqs.q_start[-1:]])
    kv_starts = (kv_start + key_edges[:, :-1]).flatten()
    kv_lengths = key_edges.diff().flatten()
    if seqs.page_table is not None:
        table = seqs.page_table[: seqs.size].repeat_interleave(query_edges.shape[1], 0)
        pieces = Packing(PAGED_GAPPY, packing.q_rows, 0, max_q_len, packing.max_kv_len, False, packing.page_size, False)
        return Sequences(pieces, q_starts, kv_starts, kv_starts + kv_lengths, table)
    layout = PADDED if packing.layout == PACKED else packing.layout
    pieces = Packing(layout, packing.q_rows, packing.kv_rows, max_q_len, max_kv_len, filled=False)
    return Sequences(pieces, q_starts, torch.cat([kv_starts, seqs.kv_start[-1:]]), kv_lengths)
