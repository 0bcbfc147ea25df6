"""Triton kernels of the layers."""

import triton
import triton.language as tl

from ..._attention.cache.kernels import move_heads


@triton.jit
def gate(out, a, b, d_out, d_a, d_b, stride, width, WORK: tl.constexpr, BLOCK: tl.constexpr):
    """`silu(a) * b` over rows of `width`, or its gradients if `d_out` is given."""
    across = tl.cdiv(width, BLOCK)
    row, columns = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    inside = columns < width
    x, y = tl.load(a + row * stride + columns, inside).to(WORK), tl.load(b + row * stride + columns, inside).to(WORK)
    sigmoid = 1 / (1 + tl.exp(-x))
    if d_out is None:
        tl.store(out + row * width + columns, x * sigmoid * y, inside)
    else:
        grad = tl.load(d_out + row * width + columns, inside).to(WORK) * sigmoid
        tl.store(d_a + row * stride + columns, grad * y * (1 + x * (1 - sigmoid)), inside)
        tl.store(d_b + row * stride + columns, grad * x, inside)


@triton.jit
def rope(
    sources,
    source_strides,
    targets,
    target_strides,
    heads,
    frequencies,
    q_start,
    kv_start,
    kv_len,
    first_position,
    positions,
    sequences,
    groups,
    padding,
    HALF: tl.constexpr,
    ADJACENT: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
):
    """One program for each token and group: rotates q and k, and copies v."""
    token, group = (tl.program_id(0) // groups).to(tl.int64), (tl.program_id(0) % groups).to(tl.int64)
    low, high = 0, sequences + tl.zeros((), tl.int32)
    while high - low > 1:
        middle = (low + high) // 2
        later = tl.load(q_start + middle) <= token
        low, high = tl.where(later, middle, low), tl.where(later, high, middle)
    slot = tl.load(kv_len + low) - tl.load(q_start + low + 1) + token
    fits = (slot >= 0) & (slot < padding)
    tl.device_assert(fits, "a new token lies outside its sequence's slots")
    position = slot
    if first_position is not None:
        position += tl.load(first_position + low)
    if positions is not None:
        position = tl.load(positions + token).to(tl.int64)

    pair = tl.arange(0, PAIRS)[None, :]
    frequency = tl.load(frequencies + pair, pair < HALF)
    angle, row = position.to(frequency.dtype) * frequency, tl.load(kv_start + low) + slot
    cos, sin = tl.cos(angle), tl.sin(angle)
    for t in tl.static_range(3):
        to, source = (targets[t], target_strides[t], row if t else token), (sources[t], source_strides[t], token)
        if t < 2:
            move_heads(to, source, group, heads[t], fits, cos, sin, HALF, ADJACENT, PAIRS, HEADS)
        else:
            move_heads(to, source, group, heads[t], fits, None, None, HALF, ADJACENT, PAIRS, HEADS)
