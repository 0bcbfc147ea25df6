"""The `torch` backend: plain operations, for any device and dtype, with no device sync."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def work_dtype(*tensors: Tensor | None) -> torch.dtype:
    return torch.float64 if any(x is not None and x.dtype == torch.float64 for x in tensors) else torch.float32


def _summed_by_index(updates: Tensor, index: Tensor, rows: int) -> Tensor:
    """Gives every repeat of an index the sum of all of them, so that it does not matter which is written last."""
    positions = torch.arange(len(index), device=index.device)
    first = positions.new_zeros(rows).scatter_reduce_(0, index.long(), positions, "amin", include_self=False)[index]
    return torch.zeros_like(updates).index_add_(0, first, updates)[first]


@torch.no_grad()
def add(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float) -> None:
    dtype = work_dtype(input, source, scaling)
    updates = _summed_by_index(source.to(dtype), index, len(input))
    updates *= alpha if scaling is None else alpha * scaling.to(dtype)
    input.index_copy_(0, index.long(), updates.add_(input.index_select(0, index)).to(input.dtype))


def added(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None, alpha: float) -> Tensor:
    """Acts as `add`, but returns a new tensor. This and the functions below can be differentiated and batched."""
    dtype = work_dtype(input, source, scaling)
    updates = source.to(dtype, copy=True) * (alpha if scaling is None else alpha * scaling.to(dtype))
    return input.to(dtype).index_add(0, index, updates).to(input.dtype)


def add_backward(
    grad: Tensor, index: Tensor, source: Tensor | None, scaling: Tensor | None, alpha: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    work = torch.promote_types(work_dtype(grad, scaling), dtype)
    picked = grad.index_select(0, index).to(work) * alpha
    d_scaling = None if source is None or scaling is None else (picked * source).sum((0, 1)).to(scaling.dtype)
    return (picked if scaling is None else picked * scaling).to(dtype).contiguous(), d_scaling


def select(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    parts = (source.index_select(0, index).flatten() for source, index in zip(sources, indices, strict=True))
    return torch.cat([part.to(sources[0].dtype) for part in parts])


def select_backward(
    grad: Tensor, indices: Sequence[Tensor], rows: Sequence[int], widths: Sequence[int]
) -> list[Tensor]:
    parts = grad.split([index.shape[0] * width for index, width in zip(indices, widths, strict=True)])
    work = torch.promote_types(grad.dtype, torch.float32)
    return [
        grad.new_zeros(count, width, dtype=work)
        .index_add_(0, index, part.reshape(index.shape[0], width).to(work))
        .to(grad.dtype)
        for part, index, count, width in zip(parts, indices, rows, widths, strict=True)
    ]
