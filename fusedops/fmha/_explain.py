"""Says what a call would run, without running it."""

from __future__ import annotations

import torch
from torch import Tensor

from .._attention.calibration import finding_for
from .._attention.modifiers import Modifiers
from .._attention.planning import kind_of
from .._attention.routes import make_options
from .._runtime.dispatch import Explanation
from ._api import AnyBias, backends_of
from ._lowering import lower
from .common import AttentionOp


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
    call = lower(query, key, value, attn_bias, Modifiers.from_keywords(softcap, alibi_slopes, sinks))
    kind = kind_of(call, make_options(call, p, scale, output_dtype, backends_of(op)))
    problem = kind.problem(call)
    parts = {"forward": kind.select(problem, backward=False), "backward": kind.select(problem, backward=True)}
    calibrated = ", in the calibrated order" if finding_for(problem, backward=False) else ""
    return Explanation(f"attention with {problem}{calibrated}", parts)
