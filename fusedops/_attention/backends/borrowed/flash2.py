"""The `flash2` backend: PyTorch's copy of FlashAttention-2."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ...._runtime import torch_private
from ...._runtime.device import Device
from ...._runtime.pytorch_kernels import foreign_replacement, unreplaced
from ... import adapters
from ...adapters import compact
from ...call import HALF, Backward, Call, Forward, Grads, Kernel, Outputs, Saved
from ...mask import FULL
from ...plans.capabilities import Backend, Capabilities, Feature
from ...problem import Problem
from .. import rules

STEPS = (adapters.TrimUnseenKeys, adapters.PadHeads, adapters.Align, adapters.ZeroLeftoverRows)
BACKWARD_STEPS = (*STEPS, adapters.RepeatForGradientPerHead, adapters.LSEGradient)


def _band_arguments(problem: Problem) -> dict[str, float | int | None]:
    """The kernel always aligns a band at the bottom right."""
    left, right, bottom_right = problem.band
    if problem.packing is None and right is not None and not bottom_right:
        right += problem.q_len - problem.kv_len
    return {"scale": problem.scale, "window_size_left": left, "window_size_right": right}


def window(problem: Problem) -> tuple[int, int]:
    """As the packages take it, with -1 for no bound."""
    left, right = (_band_arguments(problem)[f"window_size_{side}"] for side in ("left", "right"))
    return -1 if left is None else int(left), -1 if right is None else int(right)


def canonical_lse(problem: Problem, lse: Tensor) -> Tensor | None:
    """The kernel marks both an empty row and a NaN one with +inf."""
    marked = -torch.inf if problem.may_have_empty_rows else torch.nan
    return lse.nan_to_num_(torch.nan, marked, -torch.inf) if problem.needs_lse else None


def own_lse(problem: Problem, lse: Tensor) -> Tensor:
    return compact(lse.nan_to_num(torch.nan, torch.inf, torch.inf) if problem.may_have_empty_rows else lse)


def lengths(problem: Problem) -> tuple[int, int]:
    # With one query in the longest sequence, the kernel assumes one in every sequence.
    ragged = problem.packing is not None and problem.sequences != problem.q_len
    return max(problem.max_q_len, 2 if ragged else 1), max(problem.max_kv_len, 1)


def _plan_forward(problem: Problem) -> Kernel[Forward]:
    band, longest = _band_arguments(problem), lengths(problem)
    attention = unreplaced(torch_private.flash_attention)

    def run(call: Call) -> Outputs:
        q, k, v = call.operands
        if (seqs := call.mask.seqs) is None:
            out, lse, state, *_ = attention(q, k, v, None, None, *longest, problem.dropout, False, False, **band)
        else:
            out, lse, state, *_ = attention(
                q[0],
                k[0],
                v[0],
                seqs.q_start,
                seqs.kv_start,
                *longest,
                problem.dropout,
                False,
                False,
                seqused_k=seqs.kv_len,
                **band,
            )
            out, lse = out[None], lse[None]
        state = state.view(torch.int64) if problem.dropout else None
        return Outputs(out.contiguous(), canonical_lse(problem, lse), state)

    return Kernel(run)


def _plan_backward(problem: Problem) -> Kernel[Backward]:
    band, longest = _band_arguments(problem), lengths(problem)
    attention = unreplaced(torch_private.flash_attention_backward)

    def run(saved: Saved) -> Grads:
        lse = own_lse(problem, saved.lse)
        tensors = [compact(saved.d_out), *saved.call.operands, compact(saved.out), lse]
        state = saved.seed.view(torch.uint64) if problem.dropout else lse.new_empty(2, dtype=torch.uint64)
        if (seqs := saved.call.mask.seqs) is None:
            return Grads(*attention(*tensors, None, None, *longest, problem.dropout, False, state, state, **band))
        grads = attention(
            *(x[0] for x in tensors),
            seqs.q_start,
            seqs.kv_start,
            *longest,
            problem.dropout,
            False,
            state,
            state,
            **band,
        )
        return Grads(*(grad[None] for grad in grads))

    return Kernel(run)


def _band_fits(problem: Problem) -> str | None:
    # The kernel takes a right bound of the key length or more for none, and the reverse.
    right = _band_arguments(problem)["window_size_right"]
    if (
        problem.band != FULL
        and problem.max_q_len > problem.max_kv_len
        and (right is None or right >= problem.max_kv_len)
    ):
        return "misplaces this band, with so many more queries than keys"
    return None


def _replacement_fits(problem: Problem) -> str | None:
    """`activate_flash_attention_impl` puts other kernels behind PyTorch's operators."""
    if (replacement := foreign_replacement()) and (problem.dropout or problem.packing is not None):
        return f"is replaced by {replacement}, which has no dropout and may read past a packed sequence's end"
    return None


def _replacement_fits_backward(problem: Problem) -> str | None:
    if (replacement := foreign_replacement()) and problem.band != FULL:
        return f"is replaced by {replacement}, whose backward may refuse a window"
    return None


def _missing(device: Device) -> str | None:
    lacks_it = torch.cuda.is_available() and not torch.backends.cuda.is_flash_attention_available()
    return "is not part of this build of PyTorch" if lacks_it else None


def _shared_memory_fits(problem: Problem) -> str | None:
    small = problem.device.arch not in (80, 90, 100, 103)
    if small and problem.head_dim > 192 and (problem.head_dim <= 224 or problem.dropout):
        return f"cannot train with head size {problem.head_dim} on {problem.device}"
    return None


_BANDS = {Feature.CAUSAL, Feature.BOTTOM_RIGHT, Feature.WINDOW}
RULES = (rules.grid_fits, rules.hides_no_packed_keys, _band_fits)
BACKWARD_RULES = (*RULES, rules.accumulator_fits, _shared_memory_fits)

BACKEND = Backend(
    "flash2",
    Capabilities(
        frozenset({*_BANDS, Feature.PACKED, Feature.PADDED, Feature.GAPPY, Feature.DROPOUT}),
        HALF,
        256,
        (*RULES, _replacement_fits),
    ),
    Capabilities(
        frozenset({*_BANDS, Feature.PACKED, Feature.DROPOUT}),
        HALF,
        256,
        (*BACKWARD_RULES, _replacement_fits, _replacement_fits_backward),
    ),
    functools.partial(adapters.adapted_forward, STEPS, _plan_forward),
    functools.partial(adapters.adapted_backward, BACKWARD_STEPS, _plan_backward),
    archs=(80, 121),
    missing=_missing,
)
