"""Says what a call would run, without running it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._attention import routes
from .._attention.planning import Options, describe_call, select
from .._attention.problem import Problem
from .._runtime.selection import Selection, summary
from .._runtime.settings import scoped_names
from ._api import AnyBias, backends_of
from .common import AttentionOp


class Explanation:
    """Print it for each backend's verdict."""

    def __init__(self, problem: Problem, forward: Selection, backward: Selection) -> None:
        self._problem, self._selections = problem, {"forward": forward, "backward": backward}

    @property
    def forward(self) -> str | None:
        """The name of the backend that would run, or None if the call would raise."""
        return self._selections["forward"].chosen

    @property
    def backward(self) -> str | None:
        """Likewise, if gradients were asked for."""
        return self._selections["backward"].chosen

    def __repr__(self) -> str:
        return summary(f"attention with {self._problem}", self._selections)


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Explanation:
    """Which backends `memory_efficient_attention` would use for these arguments, and why not the others."""
    q, k, v, mask, p, scale = routes.prepare(query, key, value, attn_bias, p, scale, (softcap, alibi_slopes, sinks))
    passes, bias_gradient = routes.gradients_wanted(q, k, v, mask)
    options = Options(p, scale, output_dtype, *backends_of(op), scoped_names(), passes, False, bias_gradient)
    problem, _ = describe_call(q, k, v, mask, options)
    return Explanation(problem, select(problem, options, backward=False), select(problem, options, backward=True))
