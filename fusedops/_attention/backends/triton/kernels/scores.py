"""What happens to a score between the two products: the modifiers, and dropout."""

import triton
import triton.language as tl

from .common import LOG2_E, size


@triton.jit
def _tanh(x):
    square = x * x
    series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def bias_at(bias, batch, head, i, j):
    batch_stride, head_stride, query_stride, key_stride = bias.strides
    start = bias.start + (tl.cast(batch, tl.int64) * batch_stride + head.to(tl.int64) * head_stride)
    return start + (i.to(tl.int64) * query_stride + j.to(tl.int64) * key_stride)


@triton.jit
def head_slope(slopes, seq, head, sizes):
    return tl.load(slopes + seq.number * size(sizes.slope_stride) + head)


@triton.jit
def logits(s, i, j, live, seq, head, modifiers):
    """The logits of queries `i` and keys `j`, and the derivative of softcap. `live` guards the bias."""
    s *= modifiers.scale
    d_softcap = 1.0
    if modifiers.softcap is not None:
        capped = _tanh(s * (1 / modifiers.softcap))
        s = capped * modifiers.softcap
        d_softcap = 1 - capped * capped
    if modifiers.slope is not None:
        s -= modifiers.slope * tl.abs((i + (seq.keys - seq.queries)).to(tl.float32) - j.to(tl.float32))
    if modifiers.bias.start is not None:
        term = tl.load(bias_at(modifiers.bias, seq.batch, head, i, j), live, 0)
        s = tl.where(term, s, -float("inf")) if term.dtype == tl.int1 else s + term.to(tl.float32)
    return s, d_softcap


@triton.jit
def seeds(seed):
    return tl.load(seed), tl.load(seed + 1)


@triton.jit
def _word(seed, index):
    x = (seed.to(tl.uint32) + index.to(tl.uint32)) * tl.full((), 0x9E3779B1, tl.uint32)
    x = (x ^ (x >> 16) ^ (seed >> 32).to(tl.uint32)) * 0x2C1B3C6D
    x = (x ^ (x >> 15)) * 0x297A2D39
    return (x ^ (x >> 16)) | 1


@triton.jit
def kept(dropout, row, j):
    """The pattern of `csrc/fmha/modifiers.cuh`. `row` counts over the batch and the heads."""
    row_seed, key_seed = dropout.seeds
    return _word(row_seed, row) * _word(key_seed, j) >= (dropout.drop_below >> 2).to(tl.uint32)
