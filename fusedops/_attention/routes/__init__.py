"""From a call to its plan, or to the registered operators when something is watching. This is the warm path."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._runtime.settings import scoped_names
from ..._runtime.torch_private import any_autocast_enabled, dispatch_modes
from ..._runtime.tracing import is_transformed, needs_operator
from .. import validate
from ..call import BACKWARD, BOTH_PASSES, FORWARD, Call, Grads, Options, Outputs, Saved
from ..mask import Mask
from ..modifiers import NO_MODIFIERS, Modifiers, as_number
from ..plans.buckets import Resizable
from ..plans.planning import plan_for
from ..plans.views import View
from ..quantization.scaled_tensor import ScaledTensor, unwrap
from . import autograd, batching, derivatives, operators  # noqa: F401 (two only register rules)

AUTOMATIC = ("", "")
"""The backends of the two passes, when no `op=` names any."""


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else x


def make_call(q: Tensor, k: Tensor, v: Tensor, mask: Mask, modifiers: Modifiers = NO_MODIFIERS) -> Call:
    """Applies autocast, and takes the scales out of `ScaledTensor`s."""
    if any_autocast_enabled() and q.device.type != "meta" and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = _autocast(q, dtype), _autocast(k, dtype), _autocast(v, dtype)
        if modifiers.bias is not None:
            modifiers = modifiers.replacing(bias=_autocast(modifiers.bias, dtype))
    if ScaledTensor in (type(q), type(k), type(v)):
        return unwrap(Call(q, k, v, mask, modifiers))
    return Call(q, k, v, mask, modifiers, None)


def make_options(
    call: Call,
    p: Any = 0.0,
    scale: Any = None,
    output_dtype: Any = None,
    ops: tuple[str, str] = AUTOMATIC,
    needs_lse: bool = False,
    deterministic: bool = False,
) -> Options:
    """Makes the numbers floats, and finds which gradients are wanted."""
    if type(p) is not float:
        p = as_number("p", p)
    if scale is not None and type(scale) is not float:
        scale = as_number("scale", scale)
    passes, bias_gradient = FORWARD, False
    if torch.is_grad_enabled():
        q, k, v, _, modifiers, _ = call
        if q.requires_grad or k.requires_grad or v.requires_grad:
            passes = BOTH_PASSES
        if modifiers is not NO_MODIFIERS and any(x is not None and x.requires_grad for x in modifiers.tensors):
            passes = BOTH_PASSES
            bias_gradient = modifiers.bias is not None and modifiers.bias.requires_grad
    return Options(p, scale, output_dtype, *ops, scoped_names(), passes, needs_lse, bias_gradient, False, deterministic)


def attend(call: Call, options: Options, view: View | None = None) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is needed. Both are in the engine's layout, even if q, k and v need a `view`."""
    q, k, v, _, modifiers, _ = call
    more = () if modifiers is NO_MODIFIERS else [x for x in modifiers.tensors if x is not None]
    if needs_operator(q, k, v, *more):
        return _attend_watched(call if view is None else view.inputs(call), options)
    plan = plan_for(call, options, view)
    run = plan.forward.run
    if view is not None and type(run) is not Resizable:
        call, view = view.inputs(call), None
        q, k, v = call.operands
    if options.passes == FORWARD:
        return run(call)[:2]
    return autograd.apply(plan, call, view, q, k, v, modifiers.bias, modifiers.sinks)


def _attend_watched(call: Call, options: Options) -> tuple[Tensor, Any]:
    if any(type(x).__name__ == "DTensor" for x in call.operands):
        from . import dtensor

        return dtensor.attend(call, options, attend)
    traced = torch.compiler.is_compiling() or dispatch_modes() > 0 or not is_transformed()
    options = options._replace(traced=traced)
    if torch.compiler.is_dynamo_compiling():  # the operator validates when it runs, with no guards on sizes
        if not is_transformed():
            return operators.forward(call, options)[:2]
        from .dynamo import transformed_attention

        return transformed_attention(*call.flatten(), *options)
    validate.check_call(call, options)
    if is_transformed():
        return derivatives.attend(call, options)
    return operators.forward(call, options)[:2]


def forward_alone(call: Call, options: Options) -> Outputs:
    """For a caller who runs the backward pass by hand, and so needs the LSE and the dropout state. Needs `no_grad`."""
    options = options._replace(passes=BOTH_PASSES if options.p else FORWARD, needs_lse=True)
    if not needs_operator(*call.operands):
        return plan_for(call, options).forward.run(call)
    if not torch.compiler.is_dynamo_compiling():
        validate.check_call(call, options)
    return operators.forward(call, options._replace(traced=True))


def backward_alone(saved: Saved, options: Options) -> Grads:
    options = options._replace(passes=BACKWARD, needs_lse=True)
    if needs_operator(*saved.call.operands):
        return operators.backward(saved, options._replace(traced=True))
    return plan_for(saved.call, options).backward(saved)
