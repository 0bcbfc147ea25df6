"""What an adapter is, and how several wrap a kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ..problem import Problem


class Adapter:
    """Does nothing. A subclass that is needed sets `inner` to the problem that the kernel sees."""

    inner: Problem | None = None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def inputs(self, call: Call) -> Call:
        return call

    def outputs(self, out: Tensor, lse: Tensor | None, call: Call) -> tuple[Tensor, Tensor | None]:
        return out, lse

    def saved(self, saved: Saved) -> Saved:
        return saved._replace(call=self.inputs(saved.call))

    def grads(self, grads: Grads, saved: Saved) -> Grads:
        return grads

    def forward(self, kernel: Forward) -> Forward:
        def run(call: Call) -> Outputs:
            out, lse, dropout_state, softmax_stats = kernel(self.inputs(call))
            return Outputs(*self.outputs(out, lse, call), dropout_state, softmax_stats)

        return run

    def backward(self, kernel: Backward) -> Backward:
        return lambda saved: self.grads(kernel(self.saved(saved)), saved)


Steps = Sequence[Callable[[Problem], Adapter]]


def _needed(steps: Steps, problem: Problem) -> tuple[list[Adapter], Problem]:
    adapters = []
    for step in steps:
        adapter = step(problem)
        if adapter.inner is not None:
            adapters.append(adapter)
            problem = adapter.inner
    return adapters[::-1], problem


def inner_problem(steps: Steps, problem: Problem) -> Problem:
    return _needed(steps, problem)[1]


def adapted_forward(steps: Steps, plan: Callable[[Problem], Kernel[Forward]], problem: Problem) -> Kernel[Forward]:
    adapters, inner = _needed(steps, problem)
    kernel = plan(inner)
    for adapter in adapters:
        kernel = Kernel(adapter.forward(kernel.run))
    return kernel


def adapted_backward(steps: Steps, plan: Callable[[Problem], Kernel[Backward]], problem: Problem) -> Kernel[Backward]:
    adapters, inner = _needed(steps, problem)
    kernel = plan(inner)
    for adapter in adapters:
        kernel = Kernel(adapter.backward(kernel.run))
    return kernel


def compact(tensor: Tensor) -> Tensor:
    """The tensor, contiguous and 16-byte aligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
