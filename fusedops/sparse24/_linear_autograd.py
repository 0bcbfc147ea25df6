"""A linear layer on a pruned weight as one autograd node, so that its weight gradient is masked as it is computed."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _steps
from ._packed import Packed
from ._tensor import Sparse24Tensor, parts_of


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pruned: Packed, masked: bool) -> Tensor:
        # Activation checkpointing and offloading see only what is saved here.
        needs_x, needs_weight, *_ = ctx.needs_input_grad
        form = (pruned.values_t, pruned.meta_t) if pruned.transposable else (pruned.values, pruned.meta)
        ctx.save_for_backward(x if needs_weight else None, pruned.masks, *(form if needs_x else (None, None)))
        ctx.transposable, ctx.masked, ctx.scoped, ctx.shape = pruned.transposable, masked, pruned.scoped, weight.shape
        return pruned.t().after(x, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, masks, values, meta = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        if isinstance(d_out, Sparse24Tensor):
            d_out = parts_of(d_out).to_dense()
        dx = d_weight = None
        if needs_x and ctx.transposable:
            dx = _steps.product(ctx.scoped, values, meta, ctx.shape[1], d_out, None, True)
        elif needs_x:
            dx = d_out @ _steps.unpack(ctx.scoped, values, meta, *ctx.shape)
        if needs_weight:
            d_weight = _steps.masked_product(ctx.scoped, d_out, x, masks) if ctx.masked else d_out.t() @ x
        return dx, d_weight, d_out.sum(0) if needs_bias else None, None, None


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, held: Sparse24Tensor | None, algo: str, masked: bool, scoped: str
) -> Tensor:
    """`x` and `bias` have the dtype to compute in. The mask is chosen before `weight` is rounded to it."""
    pruned = Packed.prune(weight.detach(), algo, scoped) if held is None else parts_of(held)._replace(scoped=scoped)
    if pruned.values.dtype != x.dtype:
        pruned = pruned.map(lambda values: values.to(x.dtype))
    rows = x.to_dense() if isinstance(x, Sparse24Tensor) else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    out = _Linear.apply(rows, weight, bias, pruned, masked)
    return out if x.dim() == 2 else out.view(*x.shape[:-1], weight.shape[0])
