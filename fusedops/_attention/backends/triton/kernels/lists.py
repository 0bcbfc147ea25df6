"""Matrix products with listed keys, and the scores of an indexer.

A program takes one query, so the rows of a product are the query's heads. Its tensors are contiguous, but for the keys,
whose rows are. `Lists` says how the programs are laid out.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Lists(NamedTuple):
    rows: tl.tensor
    """`[queries, list_heads, length]`, with -1 for no row."""
    length: int
    queries: int
    """In each batch entry."""
    kv_heads: int
    list_heads: int
    group: int


class Keys(NamedTuple):
    data: tl.tensor
    batch_stride: int
    row_stride: int
    head_stride: int


@triton.jit
def _place(lists, parts, HEADS: tl.constexpr):
    """The programs of a query and a key head run together, and so share their reads in L2."""
    blocks = tl.cdiv(lists.group, HEADS)
    part, rest = tl.program_id(0) % parts, tl.program_id(0) // parts
    in_group = rest % blocks * HEADS + tl.arange(0, HEADS)
    kv_head = rest // blocks % lists.kv_heads
    query = (rest // blocks // lists.kv_heads).to(tl.int64)
    vectors = (query * lists.kv_heads + kv_head) * lists.group + in_group
    own_list = lists.rows + (query * lists.list_heads + kv_head % lists.list_heads) * lists.length
    return part, query // lists.queries, kv_head.to(tl.int64), own_list, vectors, in_group < lists.group


@triton.jit
def _rows_of(keys, entry, kv_head, rows):
    return keys.data + entry * keys.batch_stride + kv_head * keys.head_stride + rows.to(tl.int64) * keys.row_stride


@triton.jit
def _products(vectors, has_head, keys, has_key, DIM: tl.constexpr, DEPTH: tl.constexpr):
    sums = tl.zeros((vectors.shape[0], keys.shape[0]), tl.float32)
    for first in range(0, DIM, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        a = tl.load(vectors[:, None] + columns, has_head[:, None] & (columns < DIM), 0.0)
        b = tl.load(keys[:, None] + columns, has_key[:, None] & (columns < DIM), 0.0)
        sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")
    return sums


@triton.jit
def listed_scores(out, q, k, lists, DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr):
    tile, entry, kv_head, own_list, vectors, has_head = _place(lists, tl.cdiv(lists.length, KEYS), HEADS)
    places = tile * KEYS + tl.arange(0, KEYS)
    rows = tl.load(own_list + places, places < lists.length, -1)
    scores = _products(q + vectors * DIM, has_head, _rows_of(k, entry, kv_head, rows), rows >= 0, DIM, DEPTH)
    exists = has_head[:, None] & (places < lists.length)[None, :]
    tl.store(out + vectors[:, None] * lists.length + places[None, :], scores, exists)


@triton.jit
def listed_score_gradients(
    weights_out, d_scores_out, q, k, v, d_out, lse, deltas, lists, scale,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile, entry, kv_head, own_list, vectors, has_head = _place(lists, tl.cdiv(lists.length, KEYS), HEADS)
    places = tile * KEYS + tl.arange(0, KEYS)
    rows = tl.load(own_list + places, places < lists.length, -1)
    scores = _products(q + vectors * DIM, has_head, _rows_of(k, entry, kv_head, rows), rows >= 0, DIM, DEPTH)
    weights = tl.exp(scores * scale - tl.load(lse + vectors, has_head, 0.0)[:, None])
    weights = tl.where((rows >= 0)[None, :], weights, 0.0)
    values = _rows_of(v, entry, kv_head, rows)
    d_weights = _products(d_out + vectors * VALUE_DIM, has_head, values, rows >= 0, VALUE_DIM, DEPTH)
    d_scores = weights * (d_weights - tl.load(deltas + vectors, has_head, 0.0)[:, None])
    at = vectors[:, None] * lists.length + places[None, :]
    exists = has_head[:, None] & (places < lists.length)[None, :]
    tl.store(weights_out + at, weights.to(q.dtype.element_ty), exists)
    tl.store(d_scores_out + at, d_scores.to(q.dtype.element_ty), exists)


@triton.jit
def sum_listed(
    out, weights, k, lists, scale, DIM: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr
):
    slab, entry, kv_head, own_list, vectors, has_head = _place(lists, tl.cdiv(DIM, COLUMNS), HEADS)
    columns = slab * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    sums = tl.zeros((HEADS, COLUMNS), tl.float32)
    for first in range(0, lists.length, DEPTH):
        places = first + tl.arange(0, DEPTH)
        rows = tl.load(own_list + places, places < lists.length, -1)
        exists = has_head[:, None] & (places < lists.length)[None, :]
        a = tl.load(weights + vectors[:, None] * lists.length + places[None, :], exists, 0.0)
        b = tl.load(_rows_of(k, entry, kv_head, rows)[:, None] + columns, (rows >= 0)[:, None] & (columns < DIM), 0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    exists = has_head[:, None] & (columns < DIM)
    tl.store(out + vectors[:, None] * DIM + columns, (sums * scale).to(out.dtype.element_ty), exists)


@triton.jit
def add_to_listed(
    into, weights, q, more_weights, more_q, lists, scale,
    DIM: tl.constexpr, MORE_DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    tile, entry, kv_head, own_list, vectors, has_head = _place(lists, tl.cdiv(lists.length, KEYS), HEADS)
    places = tile * KEYS + tl.arange(0, KEYS)
    rows = tl.load(own_list + places, places < lists.length, -1)
    at = vectors[:, None] * lists.length + places[None, :]
    exists = has_head[:, None] & (places < lists.length)[None, :]
    by_key = tl.trans(tl.load(weights + at, exists, 0.0))
    if MORE_DIM:
        more_by_key = tl.trans(tl.load(more_weights + at, exists, 0.0))
    targets = _rows_of(into, entry, kv_head, rows)[:, None]
    for first in range(0, DIM, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        b = tl.load(q + vectors[:, None] * DIM + columns, has_head[:, None] & (columns < DIM), 0.0)
        sums = tl.dot(by_key, b, input_precision="ieee") * scale
        if MORE_DIM:
            b = tl.load(more_q + vectors[:, None] * MORE_DIM + columns, has_head[:, None] & (columns < MORE_DIM), 0.0)
            sums = tl.dot(more_by_key, b, sums, input_precision="ieee")
        tl.atomic_add(targets + columns, sums, (rows >= 0)[:, None] & (columns < DIM), sem="relaxed")


@triton.jit
def _relu(x):
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=["q_len", "kv_len"])
def index_scores(
    out, q, k, weights, key_scale, firsts, ends, q_len, kv_len, pitch,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS_AT_ONCE: tl.constexpr,
):  # fmt: skip
    """The rows of a product are `QUERIES` queries of one head, or with a single query `HEADS_AT_ONCE` of its heads."""
    key_tiles, query_tiles = tl.cdiv(kv_len, KEYS), tl.cdiv(q_len, QUERIES)
    first_key, rest = tl.program_id(0) % key_tiles * KEYS, tl.program_id(0) // key_tiles
    entry = (rest // query_tiles).to(tl.int64)
    in_entry = rest % query_tiles * QUERIES + tl.arange(0, QUERIES)
    has_query = in_entry < q_len
    queries = entry * q_len + tl.minimum(in_entry, q_len - 1)
    first, end = tl.load(firsts + queries), tl.load(ends + queries)
    if first_key >= tl.max(end) or first_key + KEYS <= tl.min(first):
        return

    keys, columns = first_key + tl.arange(0, KEYS), tl.arange(0, PADDED_DIM)[None, :]
    b = tl.load(_rows_of(k, entry, 0, keys)[:, None] + columns, (keys < kv_len)[:, None] & (columns < DIM), 0.0)
    sums = tl.zeros((QUERIES, KEYS), tl.float32)
    for head in range(0, HEADS, HEADS_AT_ONCE):
        heads = head + tl.arange(0, HEADS_AT_ONCE)
        vectors = queries * HEADS + tl.minimum(heads, HEADS - 1)
        a = tl.load(q + vectors[:, None] * DIM + columns, columns < DIM, 0.0)
        terms = _relu(tl.dot(a, tl.trans(b), input_precision="ieee")) * tl.load(weights + vectors)[:, None]
        if QUERIES == 1:
            terms = tl.sum(tl.where((heads < HEADS)[:, None], terms, 0.0), 0, keep_dims=True)
        sums += terms
    if key_scale is not None:
        sums *= tl.load(key_scale + entry * kv_len + keys, keys < kv_len, 0.0)[None, :]
    sums = tl.where((keys[None, :] >= first[:, None]) & (keys[None, :] < end[:, None]), sums, float("-inf"))
    tl.store(out + queries[:, None] * pitch + keys[None, :], sums, has_query[:, None] & (keys < pitch)[None, :])
