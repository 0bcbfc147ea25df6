"""The `cudnn` backend: cuDNN's fused attention, through PyTorch's operator."""

from __future__ import annotations

import functools

import torch

from ...._runtime import torch_private
from ...._runtime.pytorch_kernels import unreplaced
from ... import adapters
from ...adapters import compact
from ...call import HALF, Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...mask import FULL
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from ...strides import Operand
from .. import rules
from .bias import GuardBias


class _AlignInOrder(adapters.Align):
    """The output takes the query's order of dimensions, and PyTorch's cache of backward plans relies on that."""

    def fits(self, operand: Operand, shape: tuple[int, ...]) -> bool:
        strides = [stride for stride, size in zip(operand.strides, shape, strict=True) if size > 1]
        return super().fits(operand, shape) and strides == sorted(strides, reverse=True)


STEPS = (adapters.TrimUnseenKeys, adapters.PadHeads, _AlignInOrder)


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    attention = unreplaced(torch_private.cudnn_attention)

    def run(call: Call) -> Outputs:
        q, k, v = (x.transpose(1, 2) for x in call.operands)
        out, lse, _, _, _, _, seed, offset, _ = attention(
            q, k, v, call.modifiers.bias, problem.needs_lse, problem.dropout, problem.band != FULL, scale=problem.scale
        )
        state = torch.cat([seed.view(1), offset.view(1)]) if problem.dropout else None
        return Outputs(out.transpose(1, 2).contiguous(), lse.view(lse.shape[:3]) if problem.needs_lse else None, state)

    return Kernel(run)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    attention = unreplaced(torch_private.cudnn_attention_backward)

    def run(saved: Saved) -> Grads:
        tensors = (x.transpose(1, 2) for x in (compact(saved.d_out), *saved.call.operands, compact(saved.out)))
        seed, offset = saved.seed if problem.dropout else saved.lse.new_empty(2, dtype=torch.int64)
        grads = attention(
            *tensors, compact(saved.lse).unsqueeze(-1), seed, offset.clone(), saved.call.modifiers.bias, None, None,
            problem.q_len, problem.kv_len, problem.dropout, problem.band != FULL, scale=problem.scale,
        )  # fmt: skip
        return Grads(*(grad.transpose(1, 2) for grad in grads))

    return Kernel(run)


def _version_fits(problem: Problem) -> str | None:
    version = problem.device.cudnn
    if version < 91000:
        return f"needs cuDNN 9.10 or later, found {version or 'none'}"
    if problem.dropout and 91100 <= version < 91400:
        return "has faulty dropout in cuDNN 9.11 to 9.13"
    return None


def _lengths_fit(problem: Problem) -> str | None:
    return "is unsafe with a single query or key" if 1 in (problem.q_len, problem.kv_len) else None


def _dropout_fits(problem: Problem) -> str | None:
    return "takes dropout only in multiples of 1/16" if problem.dropout * 16 % 1 else None


def _key_count_fits_backward(problem: Problem) -> str | None:
    # The trigger is a row whose LSE is below -88, which cannot be seen from the host.
    seen = len(problem.band.keys(range(problem.q_len), problem.q_len, problem.kv_len))
    return "can give NaN gradients when the keys are 64 past a multiple of 128" if seen % 128 == 64 else None


_FEATURES = frozenset({Feature.CAUSAL, Feature.BIAS, Feature.DROPOUT, Feature.VALUE_DIM})
_RULES = (rules.grid_fits, rules.bias_dtype_matches, _version_fits, _lengths_fit, _dropout_fits)

BACKEND = Backend(
    "cudnn",
    Capabilities(_FEATURES, HALF, 128, _RULES),
    Capabilities(_FEATURES, HALF, 128, (*_RULES, _key_count_fits_backward)),
    functools.partial(adapters.adapted_forward, (*STEPS, GuardBias), _plan_forward),
    functools.partial(
        adapters.adapted_backward,
        (*STEPS, adapters.RepeatForGradientPerHead, adapters.LSEGradient, GuardBias),
        _plan_backward,
    ),
    archs=(80, 121),
)
