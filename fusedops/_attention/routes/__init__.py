"""The one route of every attention call. An interface builds a `Call`, and hands it to `attend`.

An eager call goes straight to its plan, through one autograd node if it needs a gradient. A call that a compiler, a
dispatch mode or a transform traces goes through the registered operators, which reach the same plans when they run.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from ..._runtime.settings import scoped_names
from ..._runtime.torch_private import any_autocast_enabled, dispatch_modes
from ..._runtime.tracing import is_only_watched, is_transformed, needs_operator
from .. import validate
from ..call import BACKWARD, BOTH_PASSES, FORWARD, Call, Grads, Options, Outputs, Saved
from ..functions.records import Functions
from ..mask import Mask
from ..modifiers import NO_MODIFIERS, Modifiers, as_number
from ..plans.planning import ATTENTION, plan_for
from ..plans.views import END_TO_END, HEADS_FIRST, ROWS, View
from ..quantization.scaled_tensor import ScaledTensor, unwrap
from . import autograd, batching, derivatives, operators, reference  # noqa: F401 (`batching` only registers rules)

__all__ = [
    "AUTOMATIC",
    "END_TO_END",
    "FORWARD_OPERATORS",
    "HEADS_FIRST",
    "ROWS",
    "Results",
    "View",
    "attend",
    "backward_alone",
    "forward_alone",
    "make_call",
    "make_options",
    "report_opaque",
]

Results = tuple[Tensor, Any, Any]
"""The output; the LSE, if it is needed; and with a score function, the `softmax_stats` of `Outputs`."""

FORWARD_OPERATORS = operators.FORWARD_OPERATORS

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
    learned: tuple[int, ...] = ()
    if torch.is_grad_enabled():
        q, k, v, _, modifiers, _ = call
        if q.requires_grad or k.requires_grad or v.requires_grad:
            passes = BOTH_PASSES
        if modifiers is not NO_MODIFIERS:
            learned = tuple(place for place, x in enumerate(modifiers.score_tensors) if x.requires_grad)
            bias_gradient = modifiers.bias is not None and modifiers.bias.requires_grad
            if learned or any(x is not None and x.requires_grad for x in modifiers.tensors):
                passes = BOTH_PASSES
    return Options(
        p, scale, output_dtype, *ops, scoped_names(), passes, needs_lse, bias_gradient, learned, deterministic
    )


def attend(call: Call, options: Options, view: View | None = None, into: Tensor | None = None) -> Results:
    """The results are in the engine's layout, even if q, k and v need a `view`. The output may lie in `into`."""
    q, k, v, (_, _, lists), modifiers, _ = call
    more = () if modifiers is NO_MODIFIERS else modifiers.all_tensors()
    if lists is not None:
        more = [*more, lists.indices]
    if needs_operator(q, k, v, *more):
        return _attend_traced(call if view is None else view.inputs(call), options)
    captured: tuple[Tensor, ...] = ()
    if modifiers is not NO_MODIFIERS and (functions := modifiers.functions) is not None:
        opaque = functions.opaque()
        if q.is_meta or not all(each.is_recorded for each in opaque.values()):
            return _attend_traced(call if view is None else view.inputs(call), options)
        if opaque:
            report_opaque(functions, options.scoped)
        call = operators.lowered(call, options, view)
        captured = modifiers.score_tensors
    plan = plan_for(call, options, view)
    if view is not None and not plan.forward.takes_any_view:
        call, view = view.inputs(call), None
        q, k, v = call.operands
    if options.passes == FORWARD:
        out, lse, _, softmax_stats = plan.forward.run(call) if into is None else plan.forward_into(into, call)
        return out, lse, softmax_stats
    return autograd.apply(plan, call, view, q, k, v, modifiers.bias, modifiers.sinks, *captured)


def report_opaque(functions: Functions, scoped: str) -> None:
    """Warns of a function that only `torch` can run, unless an override asks for that. Raises if one rules it out."""
    for name, function in functions.opaque().items():
        override, fact = ATTENTION.override(scoped), f"{name} uses {function.cause}"
        if not override.allows("torch"):
            raise ValueError(f"{fact}, which no backend chosen by {override.source or 'FUSEDOPS_DISABLE'} can compile")
        if not override.forced:
            message = f"fusedops: {fact}, which our kernels cannot compile, so the slower torch backend runs it"
            warnings.warn(message, RuntimeWarning, stacklevel=5)


def _attend_traced(call: Call, options: Options) -> Results:
    if any(type(x).__name__ == "DTensor" for x in call.operands):
        from . import dtensor

        return dtensor.attend(call, options, attend)
    traced = torch.compiler.is_compiling() or dispatch_modes() > 0 or not is_transformed()
    options = options._replace(traced=traced)
    if torch.compiler.is_dynamo_compiling():  # the operator validates when it runs, with no guards on sizes
        if not is_transformed():
            return _results(operators.forward(call, options))
        from .dynamo import transformed_attention

        tensors, scalars = call.flatten()
        return transformed_attention(tensors, *scalars, *options)
    validate.check_call(call, options)
    if call.modifiers.functions is not None and call.modifiers.functions.opaque():
        # Such a function cannot cross an operator, so autograd follows its plain operations.
        report_opaque(call.modifiers.functions, options.scoped)
        out, lse, softmax_stats = reference.attend_with_functions(call, options)
        return out, lse, softmax_stats
    if is_transformed():
        return derivatives.attend(call, options)
    modifiers = call.modifiers
    if options.passes != FORWARD and is_only_watched(*call.operands, *modifiers.all_tensors()):
        differentiable = (*call.operands, modifiers.bias, modifiers.sinks, *modifiers.score_tensors)
        return autograd.apply_watched(options, operators.lowered(call, options), None, *differentiable)
    return _results(operators.forward(call, options))


def _results(outputs: Outputs) -> Results:
    return outputs.out, outputs.lse, outputs.softmax_stats


def forward_alone(call: Call, options: Options) -> Outputs:
    """Serves a caller who runs the backward pass by hand, and so needs the LSE and the dropout state.

    Needs `no_grad`.
    """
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
