"""Which of PyTorch's calls we take, and the layouts that its operators promise."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._attention.routes import inquiries
from ..._runtime.settings import scoped_names

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_HEAD = 512
_LEAST_WORK = 1 << 30
"""A call with fewer products of channels than this is launch-bound, and PyTorch launches it sooner."""
_TILE_ROWS = 64
"""Fewer queries cost as much as this many, since reading the keys takes the time."""


def scope_for(dropout: float) -> str:
    """A backward pass may run outside the `fusedops.backend` block, and with dropout it needs the same backend."""
    return "" if dropout else scoped_names()


def is_ours(query: Tensor, heads: int, sequences: int, rows: int, keys: int, dropout: float = 0.0) -> bool:
    """`rows` counts the queries of all sequences, and `keys` is the most that one has."""
    scoped, head_dim = scope_for(dropout), query.shape[-1]
    work = heads * max(rows, sequences * _TILE_ROWS) * keys * head_dim
    gains = work >= _LEAST_WORK and head_dim <= _LARGEST_HEAD and query.dtype in _KERNEL_DTYPES
    # On other cards we would only borrow PyTorch's kernels.
    return (gains and inquiries.has_own_kernels(query.device, scoped)) or inquiries.is_forced(scoped)


def laid_out_like(x: Tensor, model: Tensor) -> Tensor:
    """Returns `x` with the strides that `empty_like` would give `model`, which compiled code asserts.

    The two may differ in their last size.
    """
    if x.stride() == model.stride() and x.shape == model.shape:
        return x
    if x.shape == model.shape:
        strides = torch.empty_like(model, device="meta").stride()
    else:
        order = sorted(range(x.ndim), key=model.stride, reverse=True)
        strides = torch.empty_permuted(x.shape, order, device="meta").stride()
    if all(own == wanted or size == 1 for own, wanted, size in zip(x.stride(), strides, x.shape, strict=True)):
        return x.as_strided(x.shape, strides)
    return x.new_empty_strided(x.shape, strides).copy_(x)
