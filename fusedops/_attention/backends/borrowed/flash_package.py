"""`flash2` from the `flash-attn` package, for softcap and deterministic mode, which PyTorch's copy lacks.

Its ALiBi is not used: under a causal mask it shifts each row's LSE.
"""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ...._runtime.device import Device
from ... import adapters
from ...adapters import compact
from ...call import Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...plans.capabilities import Feature
from ...problem import Problem
from . import flash2, packages

_MODULE = "flash_attn.flash_attn_interface"


def _missing(device: Device) -> str | None:
    if isinstance(found := packages.optional(_MODULE), str):
        return f"flash-attn {found}"
    # Since 2.7 the public functions take `window_size` and these its two halves.
    return None if hasattr(found, "_wrapped_flash_attn_forward") else "flash-attn is older than 2.7"


def _function(problem: Problem, direction: str, **options: Any) -> Any:
    left, right = flash2.window(problem)
    if problem.packing is not None:
        options["max_seqlen_q"], options["max_seqlen_k"] = flash2.lengths(problem)
    return functools.partial(
        getattr(packages.module(_MODULE), f"_flash_attn_{'varlen_' * (problem.packing is not None)}{direction}"),
        dropout_p=0.0,
        softmax_scale=problem.scale,
        causal=False,
        window_size_left=left,
        window_size_right=right,
        softcap=problem.modifiers.softcap,
        alibi_slopes=None,
        **options,
    )


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    attention = _function(problem, "forward", return_softmax=False)

    def run(call: Call) -> Outputs:
        q, k, v = call.operands
        if (seqs := call.mask.seqs) is None:
            out, lse, *_ = attention(q, k, v)
        else:
            out, lse = (x[None] for x in attention(q[0], k[0], v[0], seqs.q_start, seqs.kv_start)[:2])
        return Outputs(out.contiguous(), flash2.canonical_lse(problem, lse))

    return Kernel(run)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    attention = _function(problem, "backward", deterministic=problem.deterministic)

    def run(saved: Saved) -> Grads:
        dq, dk, dv = (x.new_empty(x.shape) for x in saved.call.operands)
        tensors = [
            compact(saved.d_out),
            *saved.call.operands,
            compact(saved.out),
            flash2.own_lse(problem, saved.lse),
            dq,
            dk,
            dv,
        ]
        if (seqs := saved.call.mask.seqs) is None:
            attention(*tensors)
        else:
            attention(*(x[0] for x in tensors), seqs.q_start, seqs.kv_start)
        return Grads(dq, dk, dv)

    return Kernel(run)


_FEATURES = flash2.BACKEND.backward.features - {Feature.DROPOUT} | {Feature.SOFTCAP, Feature.DETERMINISM}

BACKEND = dataclasses.replace(
    flash2.BACKEND,
    forward=dataclasses.replace(flash2.BACKEND.forward, features=_FEATURES, rules=flash2.RULES),
    backward=dataclasses.replace(flash2.BACKEND.backward, features=_FEATURES, rules=flash2.BACKWARD_RULES),
    plan_forward=functools.partial(adapters.adapted_forward, flash2.STEPS, _plan_forward),
    plan_backward=functools.partial(adapters.adapted_backward, flash2.BACKWARD_STEPS, _plan_backward),
    missing=_missing,
)
