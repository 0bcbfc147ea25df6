"""What the kernels share: sequences, tiles of rows, scores and dropout.

Triton would compile a kernel anew whenever an integer became 1 or a multiple of 16. So `sizes` and the
strides, which count 16 bytes, arrive as `4 * value + 2`. `sizes` is the `Sizes` of `arguments.py`.
A local variable that is None cannot join a tuple, so such choices are made inside the tuple.
"""

import triton
import triton.language as tl

from ....._runtime import settings

LOG2_E = tl.constexpr(1.4426950408889634)
DENSE, PACKED, SPACED, PAGED, PAGED_GAPPY = (tl.constexpr(i) for i in range(5))
(
    HEADS,
    GROUP,
    Q_ROWS,
    KV_ROWS,
    LEFT,
    RIGHT,
    BOTTOM_RIGHT,
    TILES,
    TABLE_STRIDE,
    SLOPE_STRIDE,
    REACH,
    MOST_KEYS,
    SPLITS,
) = (tl.constexpr(i) for i in range(13))
VARYING = ["q_start", "kv_start", "kv_len", "pages", "slopes", "sinks", "seed"]
"""Tensors of any alignment."""


def _interpreted_span(start, stop):
    while start < stop:
        yield start
        start = start + 1


# Triton 3.6's interpreter cannot take a run-time `range` under NumPy 2.5, and `while` is not pipelined.
span = _interpreted_span if settings.triton_is_interpreted() else tl.range


@triton.jit
def size(sizes, which: tl.constexpr):
    return (sizes[which] >> 2).to(tl.int32)


