"""The public attention functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import validate
from .._attention.call import Saved
from .._attention.mask import Mask, row_keys
from .._attention.modifiers import Modifiers
from .._attention.routes import AUTOMATIC, attend, backward_alone, inquiries, make_options
from .._runtime.dispatch import Explanation
from ._lowering import lower
from .attn_bias import AttentionBias
from .common import AttentionBwOpBase, AttentionFwOpBase, AttentionOp

AnyBias = Tensor | AttentionBias | None


def _backend_of(op: Any, base: type) -> str:
    if op is None:
        return ""
    if not (isinstance(op, type) and issubclass(op, base)):
        raise TypeError(f"op: expected None or a subclass of {base.__name__}, got {op!r}")
    return op._BACKEND  # type: ignore[attr-defined]


def backends_of(op: Any) -> tuple[str, str]:
    if op is None:
        return AUTOMATIC
    if not isinstance(op, (tuple, list)) or len(op) != 2:
        raise TypeError(f"op must be a pair (forward operator or None, backward operator or None), got {op!r}")
    return _backend_of(op[0], AttentionFwOpBase), _backend_of(op[1], AttentionBwOpBase)


def _refuse_dropout(p: float, function: str) -> None:
    if p != 0:
        raise NotImplementedError(
            f"p must be 0 in {function}, which keeps no dropout pattern; use memory_efficient_attention"
        )


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Computes `dropout(softmax(scale * query @ key.T + attn_bias)) @ value` in memory linear in the length.

    Args:
        query: `[B, Mq, K]`, `[B, Mq, H, K]` or `[B, Mq, G, H, K]`, with any strides.
        key: Laid out as `query`, with length `Mk`. In four dimensions it may have a divisor of `H` heads.
        value: Laid out as `key`, with any last size `Kv`.
        attn_bias: A mask from `fusedops.fmha.attn_bias`, or a tensor that broadcasts to
            `[B, (G,) (H,) Mq, Mk]`: added to the scores or, if boolean, true where a key is visible.
        p: The probability of dropping a weight. It applies in evaluation too.
        scale: Defaults to `K ** -0.5`.
        op: A pair of operator classes that fixes the forward and backward backends.
        output_dtype: Defaults to the dtype of `query`.
        softcap: Turns each scaled score `s` into `softcap * tanh(s / softcap)`, before any bias.
        alibi_slopes: `[H]`, or `[B, H]` with a row for each sequence. Adds `-slope * |i + Mk - Mq - j|`.
        sinks: `[H]`: a logit for each head that joins only the softmax's denominator. It gets a gradient.

    Returns:
        A contiguous tensor shaped like `query`, with last size `Kv`. A query that sees no key gives zeros.
    """
    call = lower(query, key, value, attn_bias, Modifiers.from_keywords(softcap, alibi_slopes, sinks))
    return attend(call, make_options(call, p, scale, output_dtype, backends_of(op)))[0]


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`memory_efficient_attention` without autograd."""
    with torch.no_grad():
        call = lower(query, key, value, attn_bias, Modifiers.from_keywords(softcap, alibi_slopes, sinks))
        return attend(call, make_options(call, p, scale, output_dtype, backends_of((op, None))))[0]


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp that `memory_efficient_attention_backward` takes, without autograd."""
    _refuse_dropout(p, "memory_efficient_attention_forward_requires_grad")
    with torch.no_grad():
        call = lower(query, key, value, attn_bias, Modifiers.from_keywords(softcap, alibi_slopes, sinks))
        return attend(call, make_options(call, p, scale, output_dtype, backends_of((op, None)), needs_lse=True))[:2]


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | type[AttentionFwOpBase] | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attention over some of the keys, as `(out, lse)` for `merge_attentions`. Both are differentiable.

    `lse` is float32 (float64 for float64 inputs) of shape `[B, (G,) H, Mq]`, and -inf where a query sees no key.
    """
    _refuse_dropout(p, "memory_efficient_attention_partial")
    pair = op if isinstance(op, (tuple, list)) else (op, None)
    ops = backends_of(pair)
    if output_dtype is None and pair[0] is not None:
        output_dtype = pair[0]._PARTIAL_DTYPE
    call = lower(query, key, value, attn_bias, Modifiers.from_keywords(softcap, alibi_slopes, sinks))
    return attend(call, make_options(call, p, scale, output_dtype, ops, needs_lse=True))[:2]


def _canonical_lse(lse: Tensor, q: Tensor, mask: Mask) -> Tensor:
    """It also takes the padded forms that other libraries' forward passes return."""
    heads, q_len, seqs = tuple(q.shape[2:-1]) or (1,), q.shape[1], mask.seqs
    lse = lse.to(torch.float64 if q.dtype == torch.float64 else torch.float32)
    if lse.shape[:-1] == (q.shape[0], *heads) and lse.shape[-1] >= q_len:
        return lse if lse.shape[-1] == q_len else lse[..., :q_len]
    if seqs is not None and lse.shape[:-1] == (seqs.size, *heads) and lse.shape[-1] >= seqs.packing.max_q_len:
        rows = row_keys(seqs, mask.band, torch.arange(q_len, device=q.device))
        return lse[rows.sequence, ..., rows.position].movedim(0, -1)[None]
    raise ValueError(f"lse must have shape {[q.shape[0], *heads, q_len]}, got {list(lse.shape)}")


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: type[AttentionBwOpBase] | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `query`, `key` and `value`, given that of the output.

    `output` and `lse` are used as given. Passing those of a merged result gives one part's share of the gradients.
    """
    _refuse_dropout(p, "memory_efficient_attention_backward")
    with torch.no_grad():
        call = lower(query, key, value, attn_bias, Modifiers.from_keywords(softcap, alibi_slopes, sinks))
        options = make_options(call, p, scale, None, backends_of((None, op)))
        validate.check_backward(call, options, grad=grad, output=output, lse=lse)
        grads = backward_alone(Saved(call, output, _canonical_lse(lse, call.q, call.mask), grad), options)
    return grads.q, grads.k, grads.v


def explain(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: AnyBias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Explanation:
    """Which backends `memory_efficient_attention` would use for these arguments, and why not the others."""
    call = lower(query, key, value, attn_bias, Modifiers.from_keywords(softcap, alibi_slopes, sinks))
    return inquiries.explain(call, make_options(call, p, scale, output_dtype, backends_of(op)))
