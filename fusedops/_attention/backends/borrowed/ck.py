"""The `ck` backend: Composable Kernel, from a ROCm build of xFormers. It has never run on AMD hardware."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ...._runtime.device import Device
from ... import adapters
from ...adapters import compact
from ...call import HALF, Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...mask import PAGED, PAGED_GAPPY, Mask
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from ...strides import Operand
from .. import rules
from . import packages
from .bias import GuardBias

_FORWARD = "efficient_attention_forward_ck"
_PROVIDERS = ("xformers", "mslk")


def _missing(device: Device) -> str | None:
    if device.kind != "rocm":
        return f"needs an AMD GPU, not {device}"
    # From xFormers 0.0.36 on, `mslk` registers the operators.
    reasons = [
        packages.operator_is_missing("xformers", _FORWARD, name, f"a ROCm build of {name}") for name in _PROVIDERS
    ]
    return reasons[0] if all(reasons) else None


def _band_arguments(problem: Problem) -> dict[str, Any]:
    left, right, bottom_right = problem.band
    return {
        "custom_mask_type": 0 if right is None else 2 if bottom_right else 1,
        "scale": problem.scale,
        "window_size": None if left is None else left + 1,
        "dropout_p": problem.dropout,
    }


def _sequence_arguments(problem: Problem, mask: Mask) -> dict[str, Any]:
    if (seqs := mask.seqs) is None:
        return dict.fromkeys(("seqstart_q", "seqstart_k", "max_seqlen_q", "seqlen_k"))
    starts, counts = seqs.kv_start, seqs.kv_len
    if seqs.packing.layout == PAGED_GAPPY:  # selected by one start fewer
        starts, counts = seqs.key_spans()
    elif seqs.packing.layout == PAGED:
        starts = torch.arange(problem.sequences + 1, dtype=torch.int32, device=starts.device) * problem.max_kv_len
    elif len(starts) == problem.sequences:
        starts = torch.cat([starts, starts.new_full((1,), problem.kv_len)])
    return {"seqstart_q": seqs.q_start, "seqstart_k": starts, "max_seqlen_q": problem.max_q_len, "seqlen_k": counts}


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    attention = functools.partial(
        getattr(torch.ops.xformers, _FORWARD),
        compute_logsumexp=problem.needs_lse,
        page_size=problem.packing.page_size or None if problem.packing else None,
        **_band_arguments(problem),
    )

    def run(call: Call) -> Outputs:
        table = None if call.mask.seqs is None else call.mask.seqs.page_table
        sequences = _sequence_arguments(problem, call.mask)
        with torch.cuda.device_of(call.q):  # the operators launch on the current device
            out, lse, *state = attention(*call.operands, call.modifiers.bias, block_tables=table, **sequences)
        lse = lse.nan_to_num_(torch.nan, -torch.inf, -torch.inf) if problem.needs_lse else None
        return Outputs(out, lse, torch.tensor(state, device="cpu") if problem.dropout else None)

    return Kernel(run)


def _without_broadcast(bias: Tensor) -> Tensor:
    """The operator gives the gradient the strides of the bias, so a broadcast one would overwrite itself."""
    if all(bias.stride()):
        return bias
    keys = bias.shape[3]
    return bias.new_empty(*bias.shape[:3], keys + -keys % 16)[..., :keys].copy_(bias)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    learned = problem.bias is not None and problem.bias.needs_gradient
    attention = functools.partial(
        torch.ops.xformers.efficient_attention_backward_ck,
        max_seqlen_k=problem.max_kv_len if problem.packing else None,
        **_band_arguments(problem),
    )

    def run(saved: Saved) -> Grads:
        seed, offset = saved.seed.tolist() if problem.dropout else (0, 0)
        call, bias = saved.call, saved.call.modifiers.bias
        if bias is not None:  # the operator makes a gradient only for a bias that requires one
            bias = (_without_broadcast(bias) if learned else bias).detach().requires_grad_(learned)
        results = {"logsumexp": compact(saved.lse), "output": compact(saved.out)}
        sequences = _sequence_arguments(problem, call.mask)
        with torch.cuda.device_of(call.q):
            dq, dk, dv, d_bias = attention(
                compact(saved.d_out), *call.operands, bias, rng_seed=seed, rng_offset=offset, **results, **sequences
            )
        return Grads(dq, dk, dv, d_bias if learned else None)

    return Kernel(run)


class _Contiguous(adapters.Align):
    """The backward needs dq to come out with the strides of q."""

    def fits(self, operand: Operand, shape: tuple[int, ...]) -> bool:
        return operand == Operand.contiguous(shape) and not self.problem.shared_gradients


def _band_fits(problem: Problem) -> str | None:
    left, right, _ = problem.band
    return "takes only causal windows" if right or (left is not None and right is None) else None


def _state_fits(problem: Problem) -> str | None:
    return (
        "keeps its dropout state on the host, which compiled code cannot"
        if problem.dropout and problem.traced
        else None
    )


def _lse_fits(problem: Problem) -> str | None:
    return "has no trusted LSE for a paged cache" if problem.table_width and problem.needs_lse else None


def _rows_fit_backward(problem: Problem) -> str | None:
    return "has no known result for a row without keys" if problem.may_have_empty_rows else None


_SHARED = {Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW, Feature.PACKED}
_SHARED |= {Feature.BIAS, Feature.DROPOUT, Feature.VALUE_DIM}
_RULES = (rules.grid_fits, rules.bias_dtype_matches, rules.hides_no_packed_keys, _band_fits, _state_fits)
_STEPS = (adapters.TrimUnseenKeys, adapters.PadHeads)

BACKEND = Backend(
    "ck",
    Capabilities(frozenset({*_SHARED, Feature.PADDED, Feature.GAPPY, Feature.PAGED}), HALF, 256, (*_RULES, _lse_fits)),
    # Its bfloat16 backward is known to be inaccurate.
    Capabilities(frozenset({*_SHARED, Feature.BIAS_GRADIENT}), (torch.float16,), 256, (*_RULES, _rows_fit_backward)),
    functools.partial(
        adapters.adapted_forward,
        (*_STEPS, adapters.Align, adapters.ZeroLeftoverRows, GuardBias),
        _plan_forward,
    ),
    functools.partial(
        adapters.adapted_backward,
        (
            *_STEPS,
            _Contiguous,
            adapters.ZeroLeftoverRows,
            adapters.RepeatForGradientPerHead,
            adapters.LSEGradient,
            GuardBias,
        ),
        _plan_backward,
    ),
    missing=_missing,
)
