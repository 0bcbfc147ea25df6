"""Triton kernels for rotary embedding from tables, and for a step on a cache.

A tensor of values comes as its address and its strides over batch, row, head and channel. No argument nests tuples:
after a branch, Triton forgets the constants in those, such as a stride of 1. Sizes come through `opaque`.
"""

import triton
import triton.language as tl

from .. import check_sequences
from . import step

TABLE_IS_SHORT = tl.constexpr(step.TABLE_IS_SHORT)
CACHE_IS_FULL = tl.constexpr(step.CACHE_IS_FULL)
NO_SUCH_SLOT = tl.constexpr(step.NO_SUCH_SLOT)
BAD_NEW_OFFSETS = tl.constexpr(step.BAD_NEW_OFFSETS)
BAD_PAGE = tl.constexpr(check_sequences.BAD_PAGE)
HEADS = tl.constexpr(16)
"""That a program moves at a time."""
CHANNELS = tl.constexpr(64)
"""That it copies at a time."""
LARGEST_FP8 = tl.constexpr(step.LARGEST_FP8)


@triton.jit
def _cells(place, group, head, columns):
    return place[0] + place[2] * place[1][0] + group * place[1][1] + head * place[1][2] + columns * place[1][3]


@triton.jit
def _store(cells, values, inside, descales, head, heads):
    """Quantises real values on their way to FP8. `descales` is the address and the stride of the heads' own."""
    if cells.dtype.element_ty.is_fp8() and not values.dtype.is_fp8():
        values = values.to(tl.float32)
        if descales is not None:
            values = tl.div_rn(values, tl.load(descales[0] + head * descales[1], head < heads, 1).to(tl.float32))
        values = tl.clamp(values, -LARGEST_FP8, LARGEST_FP8, tl.PropagateNan.ALL)
    tl.store(cells, values, inside)


@triton.jit
def move_heads(
    to, source, group, heads, fits, cos, sin,
    HALF: tl.constexpr, ADJACENT: tl.constexpr, PAIRS: tl.constexpr, HEADS: tl.constexpr, descales=None,
):  # fmt: skip
    """`to` and `source` are a tensor, its strides and a row. Adjacent pairs move as whole rows, for wide accesses."""
    columns = tl.arange(0, PAIRS * (1 + ADJACENT))[None, :]
    start = 0
    while start < heads:
        head = (start + tl.arange(0, HEADS)[:, None]).to(tl.int64)
        inside = fits & (columns < HALF * (1 + ADJACENT)) & (head < heads)
        cells = _cells(source, group, head, columns)
        if ADJACENT:
            a, b = tl.split(tl.reshape(tl.load(cells, inside), HEADS, PAIRS, 2))
        else:
            a, b = tl.load(cells, inside), tl.load(cells + HALF * source[1][3], inside)
        if cos is not None:
            a, b = a.to(cos.dtype) * cos - b.to(cos.dtype) * sin, b.to(cos.dtype) * cos + a.to(cos.dtype) * sin
        cells = _cells(to, group, head, columns)
        if ADJACENT:
            _store(cells, tl.reshape(tl.join(a, b), HEADS, 2 * PAIRS), inside, descales, head, heads)
        else:
            _store(cells, a, inside, descales, head, heads)
            _store(cells + HALF * to[1][3], b, inside, descales, head, heads)
        start += HEADS


@triton.jit
def _token(x, batch, row):
    """A place as `move_heads` takes it."""
    return x.data + batch.to(tl.int64) * x.batch, (x.row, 0, x.head, x.channel), row.to(tl.int64)


@triton.jit
def _locate(token, length, starts, sequences):
    """A token's batch entry, row, sequence, number within that, and whether it belongs to any."""
    batch = token // length
    row = token % length
    if starts is None:
        sequence = batch
        number = row
        real = row >= 0
    else:
        sequence = row * 0
        above = sequence + sequences
        while above - sequence > 1:
            middle = (sequence + above) // 2
            later = tl.load(starts + middle) <= row
            sequence = tl.where(later, middle, sequence)
            above = tl.where(later, above, middle)
        number = row - tl.load(starts + sequence)
        real = (number >= 0) & (row < tl.load(starts + sequences))
    return batch, row, sequence, number, real


