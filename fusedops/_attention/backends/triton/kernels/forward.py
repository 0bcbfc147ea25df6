"""The forward pass. For decoding, a tile holds all heads of a group, and the keys are split over programs."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from . import common as c
from . import scores
from .common import LOG2_E, size, span
from .records import Constants, Dropout, Modifiers, Operand, QueryTile


class Cache(NamedTuple):
    k: Operand
    v: Operand
    pages: Any
    k_coefficients: Operand
    v_coefficients: Operand
    score_scale: Any
    """With FP8 keys, the product of each row's scale and theirs."""


@triton.jit
def _step(
    state, tile, query, latent_query, own, seq, cache, modifiers, dropout, sizes, C: tl.constexpr, GROUPS: tl.constexpr,
    EDGE: tl.constexpr,
):  # fmt: skip
    out, row_max, row_sum = state
    j = tile * C.BLOCK + tl.arange(0, C.BLOCK)
    inside = (j >= own.visible.low) & (j < own.visible.high)
    live = inside if EDGE else None
    rows = None if cache.pages is None else c.paged_rows(cache.pages, seq, j, live, sizes, C.PAGE)
    if GROUPS:
        where = seq.kv_first + j if rows is None else rows
        key = c.load_codes(cache.k, cache.k_coefficients, seq.batch, where, own.kv_head, inside, C.DIM, GROUPS)
        key = key.to(query.dtype)
    else:
        key = c.load(c.keys_at(cache.k, seq, tile, own.kv_head, rows, C.BLOCK), live, C.DIM, query.shape[1])
    if key.dtype == tl.uint8:
        key = c.widen_fp8(key, query.dtype)
    s = tl.dot(query, key.T, input_precision=C.PRECISION)
    if cache.score_scale is not None:
        s *= cache.score_scale
    if latent_query is not None:
        value = c.load(c.keys_at(cache.v, seq, tile, own.kv_head, rows, C.BLOCK), live, C.VALUE_DIM, out.shape[1])
        s = tl.dot(latent_query, value.T, s)
    if C.SCALED:
        present = own.real & live[None, :] if EDGE else own.real
        s, _ = scores.logits(s, own.i, j[None, :], present, seq, own.head, modifiers)
    if EDGE:
        s = tl.where(live[None, :] & c.in_band(own.i, j[None, :], seq, sizes), s, -float("inf"))

    to_log2 = LOG2_E if C.SCALED else modifiers.scale * LOG2_E
    new_max = tl.maximum(row_max, tl.max(s, 1))
    base = tl.where(new_max == -float("inf"), 0, new_max)
    weights = tl.exp2((s - base[:, None]) * to_log2)
    rescale = tl.exp2((row_max - base) * to_log2)
    row_sum = row_sum * rescale + tl.sum(weights, 1)
    if dropout.seeds is not None:
        weights = tl.where(scores.kept(dropout, own.row, j[None, :]), weights, 0)

    if GROUPS:
        value = c.load_codes(cache.v, cache.v_coefficients, seq.batch, where, own.kv_head, inside, C.DIM, GROUPS)
        value = value.to(query.dtype)
    elif latent_query is None:
        value = c.load(c.keys_at(cache.v, seq, tile, own.kv_head, rows, C.BLOCK), live, C.VALUE_DIM, out.shape[1])
    if value.dtype == tl.uint8:
        value = c.widen_fp8(value, query.dtype)
    out = tl.dot(weights.to(value.dtype), value, out * rescale[:, None], input_precision=C.PRECISION)
    return out, new_max, row_sum


@triton.jit
def _score_scale(q_scales, k_scales, seq, own):
    scale = c.scale_at(k_scales, seq.number, 0, own.kv_head)
    if q_scales.start is not None:
        scale *= c.scale_at(q_scales, seq.number, seq.q_first + tl.minimum(own.i, seq.queries - 1), own.head)
    return scale


