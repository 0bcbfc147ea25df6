"""Attention under `torch.func`, in forward mode, and differentiated more than once.

The value and its first backward pass run on the usual kernels. Every other derivative comes from `plain.py`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.derivatives import Rule, Tensors, Wanted, spread
from ..._runtime.torch_private import is_legacy_batched, over_legacy_batch
from ..._runtime.tracing import needs_operator
from ..call import BACKWARD, BOTH_PASSES, TENSORS, VARIABLES, Call, Grads, Options, Saved
from ..modifiers import SLOPES_ARE_CONSTANT
from ..plans.planning import plan_for
from . import operators, reference


class _Attention:
    """A call without its tensors, as functions of the flattened ones.

    The variables are `VARIABLES`. The constants are the call's other tensors, dropout's `draw`, and then the three
    results of the forward pass.
    """

    def __init__(self, call: Call, options: Options) -> None:
        _, self._integers, self._numbers = call.flatten()
        self._options = options
        terms = [functools.partial(self._term, rows) for rows in reference.row_spans(call, options)]
        self.rule = Rule(terms, self._forward, lambda wanted: functools.partial(self._backward, wanted))

    def _call(self, variables: Tensors, constants: Tensors) -> Call:
        tensors = (*variables[: len(VARIABLES)], *constants)
        return Call.unflatten(tensors[: len(TENSORS)], self._integers, self._numbers)

    def _forward(self, variables: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
        return operators.forward_with(constants[-1], self._call(variables, constants), self._options)

    def _gradients(self, saved: Saved, bias_gradient: bool) -> Grads:
        options = self._options._replace(passes=BACKWARD, bias_gradient=bias_gradient)
        gradients = [x for x in (saved.d_out, saved.d_lse) if x is not None]
        if options.traced or needs_operator(*saved.call.operands, *gradients):
            return operators.backward(saved, options)
        return plan_for(saved.call, options).backward(saved)

    def _backward(self, wanted: Wanted, arguments: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
        names = [name for name, want in zip(VARIABLES, wanted, strict=True) if want]
        if "slopes" in names:
            raise ValueError(SLOPES_ARE_CONSTANT)
        call = self._call(arguments, constants)
        d_out, d_lse = arguments[len(VARIABLES) :]
        out, lse, state = constants[-3:]
        saved = Saved(call, out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse, state)
        grads = self._gradients(saved, "bias" in names)
        # Autograd refuses to write to a result that is a view, as a shared buffer's parts are.
        return tuple(getattr(grads, name).detach() for name in names)

    def _term(self, rows: range, variables: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
        call = self._call(variables, constants)
        if call.quantization is not None or call.k.dtype == torch.int32:
            raise NotImplementedError("attention on quantised inputs has no derivative")
        kept = self._kept(rows, variables, constants) if self._options.p else None
        return reference.attend_rows(call, self._options, rows, kept)

    @torch.no_grad()
    def _kept(self, rows: range, variables: Tensors, constants: Tensors) -> Tensor:
        """Which weights of these rows survived dropout, as `[batch, heads, rows, keys]`.

        Only the backend knows its pattern, so its backward pass is asked: if the gradient of row i is 1 in channel
        i, then channel i of dV is that row's weights. Heads that share a key head take turns.
        """
        call = self._call([None if x is None else x.detach() for x in variables], constants)  # type: ignore[arg-type]
        out, lse, state = constants[-3:]
        heads, kv_heads = out.shape[2:-1].numel(), call.v.shape[2:-1].numel()
        group = heads // kv_heads
        one_hot = torch.eye(len(rows), out.shape[-1], dtype=out.dtype, device=out.device)
        one_hot = F.pad(one_hot, (0, 0, rows.start, out.shape[1] - rows.stop))[:, None]
        turns = []
        for turn in range(group):
            asked = torch.arange(heads, device=out.device)[:, None] % group == turn
            d_out = (one_hot * asked).view(out.shape[1:]).expand(out.shape)
            dv = self._gradients(Saved(call, out, lse, d_out, None, state), self._options.bias_gradient).v
            turns.append(dv.reshape(*dv.shape[:2], kv_heads, dv.shape[-1])[..., : len(rows)] != 0)
        return torch.stack(turns, 3).flatten(2, 3).permute(0, 2, 3, 1)


def _split(call: Call) -> tuple[Tensors, Tensors]:
    tensors = tuple(call.flatten()[0])
    return tensors[: len(VARIABLES)], tensors[len(VARIABLES) :]


def attend(call: Call, options: Options) -> tuple[Tensor, Tensor]:
    # A transform hides from us whether a backward pass will follow, and dropout needs one backend for both.
    options = options._replace(passes=BOTH_PASSES if options.p else options.passes)
    variables, constants = _split(call)
    out, lse, _ = _Attention(call, options).rule(variables, (*constants, operators.draw_for(call, options)))
    return out, lse


def backward(saved: Saved, options: Options, needed: Sequence[bool]) -> Grads:
    """The backward pass as a differentiable function. `needed` goes by the fields of `Grads`."""
    variables, constants = _split(saved.call)
    by_name = dict(zip(Grads._fields, needed, strict=True))
    wanted = tuple(by_name.get(name, False) for name in VARIABLES)
    results = (saved.out.detach(), saved.lse.detach(), saved.dropout_state)
    pullback = _Attention(saved.call, options).rule.pullback(wanted)
    grads = over_legacy_batch(
        lambda *gradients: pullback((*variables, *gradients), (*constants, None, *results)), saved.d_out, saved.d_lse
    )
    found = dict(zip(VARIABLES, spread(grads, wanted), strict=True))
    return Grads(*(found[name] for name in Grads._fields))


def _save_operator_call(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, tensors, *ctx.rest = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.set_materialize_grads(False)


def _differentiate_operator(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Tensor | None) -> Tensors:
    out, lse, state, *tensors = ctx.saved_tensors
    call, options = operators.unflatten((tensors, *ctx.rest))
    saved = Saved(call, out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse, state)
    needed = operators.by_name(ctx.needs_input_grad[1], operators.presence(call.flatten()[0]))
    if torch.is_grad_enabled() or any(x is not None and is_legacy_batched(x) for x in (d_out, d_lse)):
        grads = backward(saved, options, [bool(needed[name]) for name in Grads._fields])
    else:
        grads = operators.backward(saved, options._replace(bias_gradient=bool(needed["bias"])))
    passed = [name for name in TENSORS if needed[name] is not None]
    return None, [getattr(grads, name, None) if needed[name] else None for name in passed], *[None] * len(ctx.rest)


for _name in operators.FORWARD_NAMES:
    torch.library.register_autograd(
        _name, _differentiate_operator, setup_context=_save_operator_call, lib=operators.LIBRARY
    )