@triton.jit
def stride(x, strides, which: tl.constexpr):
    return (strides[which] >> 2) * (128 // x.dtype.element_ty.primitive_bitwidth)


@triton.jit
def at(x, strides, batch, row, head):
    """A pointer, or a vector of them, into `[batch, rows, heads, dim]`."""
    offset = tl.cast(batch, tl.int64) * stride(x, strides, 0) + tl.cast(row, tl.int64) * stride(x, strides, 1)
    return x + (offset + tl.cast(head, tl.int64) * stride(x, strides, 2))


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
def rows_at(x, strides, batch, first, head, COUNT: tl.constexpr):
    return at(x, strides, batch, first, head) + (tl.arange(0, COUNT) * stride(x, strides, 1))[:, None]


@triton.jit
def sequence(n, q_start, kv_start, kv_len, sizes, LAYOUT: tl.constexpr):
    """Its batch, first query, queries, first key, keys, and where the band's diagonal starts.

    Lengths come from the device, so they are clipped to the tensors.
    """
    if LAYOUT == DENSE:
        batch, q_first, queries, kv_first, keys = n, 0, size(sizes, Q_ROWS), 0, size(sizes, KV_ROWS)
    else:
        batch, q_first, kv_first = 0, tl.maximum(tl.load(q_start + n), 0), 0
        queries = tl.minimum(tl.load(q_start + n + 1), size(sizes, Q_ROWS)) - q_first
        if LAYOUT != PAGED:
            kv_first = tl.maximum(tl.load(kv_start + n), 0)
        keys = tl.load(kv_start + n + 1) if LAYOUT == PACKED else tl.load(kv_len + n)
        if LAYOUT == PACKED or LAYOUT == PAGED_GAPPY:  # noqa: SIM109 (Triton has no `in`)
            keys -= kv_first
        keys = tl.minimum(tl.minimum(keys, size(sizes, MOST_KEYS)), size(sizes, REACH) - kv_first)
    return batch, q_first, queries, kv_first, keys, (keys - queries) * size(sizes, BOTTOM_RIGHT)


@triton.jit
def paged_rows(pages, n, positions, live, sizes, PAGE: tl.constexpr):
    entries = pages + n.to(tl.int64) * size(sizes, TABLE_STRIDE) + positions // PAGE
    page = tl.load(entries) if live is None else tl.load(entries, live, 0)
    return tl.minimum(tl.maximum(page, 0), size(sizes, KV_ROWS) // PAGE - 1) * PAGE + positions % PAGE


@triton.jit
def keys_at(x, strides, batch, first, head, rows, COUNT: tl.constexpr):
    """`rows` is None, or where the pages put the keys."""
    return rows_at(x, strides, batch, first, head, COUNT) if rows is None else at(x, strides, 0, rows, head)[:, None]


@triton.jit
def load_codes(words, strides, coefficients, batch, rows, head, live, DIM: tl.constexpr, GROUPS: tl.constexpr):
    """Keys of a quantised cache, as float32. `coefficients` is None for int4, whose rows start with GROUPS of them."""
    batch, rows, head = tl.cast(batch, tl.int64), rows.to(tl.int64)[:, None], head.to(tl.int64)
    starts, present = words + (batch * strides[0] + rows * strides[1] + head * strides[2]), live[:, None]
    if coefficients[0] is None:
        pairs = tl.load(starts + tl.arange(0, GROUPS)[None, :], present, 0)
        packed = tl.load(starts + GROUPS + tl.arange(0, DIM // 8)[None, :], present, 0)
        codes = ((packed[:, :, None] >> 4 * tl.arange(0, 8)) & 15).to(tl.float32)
    else:
        steps = coefficients[1]
        pairs = tl.load(coefficients[0] + (batch * steps[0] + rows * steps[1] + head * steps[2]), present, 0)
        octets = tl.load(starts + tl.arange(0, DIM // 4)[None, :], present, 0)[:, :, None] >> 8 * tl.arange(0, 4)
        # By way of float16, which has the same bits and 8 more in its exponent's bias. Any GPU can do that.
        codes = ((octets & 128) << 8 | (octets & 127) << 7).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
        codes = tl.where(octets & 127 == 127, float("nan"), codes * 256)
    scale = pairs.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    shift = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    grouped = tl.reshape(codes, (rows.shape[0], GROUPS, DIM // GROUPS))
    return tl.reshape(grouped * scale[:, :, None] + shift[:, :, None], (rows.shape[0], DIM))


@triton.jit
def reach(first, last, before, after, length, BLOCK: tl.constexpr):
    """For rows whose diagonals run from `first` to `last`: the columns that some see, and the tiles that all do."""
    low, high = tl.maximum(first - before, 0), tl.maximum(tl.minimum(last + after + 1, length), 0)
    return (
        low,
        high,
        tl.cdiv(tl.maximum(last - before, 0), BLOCK),
        tl.minimum(tl.maximum(first + after + 1, 0), high) // BLOCK,
    )


@triton.jit
def split_edges(begin, end, inner_begin, inner_end):
    """Clips the tiles that need no mask to those from `begin` to `end`, and counts the others."""
    end = tl.maximum(begin, end)
    inner_begin = tl.minimum(tl.maximum(inner_begin, begin), end)
    inner_end = tl.minimum(tl.maximum(inner_end, inner_begin), end)
    return inner_begin, inner_end, end - begin - (inner_end - inner_begin)


@triton.jit
def edge_tile(i, begin, inner_begin, inner_end):
    return tl.where(begin + i < inner_begin, begin + i, begin + i - inner_begin + inner_end)


@triton.jit
def in_band(i, j, shift, sizes):
    return (j >= i + (shift - size(sizes, LEFT))) & (j <= i + (shift + size(sizes, RIGHT)))


@triton.jit
def _tanh(x):
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def bias_at(bias, strides, batch, head, i, j):
    start = bias + (tl.cast(batch, tl.int64) * strides[0] + head.to(tl.int64) * strides[1])
    return start + (i.to(tl.int64) * strides[2] + j.to(tl.int64) * strides[3])


@triton.jit
def logits(s, i, j, live, batch, head, diagonal, scale, softcap, slope, bias, bias_strides):
    """The logits of queries `i` and keys `j`, and the derivative of softcap. `live` guards the bias."""
    s, steepness = s * scale, 1.0
    if softcap is not None:
        capped = _tanh(s * (1 / softcap))
        s, steepness = capped * softcap, 1 - capped * capped
    if slope is not None:
        s -= slope * tl.abs((i + diagonal).to(tl.float32) - j.to(tl.float32))
    if bias is not None:
        term = tl.load(bias_at(bias, bias_strides, batch, head, i, j), live, 0)
        s = tl.where(term, s, -float("inf")) if term.dtype == tl.int1 else s + term.to(tl.float32)
    return s, steepness


@triton.jit
def slope(slopes, n, head, sizes):
    return tl.load(slopes + n * size(sizes, SLOPE_STRIDE) + head)


@triton.jit
def seeds(seed):
    return tl.load(seed), tl.load(seed + 1)


@triton.jit
def _word(seed, index):
    x = (seed.to(tl.uint32) + index.to(tl.uint32)) * tl.full((), 0x9E3779B1, tl.uint32)
    x = (x ^ (x >> 16) ^ (seed >> 32).to(tl.uint32)) * 0x2C1B3C6D
    x = (x ^ (x >> 15)) * 0x297A2D39
    return (x ^ (x >> 16)) | 1


@triton.jit
def kept(seeds, row, j, drop_below):
    """The pattern of `csrc/fmha/extras.cuh`. `row` counts over the batch and the heads."""
    return _word(seeds[0], row) * _word(seeds[1], j) >= (drop_below >> 2).to(tl.uint32)
