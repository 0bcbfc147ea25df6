"""The `torch` backend: plain PyTorch operations, for any device and dtype. It never refuses a call."""

from __future__ import annotations

import functools
from typing import Any

from ...._runtime.torch_private import without_autocast
from ...adapters import adapted_backward, adapted_forward
from ...adapters.modifiers import ApplySinks, draw_seed
from ...adapters.operands import ScaleQueriesAndOutput
from ...call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...lists import passes as over_lists
from ...plans.capabilities import Backend, Capabilities
from ...problem import Problem
from . import dense, flex, gathered, lists, looped
from .dropout import Dropout


def _walker(problem: Problem) -> Any:
    if problem.packing is None:
        return dense
    return looped if problem.device.kind == "cpu" else gathered


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    if problem.functions is not None:
        return flex.plan_forward(problem)
    walker = _walker(problem)

    def run(call: Call) -> Outputs:
        dropout = None
        if problem.dropout:
            dropout = Dropout(problem.dropout, draw_seed(call.q.device, problem.dropout_shard))
        with without_autocast():
            out, lse = walker.forward(call, dense.Settings(problem.scale, dropout))
        return Outputs(out.to(problem.out_dtype), lse, None if dropout is None else dropout.seed)

    return Kernel(run)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    if problem.functions is not None:
        return flex.plan_backward(problem)
    walker, bias_gradient = _walker(problem), problem.bias is not None and problem.bias.needs_gradient

    def run(saved: Saved) -> Grads:
        dropout = Dropout(problem.dropout, saved.seed) if problem.dropout else None
        with without_autocast():
            grads = walker.backward(
                saved, dense.Settings(problem.scale, dropout, bias_gradient, problem.gradient_per_head)
            )
        return Grads(grads.q.to(problem.dtype), grads.k.to(problem.dtype), grads.v.to(problem.dtype), grads.bias)

    return Kernel(run)


BACKEND = Backend(
    "torch",
    Capabilities(),
    Capabilities(),
    functools.partial(adapted_forward, (ScaleQueriesAndOutput, ApplySinks), _plan_forward),
    functools.partial(adapted_backward, (ApplySinks,), _plan_backward),
    takes_quantized=lambda problem: problem.has_fp8_keys_by_head and problem.functions is None,
    for_lists=over_lists.backend("torch", lambda: lists, Capabilities(), Capabilities()),
)
