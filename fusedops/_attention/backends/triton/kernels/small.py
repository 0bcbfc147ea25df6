"""The small kernels around attention: merging splits, quantising, and checking sequences."""

import triton
import triton.language as tl

from .... import check_sequences as definition
from . import common as c
from .common import size, span


@triton.jit(do_not_specialize=["parts", "count", "length", "heads"])
def merge_parts(
    out, lse, outs, lses, parts, count, length, heads, DIM: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr
):
    """Each of the tuple `outs` is a contiguous `[parts, batch, length, heads, DIM]`, with `count` rows a part."""
    PADDED: tl.constexpr = triton.next_power_of_2(DIM)
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    lse_row, real = (row // heads // length * heads + row % heads) * length + row // heads % length, row < count
    result, total = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS,), tl.float32)
    top = total - float("inf")
    for t in tl.static_range(len(outs)):
        for step in span(0, tl.cdiv(parts, PARTS)):
            part = (step * PARTS + tl.arange(0, PARTS)).to(tl.int64)[:, None]
            live = (part < parts) & real[None, :]
            logs = tl.load(lses[t] + part * count + lse_row[None, :], live, -float("inf")).to(tl.float32)
            cells = outs[t] + (part * count + row[None, :])[:, :, None] * DIM + columns
            tile = tl.load(cells, live[:, :, None] & (columns < DIM), 0).to(tl.float32)
            new_top = tl.maximum(top, tl.max(logs, 0))
            base = tl.where(new_top == -float("inf"), 0, new_top)
            weights, shrink = tl.exp(logs - base[None, :]), tl.exp(top - base)
            result = result * shrink[:, None] + tl.sum(tile * weights[:, :, None], 0)
            top, total = new_top, total * shrink + tl.sum(weights, 0)
    result *= tl.where(total == 0, 0, 1 / total)[:, None]
    tl.store(out + row[:, None] * DIM + columns, result, real[:, None] & (columns < DIM))
    if lse is not None:
        tl.store(lse + lse_row, top + tl.log(total), real)


@triton.jit(do_not_specialize=["length", "heads"])
def quantize_rows(
    out, scales, sizes, x, rotation, strides, length, heads,
    DIM: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr, TINY: tl.constexpr,
):  # fmt: skip
    """With `sizes` and no `out`, finds each head's largest finite size; with both, scales by it; else row by row.

    A program takes TILES tiles, so that it reads the rotation once for all of them.
    """
    runs, head = tl.cdiv(length, ROWS * TILES), (tl.program_id(0) % heads).to(tl.int64)
    batch, run = (tl.program_id(0) // heads // runs).to(tl.int64), tl.program_id(0) // heads % runs
    columns, largest = tl.arange(0, DIM), tl.zeros((ROWS,), tl.float32)
    if rotation is not None:
        matrix = tl.load(rotation + columns[:, None] * DIM + columns)
    if out is not None and sizes is not None:
        of_head = tl.maximum(tl.load(sizes + batch * heads + head), TINY) / 448
        tl.store(scales + batch * heads + head, of_head, run == 0)
    for tile in range(TILES):
        rows = (run * TILES + tile).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        starts, live = x + batch * strides[0] + rows * strides[1] + head * strides[2], rows < length
        real = tl.load(starts[:, None] + columns, live[:, None], 0)
        if rotation is not None:
            real = tl.dot(real, matrix) * DIM**-0.5
        real = real.to(tl.float32)
        if out is None:
            largest = tl.maximum(largest, tl.max(tl.where(tl.abs(real) < float("inf"), tl.abs(real), 0), 1))
        else:
            index = (batch * length + rows) * heads + head
            if sizes is None:
                scale = tl.maximum(tl.max(tl.abs(real), 1), TINY) / 448
                tl.store(scales + index, scale, live)
                real *= (1 / scale)[:, None]
            else:
                real *= 1 / of_head
            tl.store(out + index[:, None] * DIM + columns, real.to(out.dtype.element_ty), live[:, None])
    if out is None:
        tl.atomic_max(sizes + batch * heads + head, tl.max(largest), sem="relaxed")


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
