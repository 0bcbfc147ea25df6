"""How a tensor lies in memory."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

Strides = tuple[int, ...]


class Operand(NamedTuple):
    """How q, k or v lies in memory, as `[batch, length, heads, dim]`."""

    strides: Strides
    aligned: bool = True
    """Its first element is on a 16-byte boundary."""

    @classmethod
    def of(cls, x: Tensor) -> Operand:
        return cls(x.stride(), not x.data_ptr() & 15)

    @classmethod
    def contiguous(cls, shape: tuple[int, ...]) -> Operand:
        _, length, heads, dim = shape
        return cls((length * heads * dim, heads * dim, dim, 1))


def broadcast_strides(shape: tuple[int, ...], strides: Strides) -> Strides:
    return tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))


def without_expansion(x: Tensor) -> Tensor:
    """With size 1 where it was expanded, so that a copy is no larger than it has to be."""
    for dim in range(x.ndim):
        if x.stride(dim) == 0 and x.shape[dim] > 1:
            x = x.narrow(dim, 0, 1)
    return x
