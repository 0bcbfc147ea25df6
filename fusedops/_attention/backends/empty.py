"""Calls with no queries, keys, heads or batch entries. No kernel ever sees one."""

from __future__ import annotations

import functools

import torch

from ..adapters import adapted_backward, adapted_forward
from ..adapters.modifiers import ApplySinks
from ..call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ..problem import Problem


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    def run(call: Call) -> Outputs:
        out = call.q.new_zeros(*call.q.shape[:3], problem.value_dim, dtype=problem.out_dtype)
        lse = out.new_full((problem.batch, problem.heads, problem.q_len), -torch.inf, dtype=problem.lse_dtype)
        return Outputs(out, lse)

    return Kernel(run)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    heads = problem.heads if problem.gradient_per_head else problem.kv_heads

    def run(saved: Saved) -> Grads:
        bias = saved.call.modifiers.bias
        dk, dv = (x.new_zeros(*x.shape[:2], heads, x.shape[3]) for x in (saved.call.k, saved.call.v))
        wanted = bias is not None and problem.bias is not None and problem.bias.needs_gradient
        return Grads(
            saved.call.q.new_zeros(saved.call.q.shape),
            dk,
            dv,
            bias.new_zeros(bias.shape) if bias is not None and wanted else None,
        )

    return Kernel(run)


plan_forward = functools.partial(adapted_forward, (ApplySinks,), _plan_forward)
plan_backward = functools.partial(adapted_backward, (ApplySinks,), _plan_backward)
