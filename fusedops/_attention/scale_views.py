"""What becomes of a scale when the tensor that it belongs to is viewed or indexed.

A scale is `[batch, length, heads]`, each full or 1, where `heads` cuts all later dimensions into equal runs. Here it is
first given the tensor's own rank, so that the same operator applies to it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .quantized import canonical_scale, without_tiles
from .strides import without_expansion


def in_full_rank(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """The scale in a form that broadcasts to `shape`."""
    scale = without_tiles(canonical_scale(scale), shape[1] if len(shape) > 1 else 1)
    batch, length, heads = scale.shape
    if len(shape) < 3:
        return scale.reshape((batch, length)[: len(shape)])
    covered = next(rank for rank in range(2, len(shape) + 1) if math.prod(shape[2:rank]) % heads == 0)
    repeats = math.prod(shape[2:covered]) // heads
    if repeats > 1:
        scale = scale.repeat_interleave(repeats, 2)
    return scale.reshape(batch, length, *shape[2:covered], *[1] * (len(shape) - covered))


def from_full_rank(scale: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `in_full_rank`. It also drops what was only expanded."""
    scale = without_expansion(scale)
    if scale.ndim < 3:
        return scale.reshape(*scale.shape, *[1] * (3 - scale.ndim))
    covered = max((dim + 1 for dim in range(2, scale.ndim) if scale.shape[dim] != 1), default=2)
    scale = scale.reshape(scale.shape[:covered]).expand(-1, -1, *shape[2:covered])
    return scale.reshape(*scale.shape[:2], math.prod(shape[2:covered]))


def reshaped(scale: Tensor, old: Sequence[int], new: Sequence[int]) -> Tensor:
    """Only the dimensions that change are written out."""

    def agreeing(a: Sequence[int], b: Sequence[int]) -> int:
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))

    start = agreeing(old, new)
    kept_at_end = agreeing(old[start:][::-1], new[start:][::-1])
    old_end, new_end = len(old) - kept_at_end, len(new) - kept_at_end
    before, after = scale.shape[:start], scale.shape[old_end:]
    if scale.shape[start:old_end].numel() == 1:
        return scale.reshape((*before, *[1] * (new_end - start), *after))
    return scale.expand(*before, *old[start:old_end], *after).reshape((*before, *new[start:new_end], *after))


def selected(scale: Tensor, dim: int, index: Tensor) -> Tensor:
    return scale if scale.shape[dim] == 1 else scale.index_select(dim, index)


def indexed(scale: Tensor, shape: Sequence[int], indices: Sequence[Tensor | None]) -> Tensor:
    """As `x[indices]`, where None stands for a whole dimension."""
    sizes: list[int] = []
    for index in indices:
        count = index.ndim if index is not None and index.dtype == torch.bool else 1
        sizes += [-1] if index is None else shape[len(sizes) : len(sizes) + count]
    return torch.ops.aten.index(scale.expand(*sizes, *scale.shape[len(sizes) :]), indices)
