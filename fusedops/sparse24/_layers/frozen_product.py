"""A linear layer on a packed weight that has no gradient."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .. import _codes, _steps
from .._tensor import Sparse24Tensor
from . import operands

Weight = tuple[Tensor, Tensor, Tensor | None]
"""The values, their metadata, and any scales."""


def matrix(
    values: Tensor, meta: Tensor, scales: Tensor | None, shape: tuple[int, int], dtype: torch.dtype, scoped: str
) -> Tensor:
    """Dense, `[out, in]`. With `scales`, the values are FP8 codes."""
    if scales is None:
        return _steps.unpack(scoped, values, meta, *shape).to(dtype)
    return (_codes.unpack(values, meta, shape[1], torch.float32) * scales[:, None]).to(dtype)


def _multiply(
    x: Tensor, values: Tensor, meta: Tensor, scales: Tensor | None, bias: Tensor | None, out_features: int, scoped: str
) -> Tensor:
    if scales is None:
        return _steps.product(scoped, values, meta, out_features, x, bias, True)
    return _steps.fp8_linear(scoped, x, values, meta, scales, bias)


class _Product(torch.autograd.Function):
    """Takes the arguments of `_multiply`. Its gradient passes straight through any rounding of `x` to FP8."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        x, values, meta, scales, _, out_features, ctx.scoped = arguments
        ctx.save_for_backward(
            *(None if each is None else operands.as_constant(each) for each in (values, meta, scales))
        )
        ctx.shape = (out_features, x.shape[1])
        return _multiply(*arguments)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needs_x, _, _, _, needs_bias, *_ = ctx.needs_input_grad
        values, meta, scales = ctx.saved_tensors
        if isinstance(d_out, Sparse24Tensor):
            d_out = d_out.to_dense()
        dx = d_out @ matrix(values, meta, scales, ctx.shape, d_out.dtype, ctx.scoped) if needs_x else None
        d_bias = d_out.sum(0) if needs_bias else None
        return dx, None, None, None, d_bias, None, None


def linear(
    x: Tensor, values: Tensor, meta: Tensor, scales: Tensor | None, bias: Tensor | None, out_features: int, scoped: str
) -> Tensor:
    """`x` and `bias` have the dtype to compute in."""
    rows = operands.as_rows(x)
    if values.requires_grad:  # `Module.requires_grad_` sets that on every parameter
        values = values.detach()
    if scales is None and values.dtype != x.dtype:
        values = values.to(x.dtype)
    learns = torch.is_grad_enabled() and (rows.requires_grad or (bias is not None and bias.requires_grad))
    out = (_Product.apply if learns else _multiply)(rows, values, meta, scales, bias, out_features, scoped)
    return operands.shaped_like(out, x)
