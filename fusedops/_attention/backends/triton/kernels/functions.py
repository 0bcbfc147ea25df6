"""What the code that is generated from a score or mask function builds on. Each operation means what PyTorch's does."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def number(value, dtype: tl.constexpr):
    return tl.full((1, 1), value, dtype)


@triton.jit
def whole(parts):
    """Joins the three parts of `function_source._in_parts`."""
    high, middle, low = tl.cast(parts[0] >> 2, tl.int64), tl.cast(parts[1] >> 2, tl.int64), parts[2] >> 2
    return (high << 44) + (middle << 22) + low


@triton.jit
def modulo(x, y):
    rest = x % tl.where(y == 0, 1, y).to(x.dtype)
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def floor_divide(x, y):
    y = tl.where(y == 0, 1, y).to(x.dtype)
    return x // y - ((x % y != 0) & ((x < 0) != (y < 0))).to(x.dtype)


@triton.jit
def real_modulo(x, y):
    rest = libdevice.fmod(x, y)
    return tl.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)


@triton.jit
def real_floor_divide(x, y):
    return tl.where(y == 0, x / y, libdevice.rint((x - real_modulo(x, y)) / y))


@triton.jit
def shift_left(x, places):
    return tl.where((places >= 0) & (places < 64), x.to(tl.int64) << (places & 63).to(tl.int64), 0)


@triton.jit
def shift_right(x, places):
    return x.to(tl.int64) >> tl.where((places >= 0) & (places < 64), places, 63).to(tl.int64)


@triton.jit
def integer_power(x, exponent):
    base, rest = tl.broadcast(x.to(tl.int64), exponent.to(tl.int64))
    product = tl.where((rest < 0) & (tl.abs(base) != 1), 0, 1).to(tl.int64)
    rest = tl.abs(rest)
    for _ in range(63):
        product = tl.where(rest & 1 != 0, product * base, product)
        base *= base
        rest >>= 1
    return product


@triton.jit
def add_gradient(start, element, gradient, BY_QUERY: tl.constexpr, BY_KEY: tl.constexpr):
    """Sums over the axes that the element does not depend on, and over a whole tile that has just one."""
    gradient = gradient if BY_QUERY else tl.sum(gradient, 0, keep_dims=True)
    gradient = gradient if BY_KEY else tl.sum(gradient, 1, keep_dims=True)
    element = tl.broadcast_to(element, gradient.shape)
    first = tl.min(element)
    if first == tl.max(element):
        tl.atomic_add(start + first, tl.sum(gradient), sem="relaxed")
    else:
        tl.atomic_add(start + element, gradient, gradient != 0, sem="relaxed")
