"""Checks offsets, lengths and pages, as `check_sequences.py` of the engine defines it."""

import triton
import triton.language as tl

from .... import check_sequences as definition
from . import common as c
from .common import size

BAD_QUERY_OFFSETS = tl.constexpr(definition.BAD_QUERY_OFFSETS)
BAD_KEY_OFFSETS = tl.constexpr(definition.BAD_KEY_OFFSETS)
TOO_MANY_QUERIES = tl.constexpr(definition.TOO_MANY_QUERIES)
TOO_MANY_KEYS = tl.constexpr(definition.TOO_MANY_KEYS)
BAD_LENGTH = tl.constexpr(definition.BAD_LENGTH)
BAD_PAGE = tl.constexpr(definition.BAD_PAGE)
PAGES_AT_ONCE = tl.constexpr(512)


@triton.jit
def _are_offsets(sequence, start, end, rows):
    return ((start == 0) | (sequence > 0)) & (start <= end) & (end <= rows)


@triton.jit
def _check_pages(pages, start, keys, queries, sizes):
    shift = (keys - queries) * size(sizes.bottom_right)
    first = start + tl.maximum(shift - size(sizes.left), 0)
    end = start + tl.minimum(keys, queries + shift + size(sizes.right))
    page_size = size(sizes.page_size)
    next_entry = first // page_size
    end_entry = tl.where((queries > 0) & (first < end), tl.cdiv(end, page_size), 0)
    while next_entry < end_entry:
        entries = next_entry + tl.arange(0, PAGES_AT_ONCE)
        page = tl.load(pages + entries, entries < end_entry, 0)
        tl.device_assert((page >= 0) & (page < size(sizes.kv_rows) // page_size), BAD_PAGE)
        next_entry += PAGES_AT_ONCE


@triton.jit(do_not_specialize_on_alignment=["q_start", "kv_start", "kv_len", "pages"])
def check_sequences(q_start, kv_start, kv_len, pages, sizes, LAYOUT: tl.constexpr):
    """One program for each sequence."""
    sequence = tl.program_id(0)
    q_first = tl.load(q_start + sequence)
    q_end = tl.load(q_start + sequence + 1)
    queries = q_end - q_first
    tl.device_assert(_are_offsets(sequence, q_first, q_end, size(sizes.q_rows)), BAD_QUERY_OFFSETS)
    tl.device_assert(queries <= size(sizes.max_q_len), TOO_MANY_QUERIES)
    start = sequence * 0
    if LAYOUT != c.PAGED:
        start = tl.load(kv_start + sequence)
    if LAYOUT == c.PACKED:
        end = tl.load(kv_start + sequence + 1)
        tl.device_assert(_are_offsets(sequence, start, end, size(sizes.kv_rows)), BAD_KEY_OFFSETS)
        tl.device_assert(end - start <= size(sizes.max_kv_len), TOO_MANY_KEYS)
    else:
        keys = tl.load(kv_len + sequence)
        if LAYOUT == c.PAGED_GAPPY:
            keys -= start
        fits = (start >= 0) & (keys >= 0) & (keys <= size(sizes.max_kv_len)) & (keys <= size(sizes.positions) - start)
        tl.device_assert(fits | (queries == 0), BAD_LENGTH)
        if pages is not None:
            own_pages = pages + sequence.to(tl.int64) * size(sizes.table_width)
            _check_pages(own_pages, start, tl.where(fits, keys, 0), queries, sizes)
