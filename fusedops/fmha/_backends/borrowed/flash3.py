"""The `flash3` backend: FlashAttention-3, through `torch.ops.flash_attn_3`.

Builds leave out features at will, so this uses only those that every known one has. It takes only dense
batches, because the kernel reads V past the end of a sequence, and lets a NaN there through.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ... import _adapters as adapters
from ..._adapters import compact
from ..._capabilities import HALF, Backend, Capabilities, Feature
from ..._mask import Mask
from ..._problem import Backward, Forward, Grads, Outputs, Problem, Saved
from .. import rules
from . import flash2, packages


def _arguments(problem: Problem) -> dict[str, Any]:
    left, right = flash2.window(problem)
    return {"softmax_scale": problem.scale, "window_size_left": left, "window_size_right": right}


def _plan_forward(problem: Problem) -> Forward:
    attention = functools.partial(torch.ops.flash_attn_3.fwd, num_splits=1, **_arguments(problem))

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
        out, lse, *_ = attention(q, k, v)
        return out.contiguous(), flash2.canonical_lse(problem, lse), ()

    return run


def _plan_backward(problem: Problem) -> Backward:
    attention = functools.partial(torch.ops.flash_attn_3.bwd, **_arguments(problem))

    def run(saved: Saved) -> Grads:
        grads = [x.new_empty(x.shape) for x in saved[:3]]
        attention(compact(saved.d_out), *saved[:3], compact(saved.out), compact(saved.lse), *grads)
        return Grads(*grads)

    return run


_FEATURES = frozenset({Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW})

BACKEND = Backend(
    "flash3",
    Capabilities(_FEATURES, HALF, 256, flash2.RULES),
    Capabilities(_FEATURES, HALF, 256, (*flash2.RULES, rules.accumulator_fits)),
    functools.partial(adapters.adapted_forward, flash2.STEPS, _plan_forward),
    functools.partial(adapters.adapted_backward, flash2.BACKWARD_STEPS, _plan_backward),
    archs=(90, 90),
    missing=lambda _: packages.operator_is_missing(
        "flash_attn_3", "fwd", "flash_attn_3._C", "the flash_attn_3 package"
    ),
)
