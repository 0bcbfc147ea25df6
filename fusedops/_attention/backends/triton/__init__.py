"""The `triton` backend: our own kernels for any GPU that Triton supports."""

from __future__ import annotations

import dataclasses
import functools

import torch

from ...._runtime import settings, triton_support
from ... import adapters
from ...adapters.modifiers import ClearUnseenKeys
from ...adapters.operands import WidenQueries
from ...call import HALF, Backward, Forward, Kernel
from ...lists import passes as over_lists
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from ...strides import Operand
from .. import rules
from .arguments import NO_BOUND
from .tiles import for_latent, tiles_for

_DTYPES = (*HALF, torch.float32)
_CACHE_DIMS = (16, 32, 64, 128, 256, 512)


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    from . import flex, passes

    return (passes if problem.functions is None else flex).plan_forward(problem)


def _plan_latent(problem: Problem) -> Kernel[Forward]:
    from . import passes

    return passes.plan_forward(problem, for_latent(problem.device))


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    from . import flex, passes

    return (passes if problem.functions is None else flex).plan_backward(problem)


def _list_products() -> over_lists.Products:
    from . import lists

    return lists


def _list_sums_are_ordered(problem: Problem) -> str | None:
    return "adds the gradients of listed keys in no fixed order" if problem.deterministic else None


class _Align(adapters.Align):
    """Offsets within a tile have 32 bits."""

    def fits(self, operand: Operand, shape: tuple[int, ...]) -> bool:
        if self.problem.cache_groups and operand is not self.problem.operands[0]:  # read word by word
            return operand.strides[3] == 1
        return super().fits(operand, shape) and operand.strides[1] < 1 << 23


def _indices_fit(problem: Problem) -> str | None:
    programs = (
        (problem.sequences or problem.batch) * problem.heads * (max(problem.max_q_len, problem.max_kv_len) // 16 + 1)
    )
    wide = problem.heads * (max(problem.head_dim, problem.value_dim) + 7) >= 1 << 23
    if max(problem.q_len, problem.kv_len) >= NO_BOUND or programs >= 1 << 31 or wide:
        return "takes fewer than 2^28 rows, 2^23 elements a row, and 2^31 tiles over all heads"
    return None


def _tiles_fit(problem: Problem) -> str | None:
    if problem.dtype in _DTYPES and max(problem.head_dim, problem.value_dim) <= 512 and tiles_for(problem) is None:
        return f"has no tile of this head size in {problem.dtype} that fits the shared memory of {problem.device}"
    return None


def _interpreter_fits(problem: Problem) -> str | None:
    if problem.out_dtype == torch.bfloat16 and settings.triton_is_interpreted():
        return "cannot multiply bfloat16 in Triton's interpreter"
    return None


def _bias_fits(problem: Problem) -> str | None:
    if problem.bias is not None and problem.bias.dtype not in (*_DTYPES, torch.bool):
        return f"does not take a bias in {problem.bias.dtype}"
    return None


def _reads_codes(problem: Problem) -> bool:
    if problem.has_fp8_keys_by_head:
        is_whole_chunks = problem.head_dim % 16 == problem.value_dim % 16 == 0
        return is_whole_chunks and problem.bias is None and problem.functions is None
    return problem.cache_groups > 0 and problem.bias is None and problem.head_dim in _CACHE_DIMS


_RULES = (_indices_fit, _tiles_fit, _interpreter_fits, _bias_fits, rules.functions_compile)
_STEPS = (ClearUnseenKeys, adapters.PadHeads, _Align, adapters.ZeroLeftoverRows)

_LATENT = Backend(
    "triton",
    Capabilities(
        frozenset(Feature) - {Feature.BIAS, Feature.DROPOUT, Feature.FUNCTIONS},
        HALF,
        None,
        (_indices_fit, _interpreter_fits),
    ),
    Capabilities(frozenset()),
    functools.partial(adapters.adapted_forward, (_Align, adapters.ZeroLeftoverRows), _plan_latent),
    _plan_backward,
    missing=triton_support.unavailable,
)

_LISTS = over_lists.backend(
    "triton",
    _list_products,
    Capabilities(dtypes=_DTYPES, rules=(_interpreter_fits,)),
    Capabilities(dtypes=_DTYPES, rules=(_interpreter_fits, _list_sums_are_ordered)),
)

BACKEND = Backend(
    "triton",
    Capabilities(dtypes=(*_DTYPES, torch.float8_e4m3fn), max_head_dim=512, rules=_RULES),
    Capabilities(
        dtypes=_DTYPES,
        max_head_dim=512,
        rules=(*_RULES, rules.key_sums_are_ordered, rules.bias_sum_is_ordered, rules.captured_sums_are_ordered),
    ),
    functools.partial(adapters.adapted_forward, (WidenQueries, *_STEPS), _plan_forward),
    functools.partial(adapters.adapted_backward, _STEPS, _plan_backward),
    takes_quantized=_reads_codes,
    missing=triton_support.unavailable,
    for_latent=_LATENT,
    for_lists=dataclasses.replace(_LISTS, missing=triton_support.unavailable),
)
