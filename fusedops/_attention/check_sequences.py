"""The check of offsets, lengths and pages. It runs at every call, since nothing says reliably whether they changed.

This is its definition, in plain operations. `csrc/fmha/check_sequences.cuh` makes the same check inside kernels that
`hopper` launches anyway, and the other backends go through `backends/checked.py`.

Only what attention reads is checked. The length of a cached sequence without queries may be anything, and so may a
page that no query sees.
"""

from __future__ import annotations

import torch

from .._runtime.device_values import require
from .mask import PACKED, PAGED, PAGED_GAPPY, Band, Sequences

BAD_QUERY_OFFSETS = "cu_seqlens_q must start at 0, never fall, and end within the rows of q; so must those of attn_bias"
BAD_KEY_OFFSETS = "cu_seqlens_k must start at 0, never fall, and end within the rows of k; so must those of attn_bias"
TOO_MANY_QUERIES = "max_seqlen_q is less than the length of a sequence (transformers calls it max_length_q)"
TOO_MANY_KEYS = "max_seqlen_k is less than the length of a sequence (transformers calls it max_length_k)"
BAD_LENGTH = (
    "a sequence's keys (by attn_bias, cache_seqlens, seqused_k or cu_seqlens_k) have a negative length or start, "
    "or overrun its padding, its row of block_table or the cache"
)
BAD_PAGE = "block_table, page_table or attn_bias.block_tables gives a sequence a page outside the cache"

MESSAGES = {
    "BAD_QUERY_OFFSETS": BAD_QUERY_OFFSETS,
    "BAD_KEY_OFFSETS": BAD_KEY_OFFSETS,
    "TOO_MANY_QUERIES": TOO_MANY_QUERIES,
    "TOO_MANY_KEYS": TOO_MANY_KEYS,
    "BAD_LENGTH": BAD_LENGTH,
    "BAD_PAGE": BAD_PAGE,
}


def are_offsets(offsets: torch.Tensor, rows: int) -> torch.Tensor:
    return (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= rows)


def check_lengths(seqs: Sequences, kv_rows: int) -> None:
    """`kv_rows` counts the rows of K."""
    packing = seqs.packing
    q_len = seqs.q_start.diff()
    require(are_offsets(seqs.q_start, packing.q_rows), BAD_QUERY_OFFSETS)
    require((q_len <= packing.max_q_len).all(), TOO_MANY_QUERIES)
    start, length = (x.long() for x in seqs.key_spans())
    if packing.layout == PACKED:
        require(are_offsets(seqs.kv_start, kv_rows), BAD_KEY_OFFSETS)
        require((length <= packing.max_kv_len).all(), TOO_MANY_KEYS)
        return

    positions = packing.max_kv_len if packing.layout in (PAGED, PAGED_GAPPY) else kv_rows
    fits = (start >= 0) & (length >= 0) & (length <= packing.max_kv_len) & (start + length <= positions)
    require((fits | (q_len == 0)).all(), BAD_LENGTH)


def check_plainly(seqs: Sequences, band: Band, kv_rows: int) -> None:
    if not seqs.size:
        return
    check_lengths(seqs, kv_rows)
    if seqs.page_table is None:
        return
    packing, q_len = seqs.packing, seqs.q_start.diff()
    start, length = (x.long() for x in seqs.key_spans())
    shift = (length - q_len) * band.bottom_right
    first = start if band.left is None else start + (shift - band.left).clamp_min(0)
    end = start + (length if band.right is None else length.minimum(q_len + shift + band.right))
    table = seqs.page_table[: seqs.size]
    page_start = torch.arange(table.shape[1], device=table.device) * packing.page_size
    reads_keys = (q_len > 0) & (first < end)
    is_read = reads_keys[:, None] & (page_start + packing.page_size > first[:, None]) & (page_start < end[:, None])
    exists = (table >= 0) & (table < kv_rows // packing.page_size)
    require((exists | ~is_read).all(), BAD_PAGE)
