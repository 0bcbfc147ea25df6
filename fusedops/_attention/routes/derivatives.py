"""Attention under `torch.func`, in forward mode, and differentiated more than once.

The value and its first backward pass run on the usual kernels. Every other derivative comes from `reference.py`.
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
from ..call import BACKWARD, BOTH_PASSES, GRADIENTS, TENSORS, VARIABLES, Call, Grads, Options, Outputs, Saved
from ..modifiers import SLOPES_ARE_CONSTANT
from ..plans.planning import plan_for
from . import operators, reference


def _split(call: Call) -> tuple[Tensors, Tensors]:
    """The variables are `VARIABLES` and then the score function's tensors. The call's other tensors are constants."""
    tensors = call.tensors()
    end = len(TENSORS) + len(call.modifiers.score_tensors)
    variables = (*tensors[: len(VARIABLES)], *tensors[len(TENSORS) : end])
    return variables, (*tensors[len(VARIABLES) : len(TENSORS)], *tensors[end:])


class _Attention:
    """A call without its tensors, as functions of the variables and constants of `_split`.

    After those constants come dropout's `draw`, and then the four results of the forward pass.
    """

    def __init__(self, call: Call, options: Options) -> None:
        self._variable_count, self._constant_count = map(len, _split(call))
        functions = call.modifiers.functions
        self._functions = functions and functions.with_tensors([None] * len(functions.tensors))
        self._scalars = call.with_functions(None).flatten()[1]
        self._options = options
        terms = [functools.partial(self._term, rows) for rows in reference.row_spans(call, options)]
        if functions is not None and functions.opaque():  # it cannot cross an operator
            self.rule = Rule(terms)
        else:
            self.rule = Rule(terms, self._forward, lambda wanted: functools.partial(self._backward, wanted), results=2)

    def _call(self, variables: Tensors, constants: Tensors) -> Call:
        indices_and_scales = len(TENSORS) - len(VARIABLES)
        call = Call.unflatten((*variables[: len(VARIABLES)], *constants[:indices_and_scales]), self._scalars)
        if self._functions is None:
            return call
        captured = variables[len(VARIABLES) : self._variable_count]
        others = constants[indices_and_scales : self._constant_count]
        return call.with_functions(self._functions.with_tensors((*captured, *others)))

    def _forward(self, variables: Tensors, constants: Tensors) -> tuple[Any, ...]:
        out, *others = operators.forward_with(constants[-1], self._call(variables, constants), self._options)
        return out.detach(), *others  # forward mode fails on a result that is a view

    def _gradients(self, saved: Saved, bias_gradient: bool, learned: tuple[int, ...] = ()) -> Grads:
        options = self._options._replace(passes=BACKWARD, bias_gradient=bias_gradient, learned=learned)
        gradients = [x for x in (saved.d_out, saved.d_lse) if x is not None]
        if options.traced or self._functions is not None or needs_operator(*saved.call.operands, *gradients):
            return operators.backward(saved, options)
        return plan_for(saved.call, options).backward(saved._replace(softmax_stats=None))

    def _backward(self, wanted: Wanted, arguments: Tensors, constants: Tensors) -> tuple[Tensor, ...]:
        names = [name for name, want in zip(VARIABLES, wanted, strict=False) if want]
        if "slopes" in names:
            raise ValueError(SLOPES_ARE_CONSTANT)
        learned = tuple(place for place, want in enumerate(wanted[len(VARIABLES) :]) if want)
        d_out, d_lse, *_ = arguments[self._variable_count :]
        out, lse, state, stats = constants[-len(Outputs._fields) :]
        d_out = torch.zeros_like(out) if d_out is None else d_out
        saved = Saved(self._call(arguments, constants), out, lse, d_out, d_lse, state, stats)
        grads = self._gradients(saved, "bias" in names, learned)
        results: list[Any] = [*(getattr(grads, name) for name in names), *(grads.captured[place] for place in learned)]
        # Autograd refuses to write to a result that is a view, as a shared buffer's parts are.
        return tuple(x.detach() for x in results)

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
        out, lse, state, _ = constants[-len(Outputs._fields) :]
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


def attend(call: Call, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    # A transform hides from us whether a backward pass will follow, and dropout needs one backend for both.
    options = options._replace(passes=BOTH_PASSES if options.p else options.passes)
    variables, constants = _split(call)
    out, lse, _, stats = _Attention(call, options).rule(variables, (*constants, operators.draw_for(call, options)))
    return out, lse, stats


def backward(saved: Saved, options: Options, needed: Sequence[bool]) -> Grads:
    """The backward pass as a differentiable function. `needed` goes by `GRADIENTS`, and then the captured tensors."""
    variables, constants = _split(saved.call)
    by_name = dict(zip(GRADIENTS, needed, strict=False))
    wanted = (*(by_name.get(name, False) for name in VARIABLES), *needed[len(GRADIENTS) :])
    results = (saved.out.detach(), saved.lse.detach(), saved.dropout_state, saved.softmax_stats)
    pullback = _Attention(saved.call, options).rule.pullback(wanted)
    grads = over_legacy_batch(
        lambda *gradients: pullback((*variables, *gradients), (*constants, None, *results)), saved.d_out, saved.d_lse
    )
    all_grads = spread(grads, wanted)
    found = dict(zip(VARIABLES, all_grads, strict=False))
    return Grads._make([*(found[name] for name in GRADIENTS), all_grads[len(VARIABLES) :]])


def _save_operator_call(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _, tensors, *ctx.rest = inputs
    ctx.save_for_backward(*output, *tensors)
    ctx.mark_non_differentiable(output[3])
    ctx.set_materialize_grads(False)


def _differentiate_operator(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: Any) -> Tensors:
    out, lse, state, stats, *tensors = ctx.saved_tensors
    call, options = operators.unflatten((tensors, *ctx.rest))
    saved = Saved(call, out, lse, torch.zeros_like(out) if d_out is None else d_out, d_lse, state, stats)
    # An exported graph may be differentiated although it was traced without gradients, so the options cannot say.
    all_needed = operators.with_gaps(ctx.needs_input_grad[1], operators.presence(call.tensors()))
    needed = dict(zip(TENSORS, all_needed, strict=False))
    of_captured = all_needed[len(TENSORS) :][: len(call.modifiers.score_tensors)]
    if torch.is_grad_enabled() or any(x is not None and is_legacy_batched(x) for x in (d_out, d_lse)):
        grads = backward(saved, options, [*(bool(needed[name]) for name in GRADIENTS), *of_captured])
    else:
        learned = tuple(place for place, want in enumerate(of_captured) if want)
        grads = operators.backward(saved, options._replace(bias_gradient=bool(needed["bias"]), learned=learned))
    results = [getattr(grads, name, None) if needed[name] else None for name in TENSORS if needed[name] is not None]
    results += grads.captured
    results += [None] * (len(tensors) - len(results))
    nothing = [[None] * len(x) if isinstance(x, list) else None for x in ctx.needs_input_grad[2:]]
    return None, results, *nothing


for _name in operators.FORWARD_NAMES:
    torch.library.register_autograd(
        _name, _differentiate_operator, setup_context=_save_operator_call, lib=operators.LIBRARY
    )
