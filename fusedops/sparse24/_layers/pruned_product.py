"""A linear layer on a pruned weight as one autograd node, so that its weight gradient is masked as it is computed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _dense, _steps
from .._backends import pytorch
from .._packed import Packed
from .._tensor import Sparse24Tensor, parts_of
from . import operands


def _plain_gradients(
    ctx: Any, d_out: Tensor, x: Tensor | None, masks: Tensor, values: Tensor | None, meta: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """Those of `x` and the weight, in dense operations, which can be differentiated again and batched."""
    rows, columns = ctx.shape
    keep = pytorch.decode_masks(masks, False, rows, columns)
    dx = d_weight = None
    if values is not None:
        pruned = _steps.unpack(ctx.scoped, values, meta, *((columns, rows) if ctx.transposable else (rows, columns)))
        pruned = pruned.t() if ctx.transposable else pruned
        dx = d_out @ _dense.StandIn.apply(ctx.weight, pruned, keep, 0.0 if ctx.masked else 1.0, 1.0)
    if x is not None:
        d_weight = (d_out.t() @ x).where(keep, 0) if ctx.masked else d_out.t() @ x
    return dx, d_weight


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, pruned: Packed, masked: bool) -> Tensor:
        # Activation checkpointing and offloading see only what is saved here.
        needs_x, needs_weight, *_ = ctx.needs_input_grad
        form = (pruned.values_t, pruned.meta_t) if pruned.transposable else (pruned.values, pruned.meta)
        ctx.save_for_backward(x if needs_weight else None, pruned.masks, *(form if needs_x else (None, None)))
        ctx.transposable, ctx.masked, ctx.scoped, ctx.shape = pruned.transposable, masked, pruned.scoped, weight.shape
        ctx.weight = weight  # only for its place in the graph
        return pruned.t().after(x, bias)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, masks, values, meta = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        if isinstance(d_out, Sparse24Tensor):
            d_out = d_out.to_dense()
        d_bias = d_out.sum(0) if needs_bias else None
        if operands.needs_plain_gradients(d_out):
            return *_plain_gradients(ctx, d_out, x, masks, values, meta), d_bias, None, None
        dx = d_weight = None
        if needs_x and ctx.transposable:
            dx = _steps.product(ctx.scoped, values, meta, ctx.shape[1], d_out, None, True)
        elif needs_x:
            dx = d_out @ _steps.unpack(ctx.scoped, values, meta, *ctx.shape)
        if needs_weight:
            d_weight = _steps.masked_product(ctx.scoped, d_out, x, masks) if ctx.masked else d_out.t() @ x
        return dx, d_weight, d_bias, None, None


def pack(weight: Tensor, algo: str, fixed: Tensor | None, fixed_both_ways: bool, scoped: str) -> Packed:
    """Under the masks `fixed` if there are any, and otherwise under those that `algo` chooses."""
    if fixed is None:
        return Packed.prune(weight, algo, scoped)
    return Packed.under_masks(weight, fixed, True, fixed_both_ways, scoped)


def pruned_for(
    x: Tensor,
    weight: Tensor,
    held: Sparse24Tensor | None,
    algo: str,
    fixed: Tensor | None,
    fixed_both_ways: bool,
    scoped: str,
) -> Packed:
    """Returns the pruned weight in the dtype of `x`. The mask is chosen before `weight` is rounded to it."""
    if held is None:
        pruned = pack(weight.detach(), algo, fixed, fixed_both_ways, scoped)
    else:
        pruned = parts_of(held)._replace(scoped=scoped)
    return pruned if pruned.values.dtype == x.dtype else pruned.map(lambda values: values.to(x.dtype))


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    held: Sparse24Tensor | None,
    algo: str,
    fixed: Tensor | None,
    fixed_both_ways: bool,
    masked: bool,
    scoped: str,
) -> Tensor:
    """`x` and `bias` have the dtype to compute in."""
    pruned = pruned_for(x, weight, held, algo, fixed, fixed_both_ways, scoped)
    out = _Linear.apply(operands.as_rows(x), weight, bias, pruned, masked)
    return operands.shaped_like(out, x)
