"""The forward pass. For decoding, a tile holds all heads of a group, and the keys are split over programs."""

import triton
import triton.language as tl

from . import common as c
from .common import LOG2_E, size, span


@triton.jit
def _step(state, tile, query, place, keys, extras, sizes, SHAPE: tl.constexpr, EDGE: tl.constexpr):
    DIM: tl.constexpr = SHAPE[0]
    VALUE_DIM: tl.constexpr = SHAPE[1]
    KEYS: tl.constexpr = SHAPE[2]
    PAGE: tl.constexpr = SHAPE[3]
    SCALED: tl.constexpr = SHAPE[4]
    PRECISION: tl.constexpr = SHAPE[5]
    GROUPS: tl.constexpr = SHAPE[6]
    out, top, total = state
    n, batch, head, kv_head, i, row, real, kv_first, low, high, shift, diagonal = place
    j = tile * KEYS + tl.arange(0, KEYS)
    live = (j >= low) & (j < high) if EDGE else None
    rows = None if keys[4] is None else c.paged_rows(keys[4], n, kv_first + j, live, sizes, PAGE)
    if GROUPS:
        where, inside = kv_first + j if rows is None else rows, (j >= low) & (j < high)
        key = c.load_codes(keys[0], keys[1], keys[5], batch, where, kv_head, inside, DIM, GROUPS).to(query.dtype)
    else:
        starts = c.keys_at(keys[0], keys[1], batch, kv_first + tile * KEYS, kv_head, rows, KEYS)
        key = c.load(starts, live, DIM, query.shape[1])
    s = tl.dot(query, key.T, input_precision=PRECISION)
    if SCALED:
        present = real & live[None, :] if EDGE else real
        s = c.logits(
            s, i, j[None, :], present, batch, head, diagonal, extras[0], extras[1], extras[2], extras[3], extras[4]
        )[0]
    if EDGE:
        s = tl.where(live[None, :] & c.in_band(i, j[None, :], shift, sizes), s, -float("inf"))

    unit = LOG2_E if SCALED else extras[0] * LOG2_E
    new_top = tl.maximum(top, tl.max(s, 1))
    base = tl.where(new_top == -float("inf"), 0, new_top)
    weights, shrink = tl.exp2((s - base[:, None]) * unit), tl.exp2((top - base) * unit)
    total = total * shrink + tl.sum(weights, 1)
    if extras[5] is not None:
        weights = tl.where(c.kept(extras[5], row, j[None, :], extras[6]), weights, 0)
    if GROUPS:
        value = c.load_codes(keys[2], keys[3], keys[6], batch, where, kv_head, inside, DIM, GROUPS).to(query.dtype)
    else:
        starts = c.keys_at(keys[2], keys[3], batch, kv_first + tile * KEYS, kv_head, rows, KEYS)
        value = c.load(starts, live, VALUE_DIM, out.shape[1])
    return tl.dot(weights.to(value.dtype), value, out * shrink[:, None], input_precision=PRECISION), new_top, total


@triton.jit(do_not_specialize_on_alignment=c.VARYING)
def attention_forward(
    results, lses, k_coefficients, v_coefficients, q, k, v, bias, q_start, kv_start, kv_len, pages, slopes, sinks, seed,
    q_strides, k_strides, v_strides, bias_strides, sizes, scale, softcap, drop_below, keep_scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LAYOUT: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, GROUPED: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    """`results` and `lses` are contiguous, with a first dimension for the splits.

    With GROUPS, K and V are quantised, their strides count words, and the coefficients are a tensor and its strides.
    """
    PADDED: tl.constexpr = max(triton.next_power_of_2(DIM), 16)
    VALUE_PADDED: tl.constexpr = max(triton.next_power_of_2(VALUE_DIM), 16)
    SHAPE: tl.constexpr = (DIM, VALUE_DIM, KEYS, PAGE, SCALED, PRECISION, GROUPS)
    heads, group, tiles, splits = (
        size(sizes, c.HEADS),
        size(sizes, c.GROUP),
        size(sizes, c.TILES),
        size(sizes, c.SPLITS),
    )
    jobs = heads // group if GROUPED else heads
    tile, job = tiles - 1 - tl.program_id(0) % tiles, tl.program_id(0) // tiles
    split, n = job // jobs % splits, job // jobs // splits
    batch, q_first, queries, kv_first, length, shift = c.sequence(n, q_start, kv_start, kv_len, sizes, LAYOUT)
    slots = tile * ROWS + tl.arange(0, ROWS)[:, None]
    if GROUPED:
        kv_head, i, first, last = job % jobs, slots // group, tile * ROWS // group, (tile * ROWS + ROWS - 1) // group
        head = kv_head * group + slots % group
    else:
        head, i, first, last = job % jobs, slots, tile * ROWS, tile * ROWS + ROWS - 1
        kv_head = head // group
    if first >= queries:
        return

    real, q_rows = i < queries, size(sizes, c.Q_ROWS)
    query = c.load(c.at(q, q_strides, batch, q_first + i, head), tl.ravel(real), DIM, PADDED)
    left, right = size(sizes, c.LEFT), size(sizes, c.RIGHT)
    low, high, inner_begin, inner_end = c.reach(
        first + shift, tl.minimum(last, queries - 1) + shift, left, right, length, KEYS
    )
    share = tl.cdiv(tl.maximum(tl.cdiv(high, KEYS) - low // KEYS, 0), splits)
    begin = low // KEYS + split * share
    inner_begin, inner_end, edges = c.split_edges(
        begin, tl.minimum(begin + share, tl.cdiv(high, KEYS)), inner_begin, inner_end
    )

    row = (tl.cast(batch, tl.int64) * heads + head) * q_rows + q_first + i
    place = (n, batch, head, kv_head, i, row, real, kv_first, low, high, shift, length - queries)
    keys, extras = (
        (k, k_strides, v, v_strides, pages, k_coefficients, v_coefficients),
        (
            scale,
            softcap,
            None if slopes is None else c.slope(slopes, n, head, sizes),
            bias,
            bias_strides,
            None if seed is None else c.seeds(seed),
            drop_below,
        ),
    )
    state = (
        tl.zeros((ROWS, VALUE_PADDED), tl.float32),
        tl.full((ROWS,), -float("inf"), tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    for t in span(inner_begin, inner_end):
        state = _step(state, t, query, place, keys, extras, sizes, SHAPE, False)
    for t in span(0, edges):
        state = _step(
            state, c.edge_tile(t, begin, inner_begin, inner_end), query, place, keys, extras, sizes, SHAPE, True
        )

    out, top, total = state[0], state[1][:, None], state[2][:, None]
    lse = tl.where(total == 0, -float("inf"), (top if SCALED else top * scale) + tl.log(total))
    factor = keep_scale / total
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head), -float("inf"))
        factor /= 1 + tl.exp(sink - lse)
        lse = tl.where(total == 0, sink, tl.where(lse < sink, sink, lse) + tl.log(1 + tl.exp(-tl.abs(lse - sink))))
    # Only a batch of one has several sequences, so either way this many rows belong to one split.
    before = (
        split.to(tl.int64)
        * heads
        * q_rows
        * (tl.num_programs(0) // (tiles * jobs * splits) if LAYOUT == c.DENSE else 1)
    )
    starts = results + (before + (tl.cast(batch, tl.int64) * q_rows + q_first + i) * heads + head) * VALUE_DIM
    c.store(starts, out * tl.where(total == 0, 0, factor), tl.ravel(real), VALUE_DIM)
    tl.store(lses + before + row, lse, real)
