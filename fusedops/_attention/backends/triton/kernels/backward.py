"""The backward pass: one kernel over queries for dQ and the bias, then one over keys for dK and dV.

The first also leaves each row's `rowsum(dO * O) - d_lse` in `deltas`. With a bias it leaves in `lse_corrections`
the logarithm of what the row's weights would add up to, which is not 0 if its LSE lost `log(sum)` to rounding.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import common as c
from . import scores
from .common import LOG2_E, size, span
from .records import Constants, Dropout, Modifiers, Operand, QueryTile

ROUNDED_LSE = tl.constexpr(2.0**12)
EPSILON = tl.constexpr(2.0**-23)


class FixedQueries(NamedTuple):
    query: Any
    d_out: Any
    lse: Any
    delta: Any
    lse_correction: Any


class StreamedKeys(NamedTuple):
    k: Operand
    v: Operand
    pages: Any


class FixedKeys(NamedTuple):
    key: Any
    value: Any
    j: Any
    """A column of positions in the sequence."""
    seen: Any
    """A key that no query sees has a gradient that is never stored."""


class StreamedQueries(NamedTuple):
    q: Operand
    d_out: Operand
    lses: Any
    deltas: Any
    lse_corrections: Any


@triton.jit
def _weights(s, lse, lse_correction, i, j, present, visible, seq, head, modifiers, SCALED: tl.constexpr):
    """`lse` is +inf for a row without keys. `visible` is None if all are."""
    if SCALED:
        s, d_softcap = scores.logits(s, i, j, present, seq, head, modifiers)
        s = (s - lse) * LOG2_E - lse_correction
    else:
        s = s * (modifiers.scale * LOG2_E) - lse * LOG2_E
        d_softcap = 1.0
    return tl.exp2(s if visible is None else tl.where(visible, s, -float("inf"))), d_softcap


@triton.jit
def _query_step(
    total, tile, fixed, own, seq, stream, modifiers, dropout, d_bias, sizes, C: tl.constexpr, ADDED: tl.constexpr,
    EDGE: tl.constexpr,
):  # fmt: skip
    """Adds a tile's share to dQ, or to the sum of the weights if `total` is a vector."""
    j = tile * C.BLOCK + tl.arange(0, C.BLOCK)
    live = (j >= own.visible.low) & (j < own.visible.high) if EDGE else None
    rows = None if stream.pages is None else c.paged_rows(stream.pages, seq, j, live, sizes, C.PAGE)
    key = c.load(c.keys_at(stream.k, seq, tile, own.kv_head, rows, C.BLOCK), live, C.DIM, fixed.query.shape[1])
    present = own.real & live[None, :] if EDGE else own.real
    visible = live[None, :] & c.in_band(own.i, j[None, :], seq, sizes) if EDGE else None
    s = tl.dot(fixed.query, key.T, input_precision=C.PRECISION)
    weights, d_softcap = _weights(
        s, fixed.lse, fixed.lse_correction, own.i, j[None, :], present, visible, seq, own.head, modifiers, C.SCALED
    )
    if len(total.shape) == 1:
        total += tl.sum(weights, 1)
    else:
        starts = c.keys_at(stream.v, seq, tile, own.kv_head, rows, C.BLOCK)
        value = c.load(starts, live, C.VALUE_DIM, fixed.d_out.shape[1])
        d_weights = tl.dot(fixed.d_out, value.T, input_precision=C.PRECISION)
        if dropout.seeds is not None:
            d_weights = tl.where(scores.kept(dropout, own.row, j[None, :]), d_weights * dropout.keep_scale, 0)
        d_scores = weights * (d_weights - fixed.delta)
        if d_bias.start is not None:
            cells = scores.bias_at(d_bias, seq.batch, own.head, own.i, j[None, :])
            if ADDED:
                tl.atomic_add(cells, d_scores, present, sem="relaxed")
            else:
                tl.store(cells, d_scores, present)
        total = tl.dot((d_scores * d_softcap).to(key.dtype), key, total, input_precision=C.PRECISION)
    return total


