"""What the kernels share: sequences, and tiles of rows.

Triton would compile a kernel anew whenever an integer became 1 or a multiple of 16. So `sizes` and the
strides, which count 16 bytes, arrive as `4 * value + 2`. `sizes` is the `KernelSizes` of `arguments.py`.
"""

import triton
import triton.language as tl

from ....._runtime import settings
from .records import Sequence, Tiles, Visible

LOG2_E = tl.constexpr(1.4426950408889634)
DENSE, PACKED, SPACED, PAGED, PAGED_GAPPY = (tl.constexpr(i) for i in range(5))
BATCH, ROW, HEAD = (tl.constexpr(i) for i in range(3))
VARYING = ["q_start", "kv_start", "kv_len", "pages", "slopes", "sinks", "seed"]
"""Tensors of any alignment."""


def _interpreted_span(start, stop):
    while start < stop:
        yield start
        start = start + 1


# Triton 3.6's interpreter cannot take a run-time `range` under NumPy 2.5, and `while` is not pipelined.
span = _interpreted_span if settings.triton_is_interpreted() else tl.range


@triton.jit
def size(opaque):
    return (opaque >> 2).to(tl.int32)


@triton.jit
def stride(x, axis: tl.constexpr):
    return (x.strides[axis] >> 2) * (128 // x.start.dtype.element_ty.primitive_bitwidth)


@triton.jit
def at(x, batch, row, head):
    """A pointer, or a vector of them, into `[batch, rows, heads, dim]`."""
    offset = tl.cast(batch, tl.int64) * stride(x, BATCH) + tl.cast(row, tl.int64) * stride(x, ROW)
    return x.start + (offset + tl.cast(head, tl.int64) * stride(x, HEAD))


@triton.jit
def load(starts, live, DIM: tl.constexpr, PADDED: tl.constexpr):
    """A tile from the pointers to its rows. `live` is None if all of them exist."""
    columns = tl.arange(0, PADDED)[None, :]
    if live is None:
        tile = tl.load(starts + columns) if DIM == PADDED else tl.load(starts + columns, columns < DIM, 0)
    else:
        tile = tl.load(starts + columns, live[:, None] if DIM == PADDED else live[:, None] & (columns < DIM), 0)
    return tile


@triton.jit
def store(starts, tile, live, DIM: tl.constexpr):
    columns = tl.arange(0, tile.shape[1])[None, :]
    tl.store(starts + columns, tile, live[:, None] & (columns < DIM))


@triton.jit
def rows_at(x, batch, first, head, COUNT: tl.constexpr):
    return at(x, batch, first, head) + (tl.arange(0, COUNT) * stride(x, ROW))[:, None]


@triton.jit
def sequence(n, q_start, kv_start, kv_len, sizes, LAYOUT: tl.constexpr):
    """Lengths come from the device, so they are clipped to the tensors."""
    batch = 0
    q_first = 0
    kv_first = 0
    if LAYOUT == DENSE:
        batch = n
        queries = size(sizes.q_rows)
        keys = size(sizes.kv_rows)
    else:
        q_first = tl.maximum(tl.load(q_start + n), 0)
        queries = tl.minimum(tl.load(q_start + n + 1), size(sizes.q_rows)) - q_first
        if LAYOUT != PAGED:
            kv_first = tl.maximum(tl.load(kv_start + n), 0)
        keys = tl.load(kv_start + n + 1) if LAYOUT == PACKED else tl.load(kv_len + n)
        if LAYOUT == PACKED or LAYOUT == PAGED_GAPPY:  # noqa: SIM109 (Triton has no `in`)
            keys -= kv_first
        keys = tl.minimum(tl.minimum(keys, size(sizes.most_keys)), size(sizes.key_positions) - kv_first)
    shift = (keys - queries) * size(sizes.bottom_right)
    return Sequence(number=n, batch=batch, q_first=q_first, queries=queries, kv_first=kv_first, keys=keys, shift=shift)


@triton.jit
def paged_rows(pages, seq, j, live, sizes, PAGE: tl.constexpr):
    positions = seq.kv_first + j
    entries = pages + seq.number.to(tl.int64) * size(sizes.table_stride) + positions // PAGE
    page = tl.load(entries) if live is None else tl.load(entries, live, 0)
    return tl.minimum(tl.maximum(page, 0), size(sizes.kv_rows) // PAGE - 1) * PAGE + positions % PAGE


@triton.jit
def keys_at(x, seq, tile, head, rows, COUNT: tl.constexpr):
    """`rows` is None, or where the pages put the keys."""
    if rows is None:
        starts = rows_at(x, seq.batch, seq.kv_first + tile * COUNT, head, COUNT)
    else:
        starts = at(x, 0, rows, head)[:, None]
    return starts


@triton.jit
def widen_fp8(octets, dtype: tl.constexpr):
    """Reads the low byte of each integer as e4m3. Float16 has the same bits and 8 more in its exponent's bias, so any
    GPU can do this."""
    octets = octets.to(tl.int16)
    halves = ((octets & 128) << 8 | (octets & 127) << 7).to(tl.float16, bitcast=True)
    return tl.where(octets & 127 == 127, float("nan"), halves * 256).to(dtype)


@triton.jit
def scale_at(scales, sequence, row, head):
    """The fourth stride is the number of heads that share a scale."""
    by_sequence, by_row, by_head, shared = scales.strides
    index = tl.cast(sequence, tl.int64) * size(by_sequence) + tl.cast(row, tl.int64) * size(by_row)
    return tl.load(scales.start + index + head // size(shared) * size(by_head))


@triton.jit
def _word_at(x, batch, rows, head):
    return x.start + (batch * x.strides[BATCH] + rows * x.strides[ROW] + head * x.strides[HEAD])


@triton.jit
def load_codes(words, coefficients, batch, rows, head, live, DIM: tl.constexpr, GROUPS: tl.constexpr):
    """Keys of a quantised cache, as float32. Int4 has no `coefficients`: its rows start with GROUPS of them."""
    batch = tl.cast(batch, tl.int64)
    rows = rows.to(tl.int64)[:, None]
    head = head.to(tl.int64)
    starts = _word_at(words, batch, rows, head)
    present = live[:, None]
    if coefficients.start is None:
        pairs = tl.load(starts + tl.arange(0, GROUPS)[None, :], present, 0)
        packed = tl.load(starts + GROUPS + tl.arange(0, DIM // 8)[None, :], present, 0)
        codes = ((packed[:, :, None] >> 4 * tl.arange(0, 8)) & 15).to(tl.float32)
    else:
        pairs = tl.load(_word_at(coefficients, batch, rows, head), present, 0)
        octets = tl.load(starts + tl.arange(0, DIM // 4)[None, :], present, 0)[:, :, None] >> 8 * tl.arange(0, 4)
        codes = widen_fp8(octets, tl.float32)
    scale = pairs.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    shift = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    grouped = tl.reshape(codes, (rows.shape[0], GROUPS, DIM // GROUPS))
    return tl.reshape(grouped * scale[:, :, None] + shift[:, :, None], (rows.shape[0], DIM))


@triton.jit
def visible_range(first, last, before, after, length, BLOCK: tl.constexpr):
    """Returns the range that is visible to rows whose diagonals run from `first` to `last`."""
    high = tl.maximum(tl.minimum(last + after + 1, length), 0)
    return Visible(
        low=tl.maximum(first - before, 0),
        high=high,
        inner_begin=tl.cdiv(tl.maximum(last - before, 0), BLOCK),
        inner_end=tl.minimum(tl.maximum(first + after + 1, 0), high) // BLOCK,
    )


@triton.jit
def split_edges(begin, end, visible):
    """Divides the tiles from `begin` to `end`."""
    end = tl.maximum(begin, end)
    inner_begin = tl.minimum(tl.maximum(visible.inner_begin, begin), end)
    inner_end = tl.minimum(tl.maximum(visible.inner_end, inner_begin), end)
    edges = end - begin - (inner_end - inner_begin)
    return Tiles(begin=begin, inner_begin=inner_begin, inner_end=inner_end, edges=edges)


@triton.jit
def edge_tile(edge, tiles):
    tile = tiles.begin + edge
    return tl.where(tile < tiles.inner_begin, tile, tile - tiles.inner_begin + tiles.inner_end)


@triton.jit
def in_band(i, j, seq, sizes):
    return (j >= i + (seq.shift - size(sizes.left))) & (j <= i + (seq.shift + size(sizes.right)))
