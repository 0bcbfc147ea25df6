"""Which backend should run, among those that can."""

from __future__ import annotations

from ._problem import Problem

# Cards that have not been measured get the kernels in widest use first. cuDNN comes late because
# it builds a plan for every new shape.
_CAUTIOUS = ("flash2", "cutlass", "cudnn", "torch", "hopper")

# `hopper` has not passed the conformance suite on a GPU, so it comes after `torch`, which never
# declines: it runs only when asked for.
_ORDERS = {90: ("flash2", "cudnn", "cutlass", "torch", "hopper")}


def preference(problem: Problem, backward: bool) -> tuple[str, ...]:
    return _ORDERS.get(problem.device.arch, _CAUTIOUS)
