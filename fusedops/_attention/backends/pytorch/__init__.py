"""The `torch` backend: plain PyTorch operations, for any device and dtype. It never refuses a call."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor

from ...adapters.modifiers import ApplySinks
from ...adapters.shapes import adapted_backward, adapted_forward
from ...capabilities import Backend, Capabilities
from ...mask import Mask
from ...problem import Backward, Forward, Grads, Outputs, Problem, Saved
from . import dense, gathered, looped
from .dropout import Dropout


def _walker(problem: Problem) -> Any:
    if problem.packing is None:
        return dense
    return looped if problem.device.kind == "cpu" else gathered


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    if torch._C._is_any_autocast_enabled() and torch.amp.is_autocast_available(x.device.type):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def _plan_forward(problem: Problem) -> Forward:
    walker = _walker(problem)

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
        dropout = Dropout.draw(problem.dropout, q.device) if problem.dropout else None
        with _without_autocast(q):
            out, lse = walker.forward(q, k, v, mask, dense.Settings(problem.scale, dropout))
        return out.to(problem.out_dtype), lse, () if dropout is None else (dropout.seed,)

    return run


def _plan_backward(problem: Problem) -> Backward:
    walker, bias_gradient = _walker(problem), problem.bias is not None and problem.bias.needs_gradient

    def run(saved: Saved) -> Grads:
        dropout = Dropout(problem.dropout, saved.dropout_state[0]) if problem.dropout else None
        with _without_autocast(saved.q):
            grads = walker.backward(
                saved, dense.Settings(problem.scale, dropout, bias_gradient, problem.gradient_per_head)
            )
        return Grads(grads.q.to(problem.dtype), grads.k.to(problem.dtype), grads.v.to(problem.dtype), grads.bias)

    return run


BACKEND = Backend(
    "torch",
    Capabilities(),
    Capabilities(),
    functools.partial(adapted_forward, (ApplySinks,), _plan_forward),
    functools.partial(adapted_backward, (ApplySinks,), _plan_backward),
    takes_quantized=lambda problem: not (problem.scales or problem.cache_groups),
)
