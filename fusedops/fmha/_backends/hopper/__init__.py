"""The `hopper` backend: our own CUDA kernels in `csrc/fmha/`, for sm90."""

from __future__ import annotations

import functools

from ... import _adapters as adapters
from ..._capabilities import HALF, Backend, Capabilities, Feature
from ..._mask import GAPPY
from ..._problem import Problem
from . import backward, forward


def _indices_fit(problem: Problem) -> str | None:
    """Rows and jobs are counted in 32 bits; offsets in memory have 64."""
    rows = max(problem.q_len, problem.kv_len)
    if rows >= 1 << 29 or (problem.batch * (rows // 64 + 1) + problem.sequences) * problem.heads >= 1 << 30:
        return "takes fewer than 2^29 rows, and 2^30 tiles over all heads"
    return None


def _sums_are_ordered(problem: Problem) -> str | None:
    if problem.deterministic and problem.packing is not None and problem.packing.layout == GAPPY:
        return "adds up the gradients of overlapping keys in no fixed order"
    return None


_FEATURES = frozenset(Feature) - {Feature.PAGED, Feature.BIAS, Feature.BIAS_GRADIENT, Feature.DROPOUT, Feature.EXTREMES}
_STEPS = (adapters.PadHeads, adapters.Align)

BACKEND = Backend(
    "hopper",
    Capabilities(_FEATURES, HALF, 256, (_indices_fit,)),
    Capabilities(_FEATURES, HALF, 256, (_indices_fit, _sums_are_ordered)),
    functools.partial(adapters.adapted_forward, _STEPS, forward.plan),
    functools.partial(adapters.adapted_backward, (adapters.TrimUnseenKeys, *_STEPS), backward.plan),
    archs=(90, 90),
)
