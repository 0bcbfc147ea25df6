"""The `flash4` backend: FlashAttention-4, from the `flash-attn-4` package, as of 4.0.0b43.

Like `flash3` it takes only dense batches: a kernel that reads past a packed sequence's end lets a neighbour's NaN in.
"""

from __future__ import annotations

import functools
from typing import Any

from ...._runtime.device import Device
from ... import adapters
from ...adapters import compact
from ...call import HALF, Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from .. import rules
from . import flash2, packages

_MODULE = "flash_attn.cute.interface"


def _arguments(problem: Problem) -> dict[str, Any]:
    left, right = (None if bound < 0 else bound for bound in flash2.window(problem))
    return {"softmax_scale": problem.scale, "window_size_left": left, "window_size_right": right}


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    attention = packages.module(_MODULE)._flash_attn_fwd
    arguments = _arguments(problem) | {"return_lse": problem.needs_lse}

    def run(call: Call) -> Outputs:
        out, lse, *_ = attention(*(x.detach() for x in call.operands), **arguments)
        return Outputs(out.contiguous(), lse)

    return Kernel(run)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    attention = functools.partial(packages.module(_MODULE)._flash_attn_bwd, **_arguments(problem))

    def run(saved: Saved) -> Grads:
        tensors = (*saved.call.operands, compact(saved.out), compact(saved.d_out), compact(saved.lse))
        return Grads(*attention(*(x.detach() for x in tensors))[:3])

    return Kernel(run)


def _missing(device: Device) -> str | None:
    found = packages.optional(_MODULE)
    return f"needs the flash-attn-4 package, which {found}" if isinstance(found, str) else None


def _every_row_has_keys(problem: Problem) -> str | None:
    return "takes no band that leaves a query without keys" if problem.may_have_empty_rows else None


_FEATURES = frozenset({Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW})
_RULES = (*flash2.RULES, _every_row_has_keys)

BACKEND = Backend(
    "flash4",
    Capabilities(_FEATURES, HALF, 128, _RULES),
    Capabilities(_FEATURES, HALF, 128, (*_RULES, rules.accumulator_fits)),
    functools.partial(adapters.adapted_forward, flash2.STEPS, _plan_forward),
    functools.partial(adapters.adapted_backward, flash2.BACKWARD_STEPS, _plan_backward),
    archs=(90, 103),
    missing=_missing,
)
