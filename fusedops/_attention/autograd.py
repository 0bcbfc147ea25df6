"""Attention as one autograd node, for eager mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .mask import Mask
from .planning import Plan
from .problem import Saved


class Attention(torch.autograd.Function):
    # `forward` takes `ctx` itself: the `setup_context` form inspects its signature on every call.
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, mask: Mask, with_lse: bool, q: Tensor, k: Tensor, v: Tensor, *learned: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        out, lse, ctx.dropout_state = plan.forward(q, k, v, mask)
        ctx.plan, ctx.band, ctx.seqs, ctx.softcap = plan, mask.band, mask.seqs, mask.softcap
        # The lengths are saved only so that autograd notices if they change before the backward pass.
        lengths = () if mask.seqs is None else [x for x in mask.seqs[1:] if x is not None and not x.is_inference()]
        ctx.save_for_backward(q, k, v, *learned, mask.slopes, out, lse, *lengths)
        ctx.set_materialize_grads(False)
        return out, lse if with_lse else None

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, bias, sinks, slopes, out, lse, *_ = ctx.saved_tensors
        d_out = torch.zeros_like(out) if d_out is None else d_out
        mask = Mask(ctx.band, ctx.seqs, bias, ctx.softcap, slopes, sinks)
        saved = Saved(q, k, v, mask, out, lse, d_out, d_lse, ctx.dropout_state)
        return None, None, None, *ctx.plan.backward(saved)


# Function.apply first unwraps each argument for functorch, which goes through the registered operators here.
apply = super(torch.autograd.Function, Attention).apply  # type: ignore[misc]
