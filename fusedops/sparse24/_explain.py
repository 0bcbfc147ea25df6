"""Says which backends would prune and multiply a matrix."""

from __future__ import annotations

from torch import Tensor

from .._runtime.device import describe
from .._runtime.selection import Selection, summary
from .._runtime.settings import scoped_names
from . import _plan, _validate


class Explanation:
    """Print it for each backend's verdict."""

    def __init__(self, subject: str, selections: dict[str, Selection]) -> None:
        self._subject, self._selections = subject, selections

    @property
    def prune(self) -> str | None:
        """The name of the backend that would prune, mask and unpack, or None if the call would raise."""
        return self._selections["prune"].chosen

    @property
    def product(self) -> str | None:
        """Likewise, for products."""
        return self._selections["product"].chosen

    def __repr__(self) -> str:
        return summary(self._subject, self._selections)


def explain(x: Tensor) -> Explanation:
    """Which backends would serve a matrix like `x`, dense or sparse, and why not the others."""
    _validate.matrix("x", x)
    device = describe(x.device)
    selections = {step: _plan.select(step, device, x.dtype, scoped_names()) for step in ("prune", "product")}
    return Explanation(f"2:4 sparsity in {x.dtype} on {device}", selections)
