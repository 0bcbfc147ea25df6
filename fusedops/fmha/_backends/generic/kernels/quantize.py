"""Quantises `[batch, length, heads, DIM]` to FP8, after an optional rotation."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["length", "heads"])
def quantize_rows(
    out, scales, sizes, x, rotation, strides, length, heads, DIM: tl.constexpr, ROWS: tl.constexpr, TINY: tl.constexpr
):
    """With `sizes` and no `out`, finds each head's largest finite size; with both, scales by it; else row by row."""
    tiles, head = tl.cdiv(length, ROWS), (tl.program_id(0) % heads).to(tl.int64)
    batch, first = (tl.program_id(0) // heads // tiles).to(tl.int64), tl.program_id(0) // heads % tiles * ROWS
    rows, columns = (first + tl.arange(0, ROWS)).to(tl.int64), tl.arange(0, DIM)
    starts, live = x + batch * strides[0] + rows * strides[1] + head * strides[2], rows < length
    real = tl.load(starts[:, None] + columns, live[:, None], 0)
    if rotation is not None:
        real = tl.dot(real, tl.load(rotation + columns[:, None] * DIM + columns)) * DIM**-0.5
    real = real.to(tl.float32)
    if out is None:
        largest = tl.max(tl.where(tl.abs(real) < float("inf"), tl.abs(real), 0))
        tl.atomic_max(sizes + batch * heads + head, largest, sem="relaxed")
    else:
        index = (batch * length + rows) * heads + head
        if sizes is None:
            scale = tl.maximum(tl.max(tl.abs(real), 1), TINY) / 448
            tl.store(scales + index, scale, live)
            real *= (1 / scale)[:, None]
        else:
            scale = tl.maximum(tl.load(sizes + batch * heads + head), TINY) / 448
            tl.store(scales + batch * heads + head, scale, first == 0)
            real *= 1 / scale
        tl.store(out + index[:, None] * DIM + columns, real.to(out.dtype.element_ty), live[:, None])