@triton.jit(do_not_specialize_on_alignment=c.VARYING)
def attention_dq(
    dq, d_biases, deltas, lse_corrections, outs, d_outs, lses, d_lses, q, k, v, bias, q_start, kv_start, kv_len, pages,
    slopes, sinks, seed, d_bias_strides, out_strides, q_strides, k_strides, v_strides, bias_strides, sizes,
    scale, softcap, drop_below, keep_scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LAYOUT: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ADDED: tl.constexpr,
):  # fmt: skip
    PADDED: tl.constexpr = max(triton.next_power_of_2(DIM), 16)
    VALUE_PADDED: tl.constexpr = max(triton.next_power_of_2(VALUE_DIM), 16)
    C: tl.constexpr = Constants(DIM, VALUE_DIM, KEYS, PAGE, SCALED, PRECISION)
    heads = size(sizes.heads)
    q_tiles = size(sizes.tiles)
    q_rows = size(sizes.q_rows)

    # Find this program's sequence and rows.
    job = tl.program_id(0) // q_tiles
    head = job % heads
    seq = c.sequence(job // heads, q_start, kv_start, kv_len, sizes, LAYOUT)
    first = (q_tiles - 1 - tl.program_id(0) % q_tiles) * ROWS
    if first >= seq.queries:
        return
    live = first + tl.arange(0, ROWS) < seq.queries
    i = first + tl.arange(0, ROWS)[:, None]
    real = i < seq.queries
    row = (tl.cast(seq.batch, tl.int64) * heads + head) * q_rows + seq.q_first + i

    # Load them, and make their statistics.
    start = seq.q_first + first
    query = c.load(c.rows_at(Operand(q, q_strides), seq.batch, start, head, ROWS), live, DIM, PADDED)
    d_out = c.load(c.rows_at(Operand(d_outs, out_strides), seq.batch, start, head, ROWS), live, VALUE_DIM, VALUE_PADDED)
    out = c.load(c.rows_at(Operand(outs, out_strides), seq.batch, start, head, ROWS), live, VALUE_DIM, VALUE_PADDED)
    lse = tl.load(lses + row, real, float("inf"))
    delta = tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)[:, None]
    if d_lses is not None:
        delta -= tl.load(d_lses + row, real, 0)
    empty = tl.abs(lse) == float("inf")
    lse = tl.where(empty, float("inf"), lse)
    delta = tl.where(empty, 0, delta)
    tl.store(deltas + row, delta, real)

    last = tl.minimum(first + ROWS, seq.queries) - 1
    visible = c.visible_range(first + seq.shift, last + seq.shift, size(sizes.left), size(sizes.right), seq.keys, KEYS)
    end = tl.cdiv(visible.high, KEYS)
    tiles = c.split_edges(visible.low // KEYS, end, visible)
    own = QueryTile(head=head, kv_head=head // size(sizes.group), i=i, row=row, real=real, visible=visible)
    stream = StreamedKeys(Operand(k, k_strides), Operand(v, v_strides), pages)
    d_bias = Operand(d_biases, d_bias_strides)
    modifiers = Modifiers(
        scale=scale,
        softcap=softcap,
        slope=None if slopes is None else scores.head_slope(slopes, seq, head, sizes),
        bias=Operand(bias, bias_strides),
    )
    dropout = Dropout(None if seed is None else scores.seeds(seed), drop_below, keep_scale)

    lse_correction = 0.0
    if lse_corrections is not None:
        rounded = (tl.abs(lse) >= ROUNDED_LSE) & ~empty
        uncorrected = FixedQueries(query=query, d_out=d_out, lse=lse, delta=delta, lse_correction=0.0)
        sums = tl.zeros((ROWS,), tl.float32)
        stop = tl.where(tl.max(rounded.to(tl.int32)) > 0, end, 0)
        t = tiles.begin
        while t < stop:
            sums = _query_step(
                sums, t, uncorrected, own, seq, stream, modifiers, dropout, d_bias, sizes, C, ADDED, True
            )
            t += 1
        # A sum too small to come from rounding is right, under a merged LSE.
        found = tl.log2(sums[:, None])
        tl.store(lse_corrections + row, tl.where(rounded & (found > -tl.abs(lse) * (EPSILON * LOG2_E)), found, 0), real)
        # Read back, because Triton 3.6 fails to change the layout of a loop's result on sm80.
        tl.debug_barrier()
        lse_correction = tl.load(lse_corrections + row, real, 0)

    fixed = FixedQueries(query=query, d_out=d_out, lse=lse, delta=delta, lse_correction=lse_correction)
    total = tl.zeros((ROWS, PADDED), tl.float32)
    for tile in span(tiles.inner_begin, tiles.inner_end):
        total = _query_step(total, tile, fixed, own, seq, stream, modifiers, dropout, d_bias, sizes, C, ADDED, False)
    for edge in span(0, tiles.edges):
        tile = c.edge_tile(edge, tiles)
        total = _query_step(total, tile, fixed, own, seq, stream, modifiers, dropout, d_bias, sizes, C, ADDED, True)
    dq_rows = (tl.cast(seq.batch, tl.int64) * q_rows + seq.q_first + i) * heads + head
    c.store(dq + dq_rows * DIM, total * scale, live, DIM)


@triton.jit
def _key_step(
    gradients, tile, head, fixed, seq, stream, modifiers, dropout, sizes, C: tl.constexpr, WITH_DK: tl.constexpr,
    WITH_DV: tl.constexpr, EDGE: tl.constexpr,
):  # fmt: skip
    """Scores here are keys by queries."""
    dk, dv = gradients
    i = tile * C.BLOCK + tl.arange(0, C.BLOCK)
    live = i < seq.queries if EDGE else None
    start = seq.q_first + tile * C.BLOCK
    query = c.load(c.rows_at(stream.q, seq.batch, start, head, C.BLOCK), live, C.DIM, fixed.key.shape[1])
    row = (tl.cast(seq.batch, tl.int64) * size(sizes.heads) + head) * size(sizes.q_rows) + seq.q_first + i
    lse = tl.load(stream.lses + row, live, 0) if EDGE else tl.load(stream.lses + row)
    lse = tl.where(lse == -float("inf"), float("inf"), lse)[None, :]
    lse_correction = (
        0.0 if stream.lse_corrections is None else tl.load(stream.lse_corrections + row, i < seq.queries, 0)[None, :]
    )
    present = fixed.seen & live[None, :] if EDGE else fixed.seen
    visible = live[None, :] & c.in_band(i[None, :], fixed.j, seq, sizes) if EDGE else None
    s = tl.dot(fixed.key, query.T, input_precision=C.PRECISION)
    weights, d_softcap = _weights(
        s, lse, lse_correction, i[None, :], fixed.j, present, visible, seq, head, modifiers, C.SCALED
    )

    d_out = c.load(c.rows_at(stream.d_out, seq.batch, start, head, C.BLOCK), live, C.VALUE_DIM, fixed.value.shape[1])
    keep = None if dropout.seeds is None else scores.kept(dropout, row[None, :], fixed.j)
    if WITH_DK:
        d_weights = tl.dot(fixed.value, d_out.T, input_precision=C.PRECISION)
    if WITH_DV:
        used = weights if keep is None else tl.where(keep, weights, 0)
        dv = tl.dot(used.to(d_out.dtype), d_out, dv, input_precision=C.PRECISION)
    if WITH_DK:
        if keep is not None:
            d_weights = tl.where(keep, d_weights * dropout.keep_scale, 0)
        delta = tl.load(stream.deltas + row, live, 0) if EDGE else tl.load(stream.deltas + row)
        d_scores = weights * (d_weights - delta[None, :]) * d_softcap
        dk = tl.dot(d_scores.to(query.dtype), query, dk, input_precision=C.PRECISION)
    return dk, dv


@triton.jit
def _write(to, index, tile, seen, DIM: tl.constexpr, ADDED: tl.constexpr):
    if ADDED:
        columns = tl.arange(0, tile.shape[1])[None, :]
        tl.atomic_add(to + index[:, None] * DIM + columns, tile, seen[:, None] & (columns < DIM), sem="relaxed")
    else:
        c.store(to + index[:, None] * DIM, tile, seen, DIM)


@triton.jit(do_not_specialize=["gradient_heads"], do_not_specialize_on_alignment=c.VARYING)
def attention_dkv(
    dk, dv, deltas, lse_corrections, d_outs, lses, q, k, v, bias, q_start, kv_start, kv_len, pages, slopes, sinks, seed,
    gradient_heads, out_strides, q_strides, k_strides, v_strides, bias_strides, sizes,
    scale, softcap, drop_below, keep_scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LAYOUT: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ADDED: tl.constexpr,
):  # fmt: skip
    """Writes only the keys that some query sees. With ADDED, sequences may share keys. `dk` or `dv` may be None."""
    PADDED: tl.constexpr = max(triton.next_power_of_2(DIM), 16)
    VALUE_PADDED: tl.constexpr = max(triton.next_power_of_2(VALUE_DIM), 16)
    C: tl.constexpr = Constants(DIM, VALUE_DIM, ROWS, PAGE, SCALED, PRECISION)
    WITH_DK: tl.constexpr = dk is not None
    WITH_DV: tl.constexpr = dv is not None
    key_tiles = size(sizes.tiles)
    left = size(sizes.left)
    right = size(sizes.right)

    # Find this program's sequence and keys, and the query heads that it sums over.
    job = tl.program_id(0) // key_tiles
    gradient_head = job % gradient_heads
    together = size(sizes.heads) // gradient_heads
    seq = c.sequence(job // gradient_heads, q_start, kv_start, kv_len, sizes, LAYOUT)
    first = tl.program_id(0) % key_tiles * KEYS
    if first >= seq.keys:
        return

    j = first + tl.arange(0, KEYS)
    seen = (j < seq.keys) & (j >= seq.shift - left) & (j < seq.queries + seq.shift + right)
    kv_head = gradient_head * together // size(sizes.group)
    where = seq.kv_first + j if pages is None else c.paged_rows(pages, seq, j, seen, sizes, PAGE)
    key = c.load(c.at(Operand(k, k_strides), seq.batch, where, kv_head)[:, None], seen, DIM, PADDED)
    value = c.load(c.at(Operand(v, v_strides), seq.batch, where, kv_head)[:, None], seen, VALUE_DIM, VALUE_PADDED)
    fixed = FixedKeys(key=key, value=value, j=j[:, None], seen=seen[:, None])

    last = tl.minimum(first + KEYS, seq.keys) - 1
    visible = c.visible_range(first - seq.shift, last - seq.shift, right, left, seq.queries, ROWS)
    tiles = c.split_edges(visible.low // ROWS, tl.cdiv(visible.high, ROWS), visible)
    stream = StreamedQueries(
        q=Operand(q, q_strides),
        d_out=Operand(d_outs, out_strides),
        lses=lses,
        deltas=deltas,
        lse_corrections=lse_corrections,
    )
    dropout = Dropout(None if seed is None else scores.seeds(seed), drop_below, keep_scale)
    sums = (tl.zeros((KEYS, PADDED), tl.float32), tl.zeros((KEYS, VALUE_PADDED), tl.float32))
    for head in span(gradient_head * together, (gradient_head + 1) * together):
        modifiers = Modifiers(
            scale=scale,
            softcap=softcap,
            slope=None if slopes is None else scores.head_slope(slopes, seq, head, sizes),
            bias=Operand(bias, bias_strides),
        )
        for tile in span(tiles.inner_begin, tiles.inner_end):
            sums = _key_step(
                sums, tile, head, fixed, seq, stream, modifiers, dropout, sizes, C, WITH_DK, WITH_DV, False
            )
        for edge in span(0, tiles.edges):
            tile = c.edge_tile(edge, tiles)
            sums = _key_step(sums, tile, head, fixed, seq, stream, modifiers, dropout, sizes, C, WITH_DK, WITH_DV, True)

    key_sums, value_sums = sums
    index = (tl.cast(seq.batch, tl.int64) * size(sizes.kv_rows) + where) * gradient_heads + gradient_head
    if WITH_DK:
        _write(dk, index, key_sums * scale, seen, DIM, ADDED)
    if WITH_DV:
        _write(dv, index, value_sums * keep_scale, seen, VALUE_DIM, ADDED)
