"""Merges attention over separate sets of keys."""

import triton
import triton.language as tl

from .common import span


@triton.jit(do_not_specialize=["parts", "count", "length", "heads"])
def merge_stacked(out, lse, outs, lses, parts, count, length, heads, DIM: tl.constexpr, PARTS: tl.constexpr):
    """One program for each of the `count` rows of contiguous `[parts, batch, length, heads, DIM]`."""
    PADDED: tl.constexpr = triton.next_power_of_2(DIM)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    lse_row = (row // heads // length * heads + row % heads) * length + row // heads % length
    result, top, total = tl.zeros((PADDED,), tl.float32), -float("inf"), 0.0
    for step in span(0, tl.cdiv(parts, PARTS)):
        part = (step * PARTS + tl.arange(0, PARTS)).to(tl.int64)
        logs = tl.load(lses + part * count + lse_row, part < parts, -float("inf"))
        tile = tl.load(
            outs + (part[:, None] * count + row) * DIM + columns, (part < parts)[:, None] & (columns < DIM), 0
        )
        new_top = tl.maximum(top, tl.max(logs))
        base = tl.where(new_top == -float("inf"), 0, new_top)
        weights, shrink = tl.exp(logs - base), tl.exp(top - base)
        result = result * shrink + tl.sum(tile * weights[:, None], 0)
        top, total = new_top, total * shrink + tl.sum(weights)
    tl.store(out + row * DIM + columns, tl.where(total == 0, 0, result / total), columns < DIM)
    tl.store(lse + lse_row, top + tl.log(total))
