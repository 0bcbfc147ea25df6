"""Flexible attention as one autograd node, for eager mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.call import Options
from .._attention.functions.records import Functions
from .._runtime.torch_private import direct_apply
from .._runtime.tracing import is_ordinary_backward
from . import _passes


class FlexAttention(torch.autograd.Function):
    """After q, k and v come the tensors of `functions` again, so that autograd sees them."""

    @staticmethod
    def forward(
        ctx: Any, functions: Functions, options: Options, query: Tensor, key: Tensor, value: Tensor, *tensors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, peaks = _passes.forward(query, key, value, functions, options)
        out = out.detach()  # autograd forbids changing a view that a node has returned
        # Autograd cannot watch a tensor that was made in inference mode, so the backward pass gets a copy.
        kept = [x.clone() if x.is_inference() else x for x in tensors]
        ctx.save_for_backward(query, key, value, out, lse, peaks, *kept)
        ctx.functions, ctx.options = functions.with_tensors([None] * len(tensors)), options
        ctx.mark_non_differentiable(peaks)
        ctx.set_materialize_grads(False)
        return out, lse, peaks

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        query, key, value, out, lse, peaks, *tensors = ctx.saved_tensors
        functions, operands = ctx.functions.with_tensors(tensors), (query, key, value)
        d_out = torch.zeros_like(out) if d_out is None else d_out
        if is_ordinary_backward(d_out) and (d_lse is None or is_ordinary_backward(d_lse)):
            grads = _passes.backward(operands, functions, ctx.options, _passes.Results(out, lse, peaks), d_out, d_lse)
        else:
            grads = _passes.differentiable_backward(operands, functions, ctx.options.scale, d_out, d_lse)
        return None, None, *grads[:3], *functions.spread(grads[3:])


apply = direct_apply(FlexAttention)
