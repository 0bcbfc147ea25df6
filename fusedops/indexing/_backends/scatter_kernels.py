"""Triton kernels that add rows at a long index, in time linear in its length however the repeats fall.

`elect` lets one of the positions that name a row stand for it. `mark` notes which of those have company, and `clear`
zeroes float32 sums for them. `scatter` then runs twice: first it updates the rows that are named once and adds the
others' sources to their sums, and then it rounds those sums into their rows. No table is cleared beforehand.

`mark` and `clear` cannot be one kernel. Triton may give each of several threads its own copy of a load, and copies of
a flag that is being set can disagree, which would leave part of a sum uncleared.
"""

import triton
import triton.language as tl

from .kernels import checked_targets


@triton.jit(do_not_specialize=["rows", "length"])
def elect(leaders, repeated, index, index_stride, rows, length, POSITIONS: tl.constexpr):
    position = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)
    target, live = checked_targets(index, index_stride, position, position < length, rows)
    tl.store(leaders + target, position, live)
    tl.store(repeated + position, 0, position < length)


@triton.jit
def _place(target, leader, rows, length):
    """Returns the place of a row's sums. There is room for `min(rows, length)`."""
    return tl.where(rows < length, target, leader)


@triton.jit
def _led(leaders, index, index_stride, position, rows, length):
    """Each position's row and leader, whether it exists, and the place of its sums."""
    target, live = checked_targets(index, index_stride, position, position < length, rows)
    leader = tl.load(leaders + target, live, 0)
    return target, leader, live, _place(target, leader, rows, length)


@triton.jit(do_not_specialize=["rows", "length"])
def mark(leaders, repeated, index, index_stride, rows, length, POSITIONS: tl.constexpr):
    position = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)
    _target, leader, live, _sums = _led(leaders, index, index_stride, position, rows, length)
    follows = live & (leader != position)
    # Looking first keeps a row that very many name from queueing them all up.
    tl.store(repeated + leader, 1, follows & (tl.load(repeated + leader, follows, 1) == 0))


@triton.jit(do_not_specialize=["rows", "length"])
def clear(sums, repeated, index, index_stride, rows, length, size, POSITIONS: tl.constexpr, CELLS: tl.constexpr):
    position = tl.program_id(0) * POSITIONS + tl.arange(0, POSITIONS)
    clears = tl.load(repeated + position, position < length, 0) != 0
    target, _ = checked_targets(index, index_stride, position, clears, rows)
    place = _place(target, position, rows, length)
    steps = tl.cdiv(size, CELLS) * tl.max(clears.to(tl.int32))
    step = 0
    while step < steps:
        cell = tl.cast(step, tl.int64) * CELLS + tl.arange(0, CELLS)[None, :]
        tl.store(sums + place[:, None] * size + cell, 0, clears[:, None] & (cell < size))
        step += 1


@triton.jit(do_not_specialize=["rows", "length"])
def scatter(
    input, source, index, scaling, sums, leaders, repeated, alpha: tl.float64, input_strides, source_strides,
    index_stride, scaling_stride, rows, length, height, width,
    POSITIONS: tl.constexpr, LINES: tl.constexpr, COLUMNS: tl.constexpr, FINISH: tl.constexpr,
):  # fmt: skip
    """Its tiles are those of `add`."""
    WORK: tl.constexpr = sums.dtype.element_ty
    program = tl.program_id(0)
    across = tl.cdiv(width, COLUMNS)
    down = tl.cdiv(height, LINES)
    position = (program // across // down).to(tl.int32) * POSITIONS + tl.arange(0, POSITIONS)
    cell = tl.arange(0, LINES * COLUMNS)[None, :]
    line = (program // across % down).to(tl.int64) * LINES + cell // COLUMNS
    column = (program % across).to(tl.int64) * COLUMNS + cell % COLUMNS
    inside = (column < width) & (line < height)

    target, leader, live, place = _led(leaders, index, index_stride, position, rows, length)
    is_repeated = tl.load(repeated + leader, live, 0) != 0
    own_sums = sums + (place[:, None] * height + line) * width + column
    if FINISH:
        writes = (is_repeated & (leader == position))[:, None] & inside
        total = tl.load(own_sums, writes, 0)
    else:
        batch_stride, line_stride, column_stride = source_strides
        cells = source + position.to(tl.int64)[:, None] * batch_stride + line * line_stride + column * column_stride
        total = tl.load(cells, (position < length)[:, None] & inside, 0).to(WORK)
        tl.atomic_add(own_sums, total, is_repeated[:, None] & inside, sem="relaxed")
        writes = (live & ~is_repeated)[:, None] & inside

    factor = tl.full((1, 1), alpha, WORK)
    if scaling is not None:
        factor = factor * tl.load(scaling + column * scaling_stride, column < width).to(WORK)
    row_stride, input_line_stride, input_column_stride = input_strides
    to = input + target[:, None] * row_stride + line * input_line_stride + column * input_column_stride
    tl.store(to, tl.load(to, writes).to(WORK) + factor * total, writes)