@triton.jit(do_not_specialize_on_alignment=c.VARYING)
def attention_forward(
    results, lses, k_coefficients, v_coefficients, q_scales, k_scales, v_scales,
    q, k, v, bias, q_start, kv_start, kv_len, pages, slopes, sinks, seed,
    q_strides, k_strides, v_strides, bias_strides, sizes, scale, softcap, drop_below, keep_scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LAYOUT: tl.constexpr, PAGE: tl.constexpr, SCALED: tl.constexpr,
    PRECISION: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, GROUPED: tl.constexpr, GROUPS: tl.constexpr,
    LATENT: tl.constexpr,
):  # fmt: skip
    """`results` and `lses` are contiguous, with a first dimension for the splits.

    With GROUPS, K and V are quantised and their strides count words. The coefficients are `Operand`s, as are
    the scales of K and V that come as bytes of FP8. With LATENT, a query has VALUE_DIM channels for V before its DIM
    for K.
    """
    PADDED: tl.constexpr = max(triton.next_power_of_2(DIM), 16)
    VALUE_PADDED: tl.constexpr = max(triton.next_power_of_2(VALUE_DIM), 16)
    C: tl.constexpr = Constants(DIM, VALUE_DIM, KEYS, PAGE, SCALED, PRECISION)
    heads = size(sizes.heads)
    group = size(sizes.group)
    q_tiles = size(sizes.tiles)
    q_rows = size(sizes.q_rows)
    splits = size(sizes.splits)

    # Find this program's sequence, rows and split.
    jobs = heads // group if GROUPED else heads
    job = tl.program_id(0) // q_tiles
    split = job // jobs % splits
    seq = c.sequence(job // jobs // splits, q_start, kv_start, kv_len, sizes, LAYOUT)
    first = (q_tiles - 1 - tl.program_id(0) % q_tiles) * ROWS
    last = first + ROWS - 1
    i = first + tl.arange(0, ROWS)[:, None]
    if GROUPED:
        kv_head = job % jobs
        head = kv_head * group + i % group
        i //= group
        first //= group
        last //= group
    else:
        head = job % jobs
        kv_head = head // group
    if first >= seq.queries:
        return

    # Find the tiles of keys that it takes.
    last = tl.minimum(last, seq.queries - 1)
    visible = c.visible_range(first + seq.shift, last + seq.shift, size(sizes.left), size(sizes.right), seq.keys, KEYS)
    end = tl.cdiv(visible.high, KEYS)
    split_tiles = tl.cdiv(tl.maximum(end - visible.low // KEYS, 0), splits)
    begin = visible.low // KEYS + split * split_tiles
    tiles = c.split_edges(begin, tl.minimum(begin + split_tiles, end), visible)

    real = i < seq.queries
    row = (tl.cast(seq.batch, tl.int64) * heads + head) * q_rows + seq.q_first + i
    own = QueryTile(head=head, kv_head=kv_head, i=i, row=row, real=real, visible=visible)
    starts = c.at(Operand(q, q_strides), seq.batch, seq.q_first + i, head)
    query = c.load(starts + VALUE_DIM if LATENT else starts, tl.ravel(real), DIM, PADDED)
    latent_query = c.load(starts, tl.ravel(real), VALUE_DIM, VALUE_PADDED) if LATENT else None
    cache = Cache(
        k=Operand(k, k_strides),
        v=Operand(v, v_strides),
        pages=pages,
        k_coefficients=k_coefficients,
        v_coefficients=v_coefficients,
        score_scale=None if k_scales.start is None else _score_scale(q_scales, k_scales, seq, own),
    )
    modifiers = Modifiers(
        scale=scale,
        softcap=softcap,
        slope=None if slopes is None else scores.head_slope(slopes, seq, head, sizes),
        bias=Operand(bias, bias_strides),
    )
    dropout = Dropout(None if seed is None else scores.seeds(seed), drop_below, keep_scale)
    state = (
        tl.zeros((ROWS, VALUE_PADDED), tl.float32),
        tl.full((ROWS,), -float("inf"), tl.float32),
        tl.zeros((ROWS,), tl.float32),
    )
    for tile in span(tiles.inner_begin, tiles.inner_end):
        state = _step(state, tile, query, latent_query, own, seq, cache, modifiers, dropout, sizes, C, GROUPS, False)
    for edge in span(0, tiles.edges):
        tile = c.edge_tile(edge, tiles)
        state = _step(state, tile, query, latent_query, own, seq, cache, modifiers, dropout, sizes, C, GROUPS, True)

    # Normalise and store.
    out, row_max, row_sum = state
    row_max = row_max[:, None]
    row_sum = row_sum[:, None]
    lse = tl.where(row_sum == 0, -float("inf"), (row_max if SCALED else row_max * scale) + tl.log(row_sum))
    factor = keep_scale / row_sum
    if v_scales.start is not None:
        factor *= c.scale_at(v_scales, seq.number, 0, kv_head)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head), -float("inf"))
        factor /= 1 + tl.exp(sink - lse)
        lse = tl.where(row_sum == 0, sink, tl.where(lse < sink, sink, lse) + tl.log(1 + tl.exp(-tl.abs(lse - sink))))
    # Only a batch of one has several sequences.
    batches = tl.num_programs(0) // (q_tiles * jobs * splits) if LAYOUT == c.DENSE else 1
    earlier_rows = split.to(tl.int64) * heads * q_rows * batches
    out_rows = earlier_rows + (tl.cast(seq.batch, tl.int64) * q_rows + seq.q_first + i) * heads + head
    c.store(results + out_rows * VALUE_DIM, out * tl.where(row_sum == 0, 0, factor), tl.ravel(real), VALUE_DIM)
    tl.store(lses + earlier_rows + row, lse, real)
