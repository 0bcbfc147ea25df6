"""Triton kernels of the layers."""

import triton
import triton.language as tl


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
def _move_heads(
    to, to_strides, to_row, source, strides, row, group, heads, columns, live, cos, sin, HEADS: tl.constexpr
):
    start = 0
    while start < heads:
        head = (start + tl.arange(0, HEADS)[:, None]).to(tl.int64)
        inside = live & (head < heads)
        cells = source + row * strides[0] + group * strides[1] + head * strides[2]
        a, b = tl.load(cells + columns[0] * strides[3], inside), tl.load(cells + columns[1] * strides[3], inside)
        if cos is not None:
            a, b = a.to(cos.dtype) * cos - b.to(cos.dtype) * sin, b.to(cos.dtype) * cos + a.to(cos.dtype) * sin
        cells = to + to_row * to_strides[0] + group * to_strides[1] + head * to_strides[2]
        tl.store(cells + columns[0] * to_strides[3], a, inside)
        tl.store(cells + columns[1] * to_strides[3], b, inside)
        start += HEADS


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
    angle, live, row = position.to(frequency.dtype) * frequency, (pair < HALF) & fits, tl.load(kv_start + low) + slot
    cos, sin = tl.cos(angle), tl.sin(angle)
    columns = (2 * pair, 2 * pair + 1) if ADJACENT else (pair, pair + HALF)
    _move_heads(
        targets[0],
        target_strides[0],
        token,
        sources[0],
        source_strides[0],
        token,
        group,
        heads[0],
        columns,
        live,
        cos,
        sin,
        HEADS,
    )
    _move_heads(
        targets[1],
        target_strides[1],
        row,
        sources[1],
        source_strides[1],
        token,
        group,
        heads[1],
        columns,
        live,
        cos,
        sin,
        HEADS,
    )
    _move_heads(
        targets[2],
        target_strides[2],
        row,
        sources[2],
        source_strides[2],
        token,
        group,
        heads[2],
        columns,
        live,
        None,
        None,
        HEADS,
    )
