"""Splitting and stacking that make no copy where the tensors already lie side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import is_legacy_batched
from .._runtime.tracing import needs_operator, share_storage


def get_stack_strides(tensors: Sequence[Tensor], dim: int) -> tuple[int, ...] | None:
    """The strides of a view that equals `torch.stack(tensors, dim)`, or None if there is none.

    Always None while tracing, where tensors have no memory to compare.
    """
    if len(tensors) < 2 or needs_operator(*tensors) or not -tensors[0].ndim - 1 <= dim <= tensors[0].ndim:
        return None
    first = tensors[0]
    step, strides = int(tensors[1].storage_offset() - first.storage_offset()), first.stride()
    for i, x in enumerate(tensors):
        found = (x.shape, x.stride(), x.dtype, x.storage_offset())
        if (
            step < 0
            or found != (first.shape, strides, first.dtype, first.storage_offset() + i * step)
            or not share_storage(first, x)
        ):
            return None
    dim %= first.ndim + 1
    return (*strides[:dim], step, *strides[dim:])


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dim: int, strides: tuple[int, ...], *tensors: Tensor) -> Tensor:
        ctx.dim, shape = dim, tensors[0].shape
        return tensors[0].as_strided((*shape[:dim], len(tensors), *shape[dim:]), strides)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *grad.unbind(ctx.dim)


def stack_or_none(tensors: Sequence[Tensor], dim: int) -> Tensor | None:
    """`torch.stack(tensors, dim)` as a differentiable view, or None if that would need a copy."""
    strides = get_stack_strides(tensors, dim)
    return None if strides is None else _Stack.apply(dim % len(strides), strides, *tensors)


class _Unbind(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int) -> tuple[Tensor, ...]:
        ctx.dim = dim
        return x.unbind(dim)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        stacked = None if is_legacy_batched(grads[0]) else stack_or_none(grads, ctx.dim)
        return torch.stack(grads, ctx.dim) if stacked is None else stacked, None


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """`torch.unbind`, whose backward makes no copy if the gradients share a buffer, as attention's do."""
    return x.unbind(dim) if needs_operator(x) or not x.requires_grad else _Unbind.apply(x, dim)
