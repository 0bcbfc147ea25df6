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
def _place(lists, parts, HEADS: tl.constexpr, program=None):
    """The programs of a query and a key head run together, and so share their reads in L2."""
    blocks = tl.cdiv(lists.group, HEADS)
    if program is None:
        program = tl.program_id(0)
    part, rest = program % parts, program // parts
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
def _products(left, has_left, right, has_right, DIM: tl.constexpr, DEPTH: tl.constexpr):
    """Multiplies each of the vectors at `left` by each of those at `right`."""
    sums = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    for first in range(0, DIM, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        a = tl.load(left[:, None] + columns, has_left[:, None] & (columns < DIM), 0.0)
        b = tl.load(right[:, None] + columns, has_right[:, None] & (columns < DIM), 0.0)
        sums = tl.dot(a, tl.trans(b), sums, input_precision="ieee")
    return sums


@triton.jit
def _add_products(
    targets, has_key, has_head, by_key, vectors, scale, more_by_key, more_vectors, turn,
    DIM: tl.constexpr, MORE_DIM: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Adds to each key its weights times the heads' vectors, and to its first channels a second such sum, unscaled.

    Neighbouring queries often list the same keys, so their programs start at different columns.
    """
    SLABS: tl.constexpr = (DIM + COLUMNS - 1) // COLUMNS
    for step in range(SLABS):
        columns = (step + turn) % SLABS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        b = tl.load(vectors[:, None] + columns, has_head[:, None] & (columns < DIM), 0.0)
        sums = tl.dot(by_key, b, input_precision="ieee") * scale
        if MORE_DIM:
            b = tl.load(more_vectors[:, None] + columns, has_head[:, None] & (columns < MORE_DIM), 0.0)
            sums = tl.dot(more_by_key, b, sums, input_precision="ieee")
        tl.atomic_add(targets[:, None] + columns, sums, has_key[:, None] & (columns < DIM), sem="relaxed")


@triton.jit(do_not_specialize=["count"])
def row_products(out, a, b, count, DIM: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    sums = tl.zeros((ROWS, DEPTH), tl.float32)
    for first in range(0, DIM, DEPTH):
        columns = first + tl.arange(0, DEPTH)[None, :]
        at, exists = rows[:, None] * DIM + columns, (rows < count)[:, None] & (columns < DIM)
        sums += tl.load(a + at, exists, 0.0).to(tl.float32) * tl.load(b + at, exists, 0.0).to(tl.float32)
    tl.store(out + rows, tl.sum(sums, 1), rows < count)


@triton.jit
def listed_scores(out, q, k, lists, DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr):
    tile, entry, kv_head, own_list, vectors, has_head = _place(lists, tl.cdiv(lists.length, KEYS), HEADS)
    places = tile * KEYS + tl.arange(0, KEYS)
    rows = tl.load(own_list + places, places < lists.length, -1)
    scores = _products(q + vectors * DIM, has_head, _rows_of(k, entry, kv_head, rows), rows >= 0, DIM, DEPTH)
    exists = has_head[:, None] & (places < lists.length)[None, :]
    tl.store(out + vectors[:, None] * lists.length + places[None, :], scores, exists)


@triton.jit(do_not_specialize=["together", "sweep_programs"])
def listed_gradients(
    d_scores_out, dk, dv, q, k, v, d_out, lse, deltas, lists, scale, together, sweep_programs,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, VALUES_IN_KEYS: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """A sweep over all queries takes `together` tiles of each list. Lists are sorted, so its sums stay in L2."""
    sweep, program = tl.program_id(0) // sweep_programs, tl.program_id(0) % sweep_programs
    tile, entry, kv_head, own_list, vectors, has_head = _place(lists, together, HEADS, program)
    places = (sweep * together + tile) * KEYS + tl.arange(0, KEYS)
    rows = tl.load(own_list + places, places < lists.length, -1)
    has_key, own_q, own_d_out = rows >= 0, q + vectors * DIM, d_out + vectors * VALUE_DIM
    scores = _products(_rows_of(k, entry, kv_head, rows), has_key, own_q, has_head, DIM, DEPTH)
    weights = tl.where(has_key[:, None], tl.exp(scores * scale - tl.load(lse + vectors, has_head, 0.0)[None, :]), 0.0)
    d_weights = _products(_rows_of(v, entry, kv_head, rows), has_key, own_d_out, has_head, VALUE_DIM, DEPTH)
    d_scores = (weights * (d_weights - tl.load(deltas + vectors, has_head, 0.0)[None, :])).to(q.dtype.element_ty)
    weights = weights.to(q.dtype.element_ty)
    exists = (places < lists.length)[:, None] & has_head[None, :]
    tl.store(d_scores_out + vectors[None, :] * lists.length + places[:, None], d_scores, exists)

    of_keys, turn = _rows_of(dk, entry, kv_head, rows), program // together
    if VALUES_IN_KEYS:
        _add_products(
            of_keys, has_key, has_head, d_scores, own_q, scale, weights, own_d_out, turn, DIM, VALUE_DIM, DEPTH
        )
    else:
        _add_products(of_keys, has_key, has_head, d_scores, own_q, scale, None, None, turn, DIM, 0, DEPTH)
        of_values = _rows_of(dv, entry, kv_head, rows)
        _add_products(of_values, has_key, has_head, weights, own_d_out, 1.0, None, None, turn, VALUE_DIM, 0, DEPTH)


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
    into, weights, q, lists, DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, COLUMNS: tl.constexpr
):
    tile, entry, kv_head, own_list, vectors, has_head = _place(lists, tl.cdiv(lists.length, KEYS), HEADS)
    places = tile * KEYS + tl.arange(0, KEYS)
    rows = tl.load(own_list + places, places < lists.length, -1)
    exists = has_head[:, None] & (places < lists.length)[None, :]
    by_key = tl.trans(tl.load(weights + vectors[:, None] * lists.length + places[None, :], exists, 0.0))
    targets = _rows_of(into, entry, kv_head, rows)
    _add_products(targets, rows >= 0, has_head, by_key, q + vectors * DIM, 1.0, None, None, 0, DIM, 0, COLUMNS)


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
