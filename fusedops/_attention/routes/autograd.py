"""Attention as one autograd node, for eager mode."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime.torch_private import below_autograd, direct_apply, is_legacy_batched, is_view
from ..._runtime.tracing import is_ordinary_backward, is_transformed
from ..call import BACKWARD, INDICES, Call, Options, Outputs, Saved
from ..functions.records import Functions
from ..mask import Band, KeyLists, Mask, Packing, Sequences
from ..modifiers import AXES, NO_MODIFIERS, Modifiers
from ..plans.planning import Plan, plan_for
from ..plans.views import View
from . import derivatives, operators


def _watchable(x: Any) -> Any:
    """Autograd cannot watch a tensor that was made in inference mode, so the backward pass gets a copy."""
    return x.clone() if x is not None and x.is_inference() else x


class _Kept(NamedTuple):
    """What the backward pass needs besides its tensors."""

    plan: Plan | None
    """It is None if the forward pass went through its operator."""
    options: Options
    view: View | None
    band: Band
    packing: Packing | None
    block_size: int
    """Of the lists, or 0 without any."""
    numbers: tuple[float, ...] | None
    """Of the modifiers, if there are any."""
    functions: Functions | None
    """Their tensors are left out, because autograd saves those."""
    dropout_state: Tensor | None

    def call(self, q: Tensor, k: Tensor, v: Tensor, others: list[Any]) -> Call:
        """`others` are the tensors of the sequences, lists, modifiers and functions, as far as there are any."""
        seqs, lists, modifiers = None, None, NO_MODIFIERS
        if self.packing is not None:
            seqs, others = Sequences(self.packing, *others[: len(INDICES)]), others[len(INDICES) :]
        if self.block_size:
            lists, others = KeyLists(others[0], self.block_size), others[1:]
        if self.numbers is not None:
            functions = self.functions and self.functions.with_tensors(others[len(AXES) :])
            modifiers = Modifiers._make([*others[: len(AXES)], *self.numbers, functions])
        return Call(q, k, v, Mask(self.band, seqs, lists), modifiers, None)


def _remember(
    ctx: Any, plan: Plan | None, options: Options, call: Call, view: View | None, outputs: Outputs
) -> tuple[Tensor | None, ...]:
    """Saves what the backward pass needs, and returns the node's results."""
    out, lse, dropout_state, softmax_stats = outputs
    if is_view(out):  # autograd would refuse to let the caller write to it
        out = out.detach()
    q, k, v, (band, seqs, lists), modifiers, _ = call
    others: list[Tensor | None] = [] if seqs is None else [*map(_watchable, seqs.indices)]
    block_size = 0
    if lists is not None:
        others.append(_watchable(lists.indices))
        block_size = lists.block_size
    numbers = functions = None
    if modifiers is not NO_MODIFIERS:
        others += modifiers.tensors
        numbers = modifiers.numbers
        if modifiers.functions is not None:
            captured = modifiers.functions.tensors
            others += map(_watchable, captured)
            functions = modifiers.functions.with_tensors([None] * len(captured))
    if softmax_stats is not None:
        ctx.mark_non_differentiable(softmax_stats)
    ctx.kept = _Kept(plan, options, view, band, seqs and seqs.packing, block_size, numbers, functions, dropout_state)
    ctx.save_for_backward(q, k, v, out, lse, softmax_stats, *others)
    ctx.set_materialize_grads(False)
    return out, lse if options.needs_lse else None, softmax_stats


class Attention(torch.autograd.Function):
    """After the plan, the call and its view come the call's differentiable tensors again, in the order of `Grads`."""

    # `forward` takes `ctx` itself: the `setup_context` form inspects its signature on every call.
    @staticmethod
    def forward(
        ctx: Any, plan: Plan, call: Call, view: View | None, *differentiable: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        return _remember(ctx, plan, plan.kind.options, call, view, plan.forward.run(call))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        q, k, v, out, lse, softmax_stats, *others = ctx.saved_tensors
        kept: _Kept = ctx.kept
        plan, options, view, call = kept.plan, kept.options, kept.view, kept.call(q, k, v, others)
        if d_out is None:
            d_out = torch.zeros_like(out)
        call = call if view is None else view.inputs(call)
        saved = Saved(call, out, lse, d_out, d_lse, kept.dropout_state, softmax_stats)
        if is_ordinary_backward(d_out) and (d_lse is None or is_ordinary_backward(d_lse)):
            plan = plan or plan_for(call, options._replace(passes=BACKWARD))
            dq, dk, dv, d_bias, d_sinks, captured = plan.backward(saved)
        elif plan is None and not (torch.is_grad_enabled() or is_transformed() or is_legacy_batched(d_out)):
            dq, dk, dv, d_bias, d_sinks, captured = operators.backward(saved, options)
        else:
            if options.p and plan is not None:
                options = options._replace(forward_op=plan.forward.backend)
            dq, dk, dv, d_bias, d_sinks, captured = derivatives.backward(saved, options, ctx.needs_input_grad[3:])
        if view is not None:
            dq, dk, dv = [None if grad is None else view.gradient(grad, x) for grad, x in ((dq, q), (dk, k), (dv, v))]
        return None, None, None, dq, dk, dv, d_bias, d_sinks, *captured


class WatchedAttention(Attention):
    """Shows a dispatch mode, such as that of selective checkpointing, the forward operator.

    The node that `torch.library` would make for the operator takes several times as long as the whole call.
    """

    @staticmethod
    def forward(ctx: Any, options: Options, call: Call, view: None, *_: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        with below_autograd():
            out, lse, dropout_state, softmax_stats = operators.forward(call, options)
        has_stats = operators.has_score_function(call)
        outputs = Outputs(out, lse, dropout_state if options.p else None, softmax_stats if has_stats else None)
        return _remember(ctx, None, options, call, view, outputs)


apply = direct_apply(Attention)
apply_watched = direct_apply(WatchedAttention)
