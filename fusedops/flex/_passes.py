"""The two passes of flexible attention, as calls of the engine. Tensors are `[batch, heads, length, dim]`."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._attention.backends.pytorch import flex as plain
from .._attention.call import BACKWARD, Call, Options, Saved
from .._attention.functions.records import Functions
from .._attention.mask import NO_MASK
from .._attention.modifiers import NO_MODIFIERS, Modifiers
from .._attention.plans.buckets import Resizable
from .._attention.plans.planning import plan_for
from .._attention.plans.views import HEADS_FIRST


class Results(NamedTuple):
    out: Tensor
    lse: Tensor
    peaks: Tensor
    """Empty without a score function."""


def heads_come_first(query: Tensor) -> bool:
    """In memory, before the length."""
    return query.stride(1) >= query.stride(2)


def new_like(x: Tensor, dim: int, heads_first: bool) -> Tensor:
    batch, heads, length, _ = x.shape
    if heads_first:
        return x.new_empty(batch, heads, length, dim)
    return x.new_empty_strided((batch, heads, length, dim), (length * heads * dim, dim, heads * dim, 1))


def new_results(query: Tensor, value: Tensor, heads_first: bool, has_score_function: bool) -> Results:
    lse = query.new_empty(query.shape[:3], dtype=torch.promote_types(query.dtype, torch.float32))
    peaks = lse.new_empty((2, *lse.shape) if has_score_function else 0)
    return Results(new_like(query, value.shape[3], heads_first), lse, peaks)


def _laid_out(out: Tensor, functions: Functions) -> Tensor:
    """From the engine's order of dimensions. Our own kernels leave nothing to copy."""
    return out.transpose(1, 2).contiguous() if functions.signature.heads_first else out.contiguous().transpose(1, 2)


def call_of(query: Tensor, key: Tensor, value: Tensor, functions: Functions) -> Call:
    """Without any function or block, every backend can serve it."""
    is_plain = functions.score is None and functions.blocks is None
    return Call(query, key, value, NO_MASK, NO_MODIFIERS if is_plain else Modifiers(functions=functions))


def forward(query: Tensor, key: Tensor, value: Tensor, functions: Functions, options: Options) -> Results:
    call = call_of(query, key, value, functions)
    run = plan_for(call, options, HEADS_FIRST).forward.run
    out, lse, peaks = run(call if type(run) is Resizable else HEADS_FIRST.inputs(call))
    assert lse is not None
    out = _laid_out(out, functions)
    if functions.score is None:
        return Results(out, lse, lse.new_empty(0))
    return Results(out, lse, lse.new_zeros(2, *lse.shape) if peaks is None else peaks)


def backward(
    operands: tuple[Tensor, Tensor, Tensor],
    functions: Functions,
    options: Options,
    results: Results,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> list[Tensor]:
    """The gradients of q, k and v, and then those of the learned tensors."""
    score = functions.score and functions.score.with_gradients()
    call = HEADS_FIRST.inputs(call_of(*operands, functions._replace(score=score)))
    peaks = None if score is None else results.peaks
    saved = Saved(call, results.out.transpose(1, 2), results.lse, d_out.transpose(1, 2), d_lse, peaks)
    grads = plan_for(call, options._replace(passes=BACKWARD)).backward(saved)
    learned = (
        [] if score is None else [x.to(like.dtype) for x, like in zip(score.gradients, score.learned, strict=True)]
    )
    return [*(grad.transpose(1, 2) for grad in grads[:3]), *learned]


def differentiable(query: Tensor, key: Tensor, value: Tensor, functions: Functions, scale: float | None) -> Results:
    """In plain operations, which any transform can follow. Their backward pass keeps every score."""
    call = HEADS_FIRST.inputs(Call(query, key, value, NO_MASK, Modifiers(functions=functions)))
    out, lse, peaks = plain.attend(call, max(query.shape[3], 1) ** -0.5 if scale is None else scale)
    return Results(_laid_out(out, functions), lse, peaks)


def differentiable_backward(
    operands: tuple[Tensor, Tensor, Tensor],
    functions: Functions,
    scale: float | None,
    d_out: Tensor,
    d_lse: Tensor | None,
) -> list[Tensor]:
    """As `backward`, for when that is itself differentiated or batched."""
    score = functions.score

    def results(query: Tensor, key: Tensor, value: Tensor, *learned: Tensor) -> tuple[Tensor, Tensor]:
        own = functions._replace(score=score and score.with_learned(learned))
        return differentiable(query, key, value, own, scale)[:2]

    (_, lse), pull_back, *_ = torch.func.vjp(results, *operands, *(() if score is None else score.learned))
    return list(pull_back((d_out, torch.zeros_like(lse) if d_lse is None else d_lse)))
