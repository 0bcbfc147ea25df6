"""The `hopper` backend: our own CUDA kernels in `csrc/fmha/`, for sm90."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ... import adapters
from ...adapters.base import Steps
from ...adapters.operands import WidenQueries
from ...call import HALF, Backward, Forward, Kernel
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from .. import rules
from ..checked import CheckSequences
from . import choice, decode, halves, latent, tuning
from .backward import in_blocks, in_halves
from .backward import plan as backward
from .backward.workspace import DsLayout
from .block_mask import bias_as_mask
from .forward import fp8, int8
from .forward import plan as forward
from .lists import choice as list_choice
from .lists import plan as lists
from .ragged import plan as ragged
from .ragged.visible import BiasInPairs


def _indices_fit(problem: Problem) -> str | None:
    """Rows and jobs are counted in 32 bits; offsets in memory have 64."""
    rows = max(problem.q_len, problem.kv_len)
    if rows >= 1 << 29 or (problem.batch * (rows // 64 + 1) + problem.sequences) * problem.heads >= 1 << 30:
        return "takes fewer than 2^29 rows, and 2^30 tiles over all heads"
    return None


def _bias_fits(problem: Problem) -> str | None:
    if problem.bias is not None and (problem.packing is not None or problem.band.left is not None):
        return "takes a bias only on a dense batch without a window"
    return None


def _wide_heads_fit(problem: Problem) -> str | None:
    is_plain = problem.modifiers.has_only("sinks") and not (problem.dropout or problem.is_quantized)
    return None if is_plain or not halves.are_needed(problem) else "takes no modifier but sinks above head size 256"


def _wide_heads_fit_backward(problem: Problem) -> str | None:
    """The weights of one head go through memory. They may take as much as the call's own tensors do."""
    if not halves.are_needed(problem):
        return None
    if problem.uses_cache:
        return "has no backward pass on a cache above head size 256"
    own_bytes = 8 * problem.batch * problem.q_len * problem.heads * (problem.head_dim + problem.value_dim)
    fits = DsLayout.of(problem).head_bytes <= max(own_bytes, tuning.MOST_WORKSPACE_BYTES)
    return None if fits or in_blocks.are_possible(problem) else "takes no sequences so long above head size 256"


def _cannot_read_pages(problem: Problem) -> str | None:
    if problem.table_width and halves.are_needed(problem):
        return "takes pages only up to head size 256"
    return "takes no dropout on pages" if problem.table_width and problem.dropout else None


def _pages_fit(problem: Problem) -> str | None:
    """A copy of the pages is made only for a caller who insists."""
    return None if problem.forced else _cannot_read_pages(problem)


def _lists_fit(problem: Problem) -> str | None:
    if list_choice.gathering_is_possible(problem):
        return None
    return "takes lists up to head size 256, and for latent attention"


def _lists_fit_backward(problem: Problem) -> str | None:
    if list_choice.bits_are_possible(problem):
        return None
    return "takes lists in a backward pass only as bits: up to head size 256, on no cache, and while they are small"


class _GatherPages(adapters.GatherPages):
    def applies(self) -> bool:
        return _cannot_read_pages(self.problem) is not None


def _check_before_gathering(problem: Problem) -> adapters.Adapter:
    """The kernel sees only the copy, and so cannot check the pages."""
    return CheckSequences(problem) if _cannot_read_pages(problem) else adapters.Adapter(problem)


def _plan_dense_forward(problem: Problem) -> Kernel[Forward]:
    if bias_as_mask.gains(problem, backward=False):
        return bias_as_mask.plan_forward(problem, forward.plan)
    return forward.plan(problem)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    plan = in_halves.plan if halves.are_needed(problem) else backward.plan
    if bias_as_mask.gains(problem, backward=True):
        return bias_as_mask.plan_backward(problem, plan)
    return in_blocks.plan(problem, plan) if in_blocks.suit(problem) else plan(problem)


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    steps, plan = _FORWARD_KERNELS[choice.kernel_for(problem)]
    return adapters.adapted_forward(steps, plan, problem)


_FEATURES = frozenset(Feature) - {Feature.EXTREMES}
_RULES = (_indices_fit, _bias_fits, _wide_heads_fit, rules.bias_dtype_matches, rules.functions_compile)
_ROW_STEPS = (adapters.PadHeads, adapters.Align)
_FORWARD_STEPS = (int8.InPairs, _check_before_gathering, _GatherPages, *_ROW_STEPS, fp8.InPairs)
_FORWARD_KERNELS: dict[str, tuple[Steps, Callable[[Problem], Kernel[Forward]]]] = {
    choice.FORWARD: (_FORWARD_STEPS, _plan_dense_forward),
    choice.DECODING: (_ROW_STEPS, decode.plan),
    choice.RAGGED: ((WidenQueries, *_ROW_STEPS, BiasInPairs), ragged.plan),
}
_LAYOUTS = frozenset({Feature.PACKED, Feature.PADDED, Feature.GAPPY, Feature.PAGED})
_BANDS = frozenset({Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW})

_LATENT = Backend(
    "hopper",
    Capabilities(_LAYOUTS | _BANDS | {Feature.VALUE_DIM, Feature.SINKS}, HALF, None, (_indices_fit,)),
    Capabilities(frozenset()),
    functools.partial(adapters.adapted_forward, (adapters.Align,), latent.plan),
    backward.plan,
    archs=(90, 90),
    checks_sequences=True,
)

_LISTS = Backend(
    "hopper",
    Capabilities(_FEATURES, HALF, 576, (_indices_fit, _lists_fit)),
    Capabilities(_FEATURES, HALF, 256, (_indices_fit, _lists_fit_backward)),
    lists.plan_forward,
    lists.plan_backward,
    archs=(90, 90),
)

BACKEND = Backend(
    "hopper",
    Capabilities(_FEATURES, (*HALF, torch.float8_e4m3fn, torch.int8), 512, (*_RULES, _pages_fit)),
    Capabilities(
        _FEATURES - {Feature.PAGED},
        HALF,
        512,
        (
            *_RULES,
            _wide_heads_fit_backward,
            rules.key_sums_are_ordered,
            rules.bias_sum_is_ordered,
            rules.captured_sums_are_ordered,
        ),
    ),
    _plan_forward,
    functools.partial(adapters.adapted_backward, (adapters.TrimUnseenKeys, *_ROW_STEPS), _plan_backward),
    archs=(90, 90),
    checks_sequences=True,
    takes_quantized=lambda problem: choice.reads_fp8(problem) or int8.takes(problem),
    for_latent=_LATENT,
    for_lists=_LISTS,
)
