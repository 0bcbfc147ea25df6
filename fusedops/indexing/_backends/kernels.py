"""Triton kernels that move rows in tiles of ROWS by COLUMNS.

Repeated indices need no atomics on the data. Each target row has one writer, which knows the first
position that names the row and how many do, and adds the rest in order. A short index is searched
on the spot; for a longer one, `invert` lists both numbers beforehand. That search is quadratic, so the
longest go to `scatter_kernels.py`.

Triton compiles anew whenever an integer in a tuple becomes 1 or a multiple of 16. So the tuples that depend on
lengths arrive as `4 * value + 2`, and `offsets` count UNIT elements.

With OVERLAP, a kernel that follows another of ours starts while that one runs, and waits only where it
needs its results.

Loops use `while`, since Triton 3.6's interpreter cannot take a run-time `range` under NumPy 2.5.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

SEARCH = tl.constexpr(256)
"""Positions that are compared at once; also the longest index that needs no `invert`."""
NONE = tl.constexpr(2**31 - 1)


@triton.jit
def _plain(opaque):
    return opaque >> 2


@triton.jit
def checked_targets(index, stride, positions, live, rows):
    target = tl.load(index + positions.to(tl.int64) * stride, live, 0).to(tl.int64)
    inside = (target >= 0) & (target < rows)
    tl.device_assert(inside | ~live, "index out of range")
    return target, live & inside


@triton.jit
def _search(index, stride, length, start, target, after):
    """Among SEARCH positions from `start`: the first after `after` that names each target, and how many do."""
    positions = start + tl.arange(0, SEARCH)
    named = tl.load(index + positions.to(tl.int64) * stride, positions < length, -1)
    hit = (named[None, :] == target[:, None]) & (positions[None, :] > after[:, None])
    return tl.min(tl.where(hit, positions[None, :], NONE), 1), tl.sum(hit.to(tl.int32), 1)


@triton.jit
def _occurrences(index, stride, length, inverse, target, live):
    if inverse is not None:
        first, count = tl.load(inverse + 2 * target, live, 0), tl.load(inverse + 2 * target + 1, live, 0)
    else:
        first, count = _search(index, stride, length, 0, target, tl.full(target.shape, -1, tl.int32))
    return first, tl.where(live, count, 0)


@triton.jit
def _add_repeats(total, cells, row_stride, in_width, index, stride, length, target, position, count):
    """Adds the rows of the positions after the first. `cells` points at position 0's."""
    left = count - 1
    while tl.max(left) > 0:
        start = tl.min(tl.where(left > 0, position, NONE)) + 1
        following = tl.full(target.shape, NONE, tl.int32)
        while (start < length) & (tl.max(tl.where(left > 0, following, 0)) == NONE):
            following = tl.minimum(following, _search(index, stride, length, start, target, position)[0])
            start += SEARCH
        position = following
        live = (left > 0) & (position < length)
        total += tl.load(cells + position.to(tl.int64)[:, None] * row_stride, live[:, None] & in_width, 0).to(
            total.dtype
        )
        left = tl.where(live, left - 1, 0)
    return total


