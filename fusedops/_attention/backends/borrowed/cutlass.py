"""The `cutlass` backend: PyTorch's memory-efficient attention, which also takes float32 and old cards."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ...._runtime import torch_private
from ...._runtime.pytorch_kernels import unreplaced
from ... import adapters
from ...adapters import compact
from ...call import HALF, Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...mask import FULL, Mask, row_keys
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from .. import rules
from .bias import GuardBias

_STEPS = (adapters.TrimUnseenKeys, adapters.PadHeads, adapters.RepeatKVHeads, adapters.Align)
_LSE_ROWS = 32


def _mask_type(problem: Problem) -> int:
    if problem.band == FULL or (problem.band.bottom_right and problem.band.left is None and problem.max_q_len == 1):
        return 0
    return 2 if problem.band.bottom_right else 1


def _window(problem: Problem) -> int | None:
    return None if problem.band.left is None else problem.band.left + 1


def _sequence_arguments(problem: Problem, mask: Mask) -> tuple[Any, ...]:
    starts = (None, None) if mask.seqs is None else (mask.seqs.q_start, mask.seqs.kv_start)
    return *starts, problem.max_q_len, problem.max_kv_len


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    attention = unreplaced(torch_private.efficient_attention)

    def run(call: Call) -> Outputs:
        mask = call.mask
        # The LSE is always requested: without it, a tile of one row takes a faulty shortcut.
        out, lse, seed, offset, *_ = attention(
            *call.operands, call.modifiers.bias, *_sequence_arguments(problem, mask),
            problem.dropout, _mask_type(problem), True,
            scale=problem.scale, seqlen_k=None if mask.seqs is None else mask.seqs.kv_len, window_size=_window(problem),
        )  # fmt: skip
        if mask.seqs is None:
            lse = lse[..., : problem.q_len]
        else:
            rows = row_keys(mask.seqs, problem.band, torch.arange(problem.q_len, device=out.device))
            empty = rows.first >= rows.end
            out.masked_fill_(empty[:, None, None], 0)
            lse = (
                lse[rows.sequence, :, rows.position.clamp_max(lse.shape[2] - 1)]
                .masked_fill_(empty[:, None], -torch.inf)
                .T[None]
            )
        return Outputs(out, lse, torch.stack([seed, offset]) if problem.dropout else None)

    return Kernel(run)


def _padded_lse(problem: Problem, saved: Saved) -> Tensor:
    """`[sequences, heads, longest]`, padded with +inf to whole tiles."""
    width = problem.max_q_len + -problem.max_q_len % _LSE_ROWS
    lse = saved.lse.nan_to_num(torch.nan, torch.inf, torch.inf)
    if (seqs := saved.call.mask.seqs) is None:
        return torch.nn.functional.pad(lse, (0, width - problem.q_len), value=torch.inf).contiguous()
    rows = seqs.q_start[:-1, None] + torch.arange(width, device=lse.device)
    padded = lse[0, :, rows.clamp_max(problem.q_len - 1)].masked_fill_(rows >= seqs.q_start[1:, None], torch.inf)
    return padded.transpose(0, 1).contiguous()


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    attention = unreplaced(torch_private.efficient_attention_backward)
    bias_gradient = problem.bias is not None and problem.bias.needs_gradient

    def run(saved: Saved) -> Grads:
        seed, offset = saved.seed if problem.dropout else torch.zeros(2, dtype=torch.int64, device="cpu")
        dq, dk, dv, d_bias = attention(
            compact(saved.d_out), *saved.call.operands, saved.call.modifiers.bias, compact(saved.out),
            *_sequence_arguments(problem, saved.call.mask), _padded_lse(problem, saved),
            problem.dropout, seed, offset, _mask_type(problem), bias_gradient,
            scale=problem.scale, num_splits_key=1 if problem.deterministic else None, window_size=_window(problem),
        )  # fmt: skip
        if (seqs := saved.call.mask.seqs) is not None and problem.may_have_empty_rows:
            # The kernel leaves a sequence unwritten if it has no queries or no keys.
            for grads, own, other in (((dq,), seqs.q_start, seqs.kv_start), ((dk, dv), seqs.kv_start, seqs.q_start)):
                sequence = torch.searchsorted(
                    own[1:-1], torch.arange(grads[0].shape[1], device=dq.device, dtype=own.dtype), right=True
                )
                for grad in grads:
                    grad.masked_fill_((other.diff() == 0)[sequence, None, None], 0)
        return Grads(dq, dk, dv, d_bias if bias_gradient else None)

    return Kernel(run)


def _band_fits(problem: Problem) -> str | None:
    band = problem.band
    if band != FULL and band.right != 0:
        return "takes a window only together with a causal mask"
    unsure = problem.uses_cache and problem.max_q_len > 1
    if band.bottom_right and (unsure or (problem.packing is None and problem.q_len > problem.kv_len)):
        return "aligns at the bottom right only if it is sure of as many keys as queries"
    return None


def _window_fits_backward(problem: Problem) -> str | None:
    return (
        "has no backward for a window aligned at the bottom right"
        if problem.band.bottom_right and _window(problem)
        else None
    )


def _offsets_fit(problem: Problem) -> str | None:
    scores = problem.q_len * (problem.kv_len + 16)
    if (problem.bias is not None and scores >= 1 << 31) or (
        problem.dropout and problem.batch * problem.heads * scores >= 1 << 31
    ):
        return "indexes the bias and the dropout pattern with 32 bits, and this call is too large"
    return None


def _dropout_fits(problem: Problem) -> str | None:
    if problem.dropout and problem.traced:
        return "keeps its dropout state on the host, which compiled code cannot carry"
    if problem.dropout and problem.packing is not None:
        return "takes dropout only in a dense batch"
    return None


def _dtype_fits(problem: Problem) -> str | None:
    return "takes bfloat16 only from sm80 on" if problem.dtype == torch.bfloat16 and problem.device.arch < 80 else None


_FEATURES = frozenset(
    {
        Feature.CAUSAL,
        Feature.BOTTOM_RIGHT,
        Feature.WINDOW,
        Feature.PACKED,
        Feature.PADDED,
        Feature.GAPPY,
        Feature.BIAS,
        Feature.BIAS_GRADIENT,
        Feature.DROPOUT,
        Feature.VALUE_DIM,
        Feature.DETERMINISM,
    }
)
_RULES = (
    rules.grid_fits,
    rules.hides_no_packed_keys,
    rules.bias_dtype_matches,
    _band_fits,
    _offsets_fit,
    _dropout_fits,
    _dtype_fits,
)

BACKEND = Backend(
    "cutlass",
    Capabilities(_FEATURES, (*HALF, torch.float32), 65536, _RULES),
    Capabilities(
        _FEATURES - {Feature.PADDED, Feature.GAPPY}, (*HALF, torch.float32), 65536, (*_RULES, _window_fits_backward)
    ),
    functools.partial(adapters.adapted_forward, (*_STEPS, GuardBias), _plan_forward),
    functools.partial(
        adapters.adapted_backward, (*_STEPS, adapters.LSEGradient, GuardBias, adapters.ZeroLeftoverRows), _plan_backward
    ),
    archs=(50, 121),
)
