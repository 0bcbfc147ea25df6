"""The backward pass: one kernel over queries for dQ and the bias, then one over keys for dK and dV.

The first also leaves each row's `rowsum(dO * O) - d_lse` in `deltas`. With a bias it leaves in `excesses`
the logarithm of what the row's weights would add up to, which is not 0 if its LSE lost `log(sum)` to rounding.
"""

import triton
import triton.language as tl

from . import common as c
from .common import LOG2_E, size, span

ROUNDED_LSE = tl.constexpr(2.0**12)


@triton.jit
def _weights(s, lse, excess, i, j, present, visible, batch, head, diagonal, extras, SCALED: tl.constexpr):
    """`lse` is +inf for a row without keys. `visible` is None if all are."""
    if SCALED:
        s, steepness = c.logits(
            s, i, j, present, batch, head, diagonal, extras[0], extras[1], extras[2], extras[3], extras[4]
        )
        s = (s - lse) * LOG2_E - excess
    else:
        s, steepness = s * (extras[0] * LOG2_E) - lse * LOG2_E, 1.0
    return tl.exp2(s if visible is None else tl.where(visible, s, -float("inf"))), steepness


@triton.jit
def _query_step(total, tile, held, place, keys, extras, d_bias, sizes, SHAPE: tl.constexpr, EDGE: tl.constexpr):
    """Adds a tile's share to dQ, or to the sum of the weights if `total` is a vector."""
    DIM: tl.constexpr = SHAPE[0]
    VALUE_DIM: tl.constexpr = SHAPE[1]
    KEYS: tl.constexpr = SHAPE[2]
    PAGE: tl.constexpr = SHAPE[3]
    SCALED: tl.constexpr = SHAPE[4]
    PRECISION: tl.constexpr = SHAPE[5]
    ADDED: tl.constexpr = SHAPE[6]
    query, d_out, lse, delta, excess = held
    n, batch, head, kv_head, i, row, real, kv_first, low, high, shift, diagonal = place
    j = tile * KEYS + tl.arange(0, KEYS)
    live = (j >= low) & (j < high) if EDGE else None
    rows = None if keys[4] is None else c.paged_rows(keys[4], n, kv_first + j, live, sizes, PAGE)
    key = c.load(
        c.keys_at(keys[0], keys[1], batch, kv_first + tile * KEYS, kv_head, rows, KEYS), live, DIM, query.shape[1]
    )
    present = real & live[None, :] if EDGE else real
    visible = live[None, :] & c.in_band(i, j[None, :], shift, sizes) if EDGE else None
    s = tl.dot(query, key.T, input_precision=PRECISION)
    weights, steepness = _weights(
        s, lse, excess, i, j[None, :], present, visible, batch, head, diagonal, extras, SCALED
    )
    if len(total.shape) == 1:
        total += tl.sum(weights, 1)
    else:
        value = c.load(
            c.keys_at(keys[2], keys[3], batch, kv_first + tile * KEYS, kv_head, rows, KEYS),
            live,
            VALUE_DIM,
            d_out.shape[1],
        )
        d_weights = tl.dot(d_out, value.T, input_precision=PRECISION)
        if extras[5] is not None:
            d_weights = tl.where(c.kept(extras[5], row, j[None, :], extras[6]), d_weights * extras[7], 0)
        d_scores = weights * (d_weights - delta)
        if d_bias[0] is not None:
            cells = c.bias_at(d_bias[0], d_bias[1], batch, head, i, j[None, :])
            if ADDED:
                tl.atomic_add(cells, d_scores, present, sem="relaxed")
            else:
                tl.store(cells, d_scores, present)
        total = tl.dot((d_scores * steepness).to(key.dtype), key, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize_on_alignment=c.VARYING)
