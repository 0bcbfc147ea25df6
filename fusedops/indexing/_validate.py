"""Checks the arguments of the indexing operators, before any kernel runs or any tensor changes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime.torch_private import base


def _check_tensor(name: str, x: Tensor, rank: int, device: torch.device | None = None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.ndim != rank:
        raise ValueError(f"{name} must have {rank} dimension{'s' * (rank > 1)}, got shape {list(x.shape)}")
    if device is not None and x.device != device:
        raise ValueError(f"{name} is on {x.device}, but must be on {device} with the other tensors")


def _check_index(name: str, index: Tensor, rows: int, device: torch.device) -> None:
    _check_tensor(name, index, 1, device)
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"{name} must be int64 or int32, got {index.dtype}")
    if rows == 0 and index.shape[0]:
        raise IndexError(f"{name} is not empty, but there are no rows to index")


def check_range(name: str, index: Tensor, rows: int) -> None:
    """For the CPU, where values can be read without a sync. On a GPU the kernels assert instead."""
    if index.numel():
        low, high = map(int, index.aminmax())
        if low < 0 or high >= rows:
            raise IndexError(f"{name} holds {low if low < 0 else high}, which is not among the {rows} rows")


def check_add(input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None) -> None:
    _check_tensor("input", input, 3)
    _check_tensor("source", source, 3, input.device)
    _check_index("index", index, input.shape[0], input.device)
    if source.shape != (index.shape[0], *input.shape[1:]):
        raise ValueError(f"source must have shape {[index.shape[0], *input.shape[1:]]}, got {list(source.shape)}")
    if scaling is not None:
        _check_tensor("scaling", scaling, 1, input.device)
        if scaling.shape[0] != input.shape[2]:
            raise ValueError(f"scaling must have shape [{input.shape[2]}], got {list(scaling.shape)}")
    for name, x in (("input", input), ("source", source), ("scaling", scaling)):
        if x is not None and not x.is_floating_point():
            raise TypeError(f"{name} must have a floating-point dtype, got {x.dtype}")


def check_alpha(alpha: float) -> None:
    if not isinstance(alpha, (int, float, torch.SymFloat)):
        raise TypeError(f"alpha must be a number, got {type(alpha).__name__}")


def check_not_expanded(input: Tensor) -> None:
    if any(stride == 0 and size > 1 for size, stride in zip(input.shape, input.stride(), strict=True)):
        raise ValueError("input is expanded, so its elements share memory and cannot be written in place")


def check_writable(input: Tensor, tracked: bool) -> None:
    """PyTorch's rules for writing in place, which autograd would apply only after the write."""
    if input.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError("input was made in inference mode, and cannot be changed in place outside it")
    if tracked and (owner := base(input)).is_leaf and owner.requires_grad:
        raise RuntimeError("input is a leaf that requires grad, or a view of one, and cannot be changed in place")


def check_lists(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> None:
    if not isinstance(sources, (list, tuple)) or not isinstance(indices, (list, tuple)):
        raise TypeError("sources and indices must be lists or tuples of tensors")


def check_select(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> None:
    if len(sources) != len(indices) or not sources:
        raise ValueError(f"sources and indices need the same length, at least 1, got {len(sources)} and {len(indices)}")
    _check_tensor("sources[0]", sources[0], 2)
    for t, (source, index) in enumerate(zip(sources, indices, strict=True)):
        _check_tensor(f"sources[{t}]", source, 2, sources[0].device)
        _check_index(f"indices[{t}]", index, source.shape[0], sources[0].device)