@triton.jit
def _tile(number, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(width, COLUMNS)
    columns = (number % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return (number // across).to(tl.int64) * ROWS + tl.arange(0, ROWS), columns, columns < width


@triton.jit
def invert(
    inverse,
    indices,
    strides,
    lengths,
    rows,
    offsets,
    starts,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Writes (first position, count) for each row. A program owns ROWS rows, so nothing is cleared beforehand."""
    if OVERLAP:
        gdc_launch_dependents()
    program = tl.program_id(0)
    for t in tl.static_range(len(indices)):
        if (program >= _plain(starts[t])) & (program < _plain(starts[t + 1])):
            low, pairs = (program - _plain(starts[t])) * ROWS, inverse + 2 * _plain(offsets[t])
            own = low + tl.arange(0, ROWS)
            tl.store(pairs + 2 * own, NONE, own < _plain(rows[t]))
            tl.store(pairs + 2 * own + 1, 0, own < _plain(rows[t]))
            tl.debug_barrier()
            start = 0
            while start < _plain(lengths[t]):
                positions = start + tl.arange(0, STEP)
                named = tl.load(indices[t] + positions.to(tl.int64) * strides[t], positions < _plain(lengths[t]), -1)
                mine = (named >= low) & (named < tl.minimum(low + ROWS, _plain(rows[t])))
                tl.atomic_min(pairs + 2 * named, positions, mine, sem="relaxed")
                tl.atomic_add(pairs + 2 * named + 1, 1, mine, sem="relaxed")
                start += STEP


@triton.jit(do_not_specialize=["rows", "length"])
def add(
    input,
    source,
    index,
    scaling,
    inverse,
    alpha: tl.float64,
    input_strides,
    source_strides,
    index_stride,
    scaling_stride,
    rows,
    length,
    height,
    width,
    WORK: tl.constexpr,
    POSITIONS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A tile has a row for each position, which holds LINES x COLUMNS of its slice. Large slices need one search."""
    program, across, down = tl.program_id(0), tl.cdiv(width, COLUMNS), tl.cdiv(height, LINES)
    position = (program // across // down).to(tl.int32) * POSITIONS + tl.arange(0, POSITIONS)
    cell = tl.arange(0, LINES * COLUMNS)[None, :]
    within = (program // across % down).to(tl.int64) * LINES + cell // COLUMNS
    columns = (program % across).to(tl.int64) * COLUMNS + cell % COLUMNS
    in_width = (columns < width) & (within < height)
    cells = source + within * source_strides[1] + columns * source_strides[2]
    total = tl.load(
        cells + position.to(tl.int64)[:, None] * source_strides[0], (position < length)[:, None] & in_width, 0
    )
    target, live = checked_targets(index, index_stride, position, position < length, rows)
    to = input + target[:, None] * input_strides[0] + within * input_strides[1] + columns * input_strides[2]
    before = tl.load(to, live[:, None] & in_width)
    factor = tl.full((1, 1), alpha, WORK)
    if scaling is not None:
        factor = factor * tl.load(scaling + columns * scaling_stride, columns < width).to(WORK)

    if OVERLAP:
        gdc_wait()
    first, count = _occurrences(index, index_stride, length, inverse, target, live)
    count = tl.where(first == position, count, 0)
    total = _add_repeats(
        total.to(WORK), cells, source_strides[0], in_width, index, index_stride, length, target, position, count
    )
    tl.store(to, before.to(WORK) + factor * total, (count > 0)[:, None] & in_width)


@triton.jit(do_not_specialize=["rows", "length", "tiles"])
def add_backward(
    d_source,
    partial_sums,
    grad,
    source,
    index,
    scaling,
    alpha: tl.float64,
    grad_strides,
    source_strides,
    index_stride,
    scaling_stride,
    rows,
    length,
    height,
    width,
    tiles,
    WORK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """The grid is a multiple of the tiles across, so a program keeps its columns, and sums over its tiles."""
    if OVERLAP:
        gdc_launch_dependents()
    program = tl.program_id(0)
    _, columns, in_width = _tile(program, width, ROWS, COLUMNS)
    factor = tl.full((1, 1), alpha, WORK)
    if scaling is not None:
        factor = factor * tl.load(scaling + columns * scaling_stride, in_width).to(WORK)
    total = tl.zeros((ROWS, COLUMNS), WORK)
    number = program
    while number < tiles:
        lines = _tile(number, width, ROWS, COLUMNS)[0]
        position, within = lines // height, (lines % height)[:, None]
        target, live = checked_targets(index, index_stride, position, position < length, rows)
        present = (position < length)[:, None] & in_width
        cells = grad + target[:, None] * grad_strides[0] + within * grad_strides[1] + columns * grad_strides[2]
        picked = tl.load(cells, live[:, None] & in_width, 0).to(WORK)
        if source is not None:
            offsets = position[:, None] * source_strides[0] + within * source_strides[1] + columns * source_strides[2]
            total += picked * tl.load(source + offsets, present, 0).to(WORK)
        tl.store(d_source + lines[:, None] * width + columns, picked * factor, present)
        number += tl.num_programs(0)
    if source is not None:
        line = (program // tl.cdiv(width, COLUMNS)).to(tl.int64)
        tl.store(
            partial_sums + line * width + columns, tl.sum(total, 0)[None, :] * tl.full((1, 1), alpha, WORK), in_width
        )


@triton.jit(do_not_specialize=["rows"])
def sum_rows(out, matrix, rows, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr):
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), matrix.dtype.element_ty)
    if OVERLAP:
        gdc_wait()
    start = 0
    while start < rows:
        lines = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        total += tl.load(matrix + lines * width + columns[None, :], (lines < rows) & (columns < width)[None, :], 0)
        start += ROWS
    tl.store(out + columns, tl.sum(total, 0), columns < width)


@triton.jit
def select(
    out,
    sources,
    indices,
    offsets,
    row_strides,
    column_strides,
    strides,
    lengths,
    rows,
    widths,
    starts,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    program = tl.program_id(0)
    for t in tl.static_range(len(sources)):
        if (program >= _plain(starts[t])) & (program < _plain(starts[t + 1])):
            position, columns, in_width = _tile(program - _plain(starts[t]), widths[t], ROWS, COLUMNS)
            target, live = checked_targets(
                indices[t], strides[t], position, position < _plain(lengths[t]), _plain(rows[t])
            )
            picked = tl.load(
                sources[t] + target[:, None] * row_strides[t] + columns * column_strides[t], live[:, None] & in_width, 0
            )
            tl.store(
                out + _plain(offsets[t]) * UNIT + position[:, None] * widths[t] + columns,
                picked,
                (position < _plain(lengths[t]))[:, None] & in_width,
            )


@triton.jit
def select_backward(
    results,
    grad,
    indices,
    inverse,
    grad_stride,
    offsets,
    inverse_offsets,
    strides,
    lengths,
    rows,
    widths,
    starts,
    WORK: tl.constexpr,
    UNIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if OVERLAP:
        gdc_wait()
    program = tl.program_id(0)
    for t in tl.static_range(len(results)):
        if (program >= _plain(starts[t])) & (program < _plain(starts[t + 1])):
            target, columns, in_width = _tile(program - _plain(starts[t]), widths[t], ROWS, COLUMNS)
            pairs = inverse + 2 * _plain(inverse_offsets[t]) if inverse is not None else inverse
            first, count = _occurrences(
                indices[t], strides[t], _plain(lengths[t]), pairs, target, target < _plain(rows[t])
            )
            cells, row_stride = (
                grad + (_plain(offsets[t]) * UNIT + columns) * grad_stride,
                tl.cast(widths[t], tl.int64) * grad_stride,
            )
            total = tl.load(cells + first.to(tl.int64)[:, None] * row_stride, (count > 0)[:, None] & in_width, 0).to(
                WORK
            )
            total = _add_repeats(
                total, cells, row_stride, in_width, indices[t], strides[t], _plain(lengths[t]), target, first, count
            )
            tl.store(
                results[t] + target[:, None] * widths[t] + columns,
                total,
                (target < _plain(rows[t]))[:, None] & in_width,
            )
