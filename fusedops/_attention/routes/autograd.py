"""Attention as one autograd node, for eager mode."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_private import direct_apply
from ..._runtime.tracing import is_ordinary_backward
from ..call import Call, Saved
from ..mask import Mask, Sequences
from ..modifiers import NO_MODIFIERS, Modifiers
from ..plans.planning import Plan
from ..plans.views import View
from . import derivatives


def _with_stable_lengths(mask: Mask) -> Mask:
    """Autograd cannot watch a tensor that was made in inference mode, so the backward pass gets a copy."""
    seqs = mask.seqs
    assert seqs is not None
    if not any(x is not None and x.is_inference() for x in seqs.indices):
        return mask
    copies: list[Any] = [None if x is None else x.clone() for x in seqs.indices]
    return Mask(mask.band, Sequences(seqs.packing, *copies))


class _Kept(NamedTuple):
    """What the backward pass needs besides its tensors."""

    plan: Plan
    mask: Mask
    view: View | None
    numbers: tuple[float, ...] | None
    """Of the modifiers, if there are any."""
    dropout_state: Tensor | None


class Attention(torch.autograd.Function):
    """After the plan, the call and its view come the call's differentiable tensors again, in the order of `Grads`."""

    # `forward` takes `ctx` itself: the `setup_context` form inspects its signature on every call.
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, call: Call, view: View | None, *differentiable: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        out, lse, dropout_state = plan.forward.run(call)
        q, k, v, mask, modifiers, _ = call
        watched: tuple[Tensor | None, ...] = ()
        numbers = None
        if modifiers is not NO_MODIFIERS:
            watched, numbers = modifiers.tensors, modifiers.numbers
        if mask.seqs is not None:  # the lengths are saved only so that autograd notices if they change
            mask = _with_stable_lengths(mask)
            watched += mask.seqs.indices  # type: ignore[union-attr]
        ctx.kept = _Kept(plan, mask, view, numbers, dropout_state)
        ctx.save_for_backward(q, k, v, out, lse, *watched)
        ctx.set_materialize_grads(False)
        return out, lse if plan.kind.options.needs_lse else None

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out, lse, *watched = ctx.saved_tensors
        plan, mask, view, numbers, dropout_state = ctx.kept
        modifiers = NO_MODIFIERS if numbers is None else Modifiers(*watched[: len(NO_MODIFIERS.tensors)], *numbers)
        if d_out is None:
            d_out = torch.zeros_like(out)
        call = Call(q, k, v, mask, modifiers, None)
        saved = Saved(call if view is None else view.inputs(call), out, lse, d_out, d_lse, dropout_state)
        if is_ordinary_backward(d_out) and (d_lse is None or is_ordinary_backward(d_lse)):
            dq, dk, dv, d_bias, d_sinks = plan.backward(saved)
        else:
            options = plan.kind.options
            if options.p:
                options = options._replace(forward_op=plan.forward.backend)
            dq, dk, dv, d_bias, d_sinks = derivatives.backward(saved, options, ctx.needs_input_grad[3:])
        if view is not None:
            dq, dk, dv = [None if grad is None else view.gradient(grad, x) for grad, x in ((dq, q), (dk, k), (dv, v))]
        return None, None, None, dq, dk, dv, d_bias, d_sinks


apply = direct_apply(Attention)
