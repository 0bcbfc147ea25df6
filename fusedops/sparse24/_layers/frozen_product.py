"""A linear layer on a packed weight that has no gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _steps
from .._tensor import Sparse24Tensor
from . import operands


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, values: Tensor, meta: Tensor, bias: Tensor | None, out_features: int, scoped: str
    ) -> Tensor:
        ctx.save_for_backward(values, meta)
        ctx.shape = (out_features, x.shape[1])
        ctx.scoped = scoped
        return _steps.product(scoped, values, meta, out_features, x, bias, True)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needs_x, _, _, needs_bias, *_ = ctx.needs_input_grad
        if isinstance(d_out, Sparse24Tensor):
            d_out = d_out.to_dense()
        dx = d_out @ _steps.unpack(ctx.scoped, *ctx.saved_tensors, *ctx.shape) if needs_x else None
        d_bias = d_out.sum(0) if needs_bias else None
        return dx, None, None, d_bias, None, None


def linear(x: Tensor, values: Tensor, meta: Tensor, bias: Tensor | None, out_features: int, scoped: str) -> Tensor:
    """`x` and `bias` have the dtype to compute in."""
    rows = operands.as_rows(x)
    if values.dtype != x.dtype:
        values = values.to(x.dtype)
    if torch.is_grad_enabled() and (rows.requires_grad or (bias is not None and bias.requires_grad)):
        out = _Product.apply(rows, values, meta, bias, out_features, scoped)
    else:
        out = _steps.product(scoped, values, meta, out_features, rows, bias, True)
    return operands.shaped_like(out, x)