def attention_dq(
    dq, d_bias, deltas, excesses, outs, d_outs, lses, d_lses, q, k, v, bias, q_start, kv_start, kv_len, pages,
    slopes, sinks, seed, d_bias_strides, out_strides, q_strides, k_strides, v_strides, bias_strides, sizes,
    scale, softcap, drop_below, keep_scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LAYOUT: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ADDED: tl.constexpr,
):  # fmt: skip
    PADDED: tl.constexpr = max(triton.next_power_of_2(DIM), 16)
    VALUE_PADDED: tl.constexpr = max(triton.next_power_of_2(VALUE_DIM), 16)
    SHAPE: tl.constexpr = (DIM, VALUE_DIM, KEYS, PAGE, SCALED, PRECISION, ADDED)
    heads, tiles, q_rows = size(sizes, c.HEADS), size(sizes, c.TILES), size(sizes, c.Q_ROWS)
    first, job = (tiles - 1 - tl.program_id(0) % tiles) * ROWS, tl.program_id(0) // tiles
    n, head = job // heads, job % heads
    batch, q_first, queries, kv_first, length, shift = c.sequence(n, q_start, kv_start, kv_len, sizes, LAYOUT)
    if first >= queries:
        return

    live, i = first + tl.arange(0, ROWS) < queries, first + tl.arange(0, ROWS)[:, None]
    real, row = i < queries, (tl.cast(batch, tl.int64) * heads + head) * q_rows + q_first + i
    query = c.load(c.rows_at(q, q_strides, batch, q_first + first, head, ROWS), live, DIM, PADDED)
    d_out = c.load(c.rows_at(d_outs, out_strides, batch, q_first + first, head, ROWS), live, VALUE_DIM, VALUE_PADDED)
    out = c.load(c.rows_at(outs, out_strides, batch, q_first + first, head, ROWS), live, VALUE_DIM, VALUE_PADDED)
    lse, delta = tl.load(lses + row, real, float("inf")), tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1)[:, None]
    if d_lses is not None:
        delta -= tl.load(d_lses + row, real, 0)
    empty = tl.abs(lse) == float("inf")
    lse, delta = tl.where(empty, float("inf"), lse), tl.where(empty, 0, delta)
    tl.store(deltas + row, delta, real)

    left, right, last = size(sizes, c.LEFT), size(sizes, c.RIGHT), tl.minimum(first + ROWS, queries) - 1
    low, high, inner_begin, inner_end = c.reach(first + shift, last + shift, left, right, length, KEYS)
    begin, end = low // KEYS, tl.cdiv(high, KEYS)
    inner_begin, inner_end, edges = c.split_edges(begin, end, inner_begin, inner_end)
    place = (n, batch, head, head // size(sizes, c.GROUP), i, row, real, kv_first, low, high, shift, length - queries)
    keys, targets = (k, k_strides, v, v_strides, pages), (d_bias, d_bias_strides)
    extras = (
        scale,
        softcap,
        None if slopes is None else c.slope(slopes, n, head, sizes),
        bias,
        bias_strides,
        None if seed is None else c.seeds(seed),
        drop_below,
        keep_scale,
    )

    excess = 0.0
    if excesses is not None:
        rounded, sums = (tl.abs(lse) >= ROUNDED_LSE) & ~empty, tl.zeros((ROWS,), tl.float32)
        t, stop = begin, tl.where(tl.max(rounded.to(tl.int32)) > 0, end, 0)
        while t < stop:
            sums = _query_step(
                sums, t, (query, d_out, lse, delta, 0.0), place, keys, extras, targets, sizes, SHAPE, True
            )
            t += 1
        # Under a merged LSE the weights may rightly add up to less than 1.
        tl.store(excesses + row, tl.where(rounded, tl.log2(tl.maximum(sums[:, None], 1)), 0), real)
        # Read back, because Triton 3.6 fails to change the layout of a loop's result on sm80.
        tl.debug_barrier()
        excess = tl.load(excesses + row, real, 0)

    total, held = tl.zeros((ROWS, PADDED), tl.float32), (query, d_out, lse, delta, excess)
    for t in span(inner_begin, inner_end):
        total = _query_step(total, t, held, place, keys, extras, targets, sizes, SHAPE, False)
    for t in span(0, edges):
        total = _query_step(
            total, c.edge_tile(t, begin, inner_begin, inner_end), held, place, keys, extras, targets, sizes, SHAPE, True
        )
    c.store(dq + ((tl.cast(batch, tl.int64) * q_rows + q_first + i) * heads + head) * DIM, total * scale, live, DIM)


@triton.jit
def _key_step(totals, tile, head, held, place, rows, extras, sizes, SHAPE: tl.constexpr, EDGE: tl.constexpr):
    """Scores here are keys by queries. A key that is not `seen` has a gradient that is never stored."""
    DIM: tl.constexpr = SHAPE[0]
    VALUE_DIM: tl.constexpr = SHAPE[1]
    ROWS: tl.constexpr = SHAPE[2]
    SCALED: tl.constexpr = SHAPE[3]
    PRECISION: tl.constexpr = SHAPE[4]
    WITH_DK: tl.constexpr = SHAPE[5]
    WITH_DV: tl.constexpr = SHAPE[6]
    key, value = held
    n, batch, j, seen, q_first, queries, shift, diagonal = place
    i = tile * ROWS + tl.arange(0, ROWS)
    live = i < queries if EDGE else None
    query = c.load(c.rows_at(rows[0], rows[1], batch, q_first + tile * ROWS, head, ROWS), live, DIM, key.shape[1])
    row = (tl.cast(batch, tl.int64) * size(sizes, c.HEADS) + head) * size(sizes, c.Q_ROWS) + q_first + i
    lse = tl.load(rows[4] + row, live, 0) if EDGE else tl.load(rows[4] + row)
    lse = tl.where(lse == -float("inf"), float("inf"), lse)[None, :]
    excess = 0.0 if rows[6] is None else tl.load(rows[6] + row, i < queries, 0)[None, :]
    present = seen & live[None, :] if EDGE else seen
    visible = live[None, :] & c.in_band(i[None, :], j, shift, sizes) if EDGE else None
    s, own = (
        tl.dot(key, query.T, input_precision=PRECISION),
        (extras[0], extras[1], None if extras[2] is None else c.slope(extras[2], n, head, sizes), extras[3], extras[4]),
    )
    weights, steepness = _weights(s, lse, excess, i[None, :], j, present, visible, batch, head, diagonal, own, SCALED)

    d_out = c.load(
        c.rows_at(rows[2], rows[3], batch, q_first + tile * ROWS, head, ROWS), live, VALUE_DIM, value.shape[1]
    )
    dk, dv = totals
    keep = None if extras[5] is None else c.kept(extras[5], row[None, :], j, extras[6])
    if WITH_DK:
        d_weights = tl.dot(value, d_out.T, input_precision=PRECISION)
    if WITH_DV:
        used = weights if keep is None else tl.where(keep, weights, 0)
        dv = tl.dot(used.to(d_out.dtype), d_out, dv, input_precision=PRECISION)
    if WITH_DK:
        if keep is not None:
            d_weights = tl.where(keep, d_weights * extras[7], 0)
        delta = tl.load(rows[5] + row, live, 0) if EDGE else tl.load(rows[5] + row)
        d_scores = weights * (d_weights - delta[None, :]) * steepness
        dk = tl.dot(d_scores.to(query.dtype), query, dk, input_precision=PRECISION)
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
    dk, dv, deltas, excesses, d_outs, lses, q, k, v, bias, q_start, kv_start, kv_len, pages, slopes, sinks, seed,
    gradient_heads, out_strides, q_strides, k_strides, v_strides, bias_strides, sizes,
    scale, softcap, drop_below, keep_scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LAYOUT: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, ADDED: tl.constexpr,
):  # fmt: skip
    """Writes only the keys that some query sees. With ADDED, sequences may share keys. `dk` or `dv` may be None."""
    PADDED: tl.constexpr = max(triton.next_power_of_2(DIM), 16)
    VALUE_PADDED: tl.constexpr = max(triton.next_power_of_2(VALUE_DIM), 16)
    SHAPE: tl.constexpr = (DIM, VALUE_DIM, ROWS, SCALED, PRECISION, dk is not None, dv is not None)
    tiles, together = size(sizes, c.TILES), size(sizes, c.HEADS) // gradient_heads
    first, job = tl.program_id(0) % tiles * KEYS, tl.program_id(0) // tiles
    n, gradient_head = job // gradient_heads, job % gradient_heads
    batch, q_first, queries, kv_first, length, shift = c.sequence(n, q_start, kv_start, kv_len, sizes, LAYOUT)
    if first >= length:
        return

    left, right, j = size(sizes, c.LEFT), size(sizes, c.RIGHT), first + tl.arange(0, KEYS)
    seen = (j < length) & (j >= shift - left) & (j < queries + shift + right)
    kv_head = gradient_head * together // size(sizes, c.GROUP)
    where = kv_first + j if pages is None else c.paged_rows(pages, n, kv_first + j, seen, sizes, PAGE)
    key = c.load(c.at(k, k_strides, batch, where, kv_head)[:, None], seen, DIM, PADDED)
    value = c.load(c.at(v, v_strides, batch, where, kv_head)[:, None], seen, VALUE_DIM, VALUE_PADDED)

    last = tl.minimum(first + KEYS, length) - 1
    low, high, inner_begin, inner_end = c.reach(first - shift, last - shift, right, left, queries, ROWS)
    inner_begin, inner_end, edges = c.split_edges(low // ROWS, tl.cdiv(high, ROWS), inner_begin, inner_end)
    place = (n, batch, j[:, None], seen[:, None], q_first, queries, shift, length - queries)
    rows = (q, q_strides, d_outs, out_strides, lses, deltas, excesses)
    extras = (
        scale,
        softcap,
        slopes,
        bias,
        bias_strides,
        None if seed is None else c.seeds(seed),
        drop_below,
        keep_scale,
    )
    totals = (tl.zeros((KEYS, PADDED), tl.float32), tl.zeros((KEYS, VALUE_PADDED), tl.float32))
    for head in span(gradient_head * together, (gradient_head + 1) * together):
        for t in span(inner_begin, inner_end):
            totals = _key_step(totals, t, head, (key, value), place, rows, extras, sizes, SHAPE, False)
        for t in span(0, edges):
            tile = c.edge_tile(t, low // ROWS, inner_begin, inner_end)
            totals = _key_step(totals, tile, head, (key, value), place, rows, extras, sizes, SHAPE, True)
    index = (tl.cast(batch, tl.int64) * size(sizes, c.KV_ROWS) + where) * gradient_heads + gradient_head
    if dk is not None:
        _write(dk, index, totals[0] * scale, seen, DIM, ADDED)
    if dv is not None:
        _write(dv, index, totals[1] * keep_scale, seen, VALUE_DIM, ADDED)
