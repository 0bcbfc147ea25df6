"""Merges attention over separate sets of keys."""

import triton
import triton.language as tl

from .common import span


@triton.jit(do_not_specialize=["parts", "count", "length", "heads"])
def merge_parts(
    out, lse, outs, lses, parts, count, length, heads, DIM: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr
):
    """Each of the tuple `outs` is a contiguous `[parts, batch, length, heads, DIM]`, with `count` rows a part."""
    PADDED: tl.constexpr = triton.next_power_of_2(DIM)
    row, columns = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)
    lse_row, real = (row // heads // length * heads + row % heads) * length + row // heads % length, row < count
    result, total = tl.zeros((ROWS, PADDED), tl.float32), tl.zeros((ROWS,), tl.float32)
    top = total - float("inf")
    for t in tl.static_range(len(outs)):
        for step in span(0, tl.cdiv(parts, PARTS)):
            part = (step * PARTS + tl.arange(0, PARTS)).to(tl.int64)[:, None]
            live = (part < parts) & real[None, :]
            logs = tl.load(lses[t] + part * count + lse_row[None, :], live, -float("inf")).to(tl.float32)
            cells = outs[t] + (part * count + row[None, :])[:, :, None] * DIM + columns
            tile = tl.load(cells, live[:, :, None] & (columns < DIM), 0).to(tl.float32)
            new_top = tl.maximum(top, tl.max(logs, 0))
            base = tl.where(new_top == -float("inf"), 0, new_top)
            weights, shrink = tl.exp(logs - base[None, :]), tl.exp(top - base)
            result = result * shrink[:, None] + tl.sum(tile * weights[:, :, None], 0)
            top, total = new_top, total * shrink + tl.sum(weights, 0)
    result *= tl.where(total == 0, 0, 1 / total)[:, None]
    tl.store(out + row[:, None] * DIM + columns, result, real[:, None] & (columns < DIM))
    if lse is not None:
        tl.store(lse + lse_row, top + tl.log(total), real)
