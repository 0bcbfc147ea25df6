"""Attention as one autograd node, for eager mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import direct_apply
from .._runtime.tracing import is_ordinary_backward
from . import derivatives
from .call import Call, Saved
from .mask import Mask
from .modifiers import NO_MODIFIERS, Modifiers
from .planning import Plan


def _with_stable_lengths(mask: Mask) -> Mask:
    """Autograd cannot watch a tensor that was made in inference mode, so the backward pass gets a copy."""
    seqs = mask.seqs
    assert seqs is not None
    copies: dict[str, Any] = {
        name: x.clone() for name, x in seqs._asdict().items() if isinstance(x, Tensor) and x.is_inference()
    }
    return Mask(mask.band, seqs._replace(**copies)) if copies else mask


class Attention(torch.autograd.Function):
    """After the plan and the call come the call's differentiable tensors again, in the order of `Grads`."""

    # `forward` takes `ctx` itself: the `setup_context` form inspects its signature on every call.
    @staticmethod
    def forward(ctx: Any, plan: Plan, call: Call, *differentiable: Tensor | None) -> tuple[Tensor, Tensor | None]:
        out, lse, ctx.dropout_state = plan.forward.run(call)
        q, k, v, mask, modifiers, _ = call
        watched: tuple[Tensor | None, ...] = ()
        ctx.numbers = None
        if modifiers is not NO_MODIFIERS:
            watched, ctx.numbers = modifiers.tensors, modifiers.numbers
        if mask.seqs is not None:  # the lengths are saved only so that autograd notices if they change
            mask = _with_stable_lengths(mask)
            watched += mask.seqs.indices  # type: ignore[union-attr]
        ctx.plan, ctx.mask = plan, mask
        ctx.save_for_backward(q, k, v, out, lse, *watched)
        ctx.set_materialize_grads(False)
        return out, lse if plan.kind.options.needs_lse else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out, lse, *watched = ctx.saved_tensors
        modifiers = NO_MODIFIERS
        if ctx.numbers is not None:
            modifiers = Modifiers(*watched[: len(NO_MODIFIERS.tensors)], *ctx.numbers)
        if d_out is None:
            d_out = torch.zeros_like(out)
        saved = Saved(Call(q, k, v, ctx.mask, modifiers, None), out, lse, d_out, d_lse, ctx.dropout_state)
        if is_ordinary_backward(d_out) and (d_lse is None or is_ordinary_backward(d_lse)):
            return None, None, *ctx.plan.backward(saved)
        options = ctx.plan.kind.options
        if options.p:
            options = options._replace(forward_op=ctx.plan.forward.backend)
        return None, None, *derivatives.backward(saved, options, ctx.needs_input_grad[2:])


apply = direct_apply(Attention)