@triton.jit
def _entry(values, sequence, otherwise):
    if values is None:  # noqa: SIM108 (Triton would compile both sides of an expression)
        entry = sequence * 0 + otherwise
    else:
        entry = tl.load(values + sequence)
    return entry


@triton.jit
def _copy_channels(to, source, heads, fits, FIRST: tl.constexpr, END: tl.constexpr, descales):
    start = 0
    while start < heads:
        head = (start + tl.arange(0, HEADS)[:, None]).to(tl.int64)
        for first in tl.static_range(FIRST, END, CHANNELS):
            channel = first + tl.arange(0, CHANNELS)[None, :]
            inside = fits & (head < heads) & (channel < END)
            values = tl.load(_cells(source, 0, head, channel), inside)
            _store(_cells(to, 0, head, channel), values, inside, descales, head, heads)
        start += HEADS


@triton.jit
def _turn(to, source, heads, fits, tables, position, real, sign, DIM: tl.constexpr, FORM: tl.constexpr, descales=None):
    """Moves one token's first DIM channels. It turns the pairs only if the token is `real`."""
    listed = (position >= 0) & (position < tables.rows // 4)
    tl.device_assert(listed | ~real, TABLE_IS_SHORT)
    pair = tl.arange(0, FORM.padded_pairs)[None, :]
    inside = listed & real & (pair < FORM.pairs)
    row = position.to(tl.int64)
    cos = tl.load(tables.cos + row * tables.cos_row + pair * tables.cos_pair, inside, 1).to(FORM.dtype)
    sin = tl.load(tables.sin + row * tables.sin_row + pair * tables.sin_pair, inside, 0).to(FORM.dtype) * sign
    move_heads(to, source, 0, heads, fits, cos, sin, FORM.pairs, FORM.interleaved, FORM.padded_pairs, HEADS, descales)
    if 2 * FORM.pairs < DIM:
        _copy_channels(to, source, heads, fits, 2 * FORM.pairs, DIM, descales)


@triton.jit
def rotate(out, x, tables, firsts, starts, sizes, heads, SIGN: tl.constexpr, DIM: tl.constexpr, FORM: tl.constexpr):
    """One program for each token."""
    length, sequences, first = sizes
    batch, row, sequence, number, real = _locate(tl.program_id(0), length // 4, starts, sequences // 4)
    position = _entry(firsts, sequence, first // 4) + number
    _turn(_token(out, batch, row), _token(x, batch, row), heads, True, tables, position, real, SIGN, DIM, FORM)


@triton.jit
def _describe(sequence, results, indices, length, sizes):
    """Writes one sequence's entries of `Prepared`. The program after the last sequence's ends the offsets."""
    q_start, kv_start, kv_len = results
    sequences = sizes.sequences // 4
    if indices.q_start is None:
        tl.store(q_start + sequence, sequence * (sizes.q_len // 4))
    if sequence == sequences:
        tl.store(kv_start + sequence, sequence * (sizes.pitch // 4))
    else:
        before = _entry(indices.lengths, sequence, length // 4)
        if indices.new_start is None:
            count = sequence * 0 + sizes.new_len // 4
        else:
            first = tl.load(indices.new_start + sequence)
            after = tl.load(indices.new_start + sequence + 1)
            rises = ((first == 0) | (sequence > 0)) & (first <= after) & (after <= sizes.new_len // 4)
            tl.device_assert(rises, BAD_NEW_OFFSETS)
            count = after - first
        idle = before < 0
        if indices.q_start is not None:
            queries = tl.load(indices.q_start + sequence + 1) - tl.load(indices.q_start + sequence)
            idle = idle | ((queries == 0) & (count == 0))
        left = tl.where(idle, 0, _entry(indices.left_padding, sequence, 0))
        fits = (left >= 0) & (left <= before) & (before <= sizes.capacity // 4 - count)
        tl.device_assert(fits | idle, CACHE_IS_FULL)
        end = tl.where(idle, 0, before + count)
        if indices.page_table is None:
            slot = _entry(indices.slots, sequence, sequence)
            if indices.slots is not None:
                slot = tl.where(idle, 0, slot)
            tl.device_assert((slot >= 0) & (slot < sizes.slots // 4), NO_SUCH_SLOT)
            tl.store(kv_start + sequence, slot * (sizes.pitch // 4) + left)
            tl.store(kv_len + sequence, end - left)
        else:
            tl.store(kv_start + sequence, left)
            tl.store(kv_len + sequence, end)


@triton.jit
def _turn_query(
    token, q, q_out, tables, indices, length, sizes, heads, ADVANCE: tl.constexpr, DIM: tl.constexpr, FORM: tl.constexpr
):
    batch, row, sequence, number, real = _locate(token, sizes.q_len // 4, indices.q_start, sizes.sequences // 4)
    before = _entry(indices.lengths, sequence, length // 4)
    real = real & (before >= 0)
    position = _entry(indices.positions, sequence, before)
    if ADVANCE:
        position += number
    to = _token(q_out, batch, row)
    _turn(to, _token(q, batch, row), heads, True, tables, position, real, 1, DIM, FORM)


@triton.jit
def _write_key(
    token,
    k,
    v,
    k_cache,
    v_cache,
    k_descale,
    v_descale,
    tables,
    indices,
    length,
    sizes,
    heads,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FORM: tl.constexpr,
):
    batch, row, sequence, number, real = _locate(token, sizes.new_len // 4, indices.new_start, sizes.sequences // 4)
    before = _entry(indices.lengths, sequence, length // 4)
    real = real & (before >= 0)
    place = before + number
    fits = real & (place >= 0) & (place < sizes.capacity // 4)
    if indices.page_table is None:
        slot = _entry(indices.slots, sequence, sequence)
    else:
        page_size = sizes.slot_len // 4
        pages = indices.page_table + sequence.to(tl.int64) * (sizes.capacity // 4 // page_size)
        slot = tl.load(pages + place // page_size, fits, 0)
        place = place % page_size
    exists = (slot >= 0) & (slot < sizes.slots // 4)
    if indices.page_table is not None:
        tl.device_assert(exists | ~fits, BAD_PAGE)
    fits = fits & exists

    of_keys = None
    of_values = None
    if k_descale is not None:
        of_keys = (k_descale.data + sequence * k_descale.sequence, k_descale.head)
    if v_descale is not None:
        of_values = (v_descale.data + sequence * v_descale.sequence, v_descale.head)
    to = _token(k_cache, slot, place)
    source = _token(k, batch, row)
    if FORM is None:
        _copy_channels(to, source, heads, fits, 0, DIM, of_keys)
    else:
        position = _entry(indices.positions, sequence, before) + number
        _turn(to, source, heads, fits, tables, position, real, 1, DIM, FORM, of_keys)
    _copy_channels(_token(v_cache, slot, place), _token(v, batch, row), heads, fits, 0, VALUE_DIM, of_values)


@triton.jit
def append(
    results,
    q,
    q_out,
    k,
    v,
    k_cache,
    v_cache,
    k_descale,
    v_descale,
    tables,
    indices,
    length,
    sizes,
    heads,
    kv_heads,
    WRITES: tl.constexpr,
    ADVANCE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    FORM: tl.constexpr,
):
    """A program for each sequence and one more, then one for each new key, then one for each query to rotate.

    `length` is that of every sequence, if `indices` has no lengths.
    """
    program = tl.program_id(0)
    token = program - (sizes.sequences // 4 + 1)
    if token < 0:
        _describe(program, results, indices, length, sizes)
    if WRITES:
        new_tokens = sizes.new_tokens // 4
        if (token >= 0) & (token < new_tokens):
            _write_key(
                token, k, v, k_cache, v_cache, k_descale, v_descale, tables, indices, length, sizes, kv_heads,
                DIM, VALUE_DIM, FORM,
            )  # fmt: skip
        if FORM is not None:  # noqa: SIM102 (this one is decided at compile time)
            if token >= new_tokens:
                _turn_query(token - new_tokens, q, q_out, tables, indices, length, sizes, heads, ADVANCE, DIM, FORM)
