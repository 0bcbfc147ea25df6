"""The `flash3` backend: FlashAttention-3, through `torch.ops.flash_attn_3`.

Builds leave out features at will, so this uses only those that every known one has. It takes no
cache, whose unused values the kernel would read.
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
    lengths = {"max_seqlen_q": problem.max_q_len, "max_seqlen_k": problem.max_kv_len} if problem.packing else {}
    return {"softmax_scale": problem.scale, "window_size_left": left, "window_size_right": right, **lengths}


def _plan_forward(problem: Problem) -> Forward:
    attention = functools.partial(torch.ops.flash_attn_3.fwd, num_splits=1, **_arguments(problem))

    def run(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Outputs:
        if (seqs := mask.seqs) is None:
            out, lse, *_ = attention(q, k, v)
        else:
            out, lse = (
                x[None] for x in attention(q[0], k[0], v[0], cu_seqlens_q=seqs.q_start, cu_seqlens_k=seqs.kv_start)[:2]
            )
        return out.contiguous(), flash2.canonical_lse(problem, lse), ()

    return run


def _plan_backward(problem: Problem) -> Backward:
    attention = functools.partial(torch.ops.flash_attn_3.bwd, **_arguments(problem))

    def run(saved: Saved) -> Grads:
        grads = [x.new_empty(x.shape) for x in saved[:3]]
        tensors = [compact(saved.d_out), *saved[:3], compact(saved.out), compact(saved.lse), *grads]
        if (seqs := saved.mask.seqs) is None:
            attention(*tensors)
        else:
            attention(*(x[0] for x in tensors), seqs.q_start, seqs.kv_start)
        return Grads(*grads)

    return run


_FEATURES = frozenset({Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.PACKED})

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
