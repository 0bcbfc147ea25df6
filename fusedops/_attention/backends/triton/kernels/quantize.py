"""Quantises `[batch, length, heads, DIM]` to FP8, after an optional rotation."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["length", "heads"])
def quantize_rows(
    out, scales, sizes, x, rotation, strides, length, heads,
    DIM: tl.constexpr, ROWS: tl.constexpr, TILES: tl.constexpr, TINY: tl.constexpr,
):  # fmt: skip
    """With `sizes` and no `out`, finds each head's largest finite size; with both, scales by it; else row by row.

    A program takes TILES tiles, so that it reads the rotation once for all of them.
    """
    runs, head = tl.cdiv(length, ROWS * TILES), (tl.program_id(0) % heads).to(tl.int64)
    batch, run = (tl.program_id(0) // heads // runs).to(tl.int64), tl.program_id(0) // heads % runs
    columns, largest = tl.arange(0, DIM), tl.zeros((ROWS,), tl.float32)
    if rotation is not None:
        matrix = tl.load(rotation + columns[:, None] * DIM + columns)
    if out is not None and sizes is not None:
        of_head = tl.maximum(tl.load(sizes + batch * heads + head), TINY) / 448
        tl.store(scales + batch * heads + head, of_head, run == 0)
    for tile in range(TILES):
        rows = (run * TILES + tile).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        starts, live = x + batch * strides[0] + rows * strides[1] + head * strides[2], rows < length
        real = tl.load(starts[:, None] + columns, live[:, None], 0)
        if rotation is not None:
            real = tl.dot(real, matrix) * DIM**-0.5
        real = real.to(tl.float32)
        if out is None:
            largest = tl.maximum(largest, tl.max(tl.where(tl.abs(real) < float("inf"), tl.abs(real), 0), 1))
        else:
            index = (batch * length + rows) * heads + head
            if sizes is None:
                scale = tl.maximum(tl.max(tl.abs(real), 1), TINY) / 448
                tl.store(scales + index, scale, live)
                real *= (1 / scale)[:, None]
            else:
                real *= 1 / of_head
            tl.store(out + index[:, None] * DIM + columns, real.to(out.dtype.element_ty), live[:, None])
    if out is None:
        tl.atomic_max(sizes + batch * heads + head, tl.max(largest), sem="relaxed")
