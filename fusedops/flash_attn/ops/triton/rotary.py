"""Rotary embedding, in either direction."""

from __future__ import annotations

import torch
from torch import Tensor

from ...._attention.cache.step import Places, Rotary
from ...._attention.offsets import as_indices, check_integers
from ...._attention.validate import check_at_least, check_rank
from ....layers import _backends

__all__ = ["apply_rotary"]


def _places(x: Tensor, cos: Tensor, seqlen_offsets: int | Tensor, cu_seqlens: Tensor | None) -> Places:
    sequences, starts = x.shape[0], None
    if cu_seqlens is not None:
        check_integers("cu_seqlens", cu_seqlens)
        sequences, starts = cu_seqlens.shape[0] - 1, as_indices(cu_seqlens, x.device)
        check_at_least("the number of sequences in cu_seqlens", sequences, 1)
    if isinstance(seqlen_offsets, Tensor):
        check_integers("seqlen_offsets", seqlen_offsets, entries=sequences)
        return Places(as_indices(seqlen_offsets, x.device), starts)
    check_at_least("seqlen_offsets", seqlen_offsets, 0)
    if starts is None and seqlen_offsets + x.shape[1] > cos.shape[0]:
        raise ValueError(f"cos has {cos.shape[0]} positions, but x reaches {seqlen_offsets + x.shape[1]}")
    return Places(seqlen_offsets, starts)


def _stored_in(x: Tensor, rotated: Tensor) -> Tensor:
    try:
        return x.copy_(rotated)
    except RuntimeError:
        # Autograd cannot follow a write to a leaf, or to one of `unbind`'s views. As in FlashAttention, the values
        # change all the same, and only the result has the gradient.
        x.data.copy_(rotated)
        return rotated


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb`, which `conjugate` turns backwards."""
    check_rank(4 if cu_seqlens is None else 3, x=x)
    if not x.is_floating_point():
        raise TypeError(f"x must have a floating-point dtype, got {x.dtype}")
    if inplace and any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True)):
        raise ValueError("x is expanded, so it cannot be rotated in place")
    rotary = Rotary(cos, sin, interleaved)
    rotary.check(("cos", "sin"), x)
    places = _places(x, cos, seqlen_offsets, cu_seqlens)
    tracked = torch.is_grad_enabled() and (x.requires_grad or cos.requires_grad or sin.requires_grad)
    tokens = x if cu_seqlens is None else x.unsqueeze(0)
    out = _backends.run("rotate", (x, cos, sin), tokens, rotary, places, conjugate, inplace and not tracked)
    out = out if cu_seqlens is None else out.squeeze(0)
    if not inplace:
        return out
    return _stored_in(x, out) if tracked else x
