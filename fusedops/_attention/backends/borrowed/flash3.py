"""The `flash3` backend: FlashAttention-3, through `torch.ops.flash_attn_3`.

Builds leave out features at will, so this uses only those that every known one has, and FP8 after a trial call.
It takes only dense batches, because the kernel reads V past a sequence's end, and lets a NaN there through.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...._runtime.device import Device
from ... import adapters
from ...adapters import compact
from ...call import HALF, Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from ...quantization.formats import FP8, scale_of_head
from .. import rules
from . import flash2, packages


def _arguments(problem: Problem) -> dict[str, Any]:
    left, right = flash2.window(problem)
    return {"softmax_scale": problem.scale, "window_size_left": left, "window_size_right": right}


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    attention = functools.partial(torch.ops.flash_attn_3.fwd, num_splits=1, **_arguments(problem))

    def run(call: Call) -> Outputs:
        scales = (scale_of_head(x, problem.batch, problem.kv_heads) for x in call.quantization or () if x is not None)
        out, lse, *_ = attention(
            *call.operands, **dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=False))
        )
        return Outputs(out.contiguous(), flash2.canonical_lse(problem, lse))

    return Kernel(run)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    attention = functools.partial(torch.ops.flash_attn_3.bwd, **_arguments(problem))

    def run(saved: Saved) -> Grads:
        dq, dk, dv = (x.new_empty(x.shape) for x in saved.call.operands)
        attention(compact(saved.d_out), *saved.call.operands, compact(saved.out), compact(saved.lse), dq, dk, dv)
        return Grads(dq, dk, dv)

    return Kernel(run)


def _missing(device: Device) -> str | None:
    return packages.operator_is_missing("flash_attn_3", "fwd", "flash_attn_3._C", "the flash_attn_3 package")


@functools.cache
def _build_has_fp8(device: Device, dim: int) -> bool:
    x = torch.zeros(1, 1, 1, dim, dtype=FP8, device=torch.device("cuda", device.ordinal))
    try:
        torch.ops.flash_attn_3.fwd(x, x, x, num_splits=1)
    except RuntimeError:
        return False
    return True


def _takes_fp8(problem: Problem) -> bool:
    """It has a scale for each batch entry and key head."""
    if problem.dtype != FP8 or not problem.forced or BACKEND.unavailable(problem.device):
        return False
    by_head = all(not each.by_row and each.heads in (1, problem.kv_heads) for each in problem.scales or ())
    sizes = problem.head_dim in (64, 128, 256)
    return by_head and sizes and _build_has_fp8(problem.device, problem.head_dim)


_FEATURES = frozenset({Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW})

BACKEND: Backend = Backend(
    "flash3",
    Capabilities(_FEATURES, (*HALF, FP8), 256, flash2.RULES),
    Capabilities(_FEATURES, HALF, 256, (*flash2.RULES, rules.accumulator_fits)),
    functools.partial(adapters.adapted_forward, flash2.STEPS, _plan_forward),
    functools.partial(adapters.adapted_backward, flash2.BACKWARD_STEPS, _plan_backward),
    archs=(90, 90),
    missing=_missing,
    takes_quantized=_takes_fp8,
)
