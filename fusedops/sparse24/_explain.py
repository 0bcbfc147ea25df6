"""Says which backends would prune and multiply a matrix."""

from __future__ import annotations

from torch import Tensor

from .._runtime.device import describe
from .._runtime.dispatch import Explanation
from .._runtime.settings import scoped_names
from . import _plan, _validate


def explain(x: Tensor) -> Explanation:
    """Which backends would serve a matrix like `x`, dense or sparse, and why not the others."""
    _validate.matrix("x", x)
    device = describe(x.device)
    selections = {step: _plan.select(step, device, x.dtype, scoped_names()) for step in ("prune", "product")}
    return Explanation(f"2:4 sparsity in {x.dtype} on {device}", selections)
