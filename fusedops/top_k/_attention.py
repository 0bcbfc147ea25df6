"""Attention over a list of keys for each query."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._attention import routes, validate
from .._attention.mask import FULL, Band, KeyLists, Mask
from .._attention.modifiers import Modifiers
from ..fmha._lowering import lower
from ..fmha.attn_bias import AttentionBias


def key_lists(indices: Tensor, block_size: int) -> KeyLists:
    validate.check_types(indices=indices)
    validate.check_at_least("block_size", block_size, 1)
    if indices.ndim not in (3, 4):
        raise ValueError(
            f"indices must be [batch, queries, count] or [batch, queries, key heads, count], got {list(indices.shape)}"
        )
    return KeyLists(indices if indices.ndim == 4 else indices.unsqueeze(2), int(block_size))


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | int,
    indices: Tensor,
    *,
    block_size: int = 1,
    causal: bool = False,
    scale: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    attn_bias: AttentionBias | None = None,
) -> Any:
    """Each query attends to the keys in its list. Differentiable in `q`, `k`, `v` and `sinks`.

    Args:
        q: `[batch, queries, heads, size]`.
        k: `[batch, keys, key heads, size]`.
        v: `[batch, keys, key heads, value size]`, which may be a view of `k`. A number stands for so many first
            channels of `k`, and makes the backward pass faster than such a view does.
        indices: Integers `[batch, queries, count]` or `[batch, queries, key heads, count]`, in any order. Index `i`
            names `block_size` keys of the query's sequence, from `i * block_size` on. -1 is an empty place, a repeat
            counts once, and any other index out of range is an error.
        causal: Also hides the keys after a query. The last query is aligned with the last key.
        scale: Defaults to `size ** -0.5`.
        sinks: `[heads]`. Each joins its head's softmax as a key whose value is zero.
        return_lse: Also returns the log-sum-exp `[batch, heads, queries]`, which is -inf for a query without keys.
        attn_bias: A mask of `fusedops.fmha.attn_bias`, for packed documents, a window, or a padded or paged cache.
            If it is causal or has a window, its own alignment holds.
    """
    validate.check_rank(4, q=q, k=k)
    values_in_keys = isinstance(v, int)
    values = k if isinstance(v, int) else v
    validate.check_rank(4, v=values)
    call = lower(q, k, values, attn_bias, Modifiers.from_keywords(sinks=sinks))
    if isinstance(v, int):
        if not 0 < v <= k.shape[3]:
            raise ValueError(f"v, as a number of channels of k, must be from 1 to {k.shape[3]}, got {v}")
        call = call.with_operands(call.q, call.k, call.k[..., :v])  # after autocast, so that it stays a view
    if call.modifiers.bias is not None:
        raise TypeError("attn_bias must be a mask without a tensor bias; put -1 in indices to hide a key")
    band = call.mask.band
    if causal:
        band = Band(band.left, 0, band.bottom_right or band == FULL)
    call = call._replace(mask=Mask(band, call.mask.seqs, key_lists(indices, block_size)))
    options = routes.make_options(call, scale=scale, needs_lse=return_lse)._replace(values_in_keys=values_in_keys)
    out, lse, _ = routes.attend(call, options)
    return (out, lse) if return_lse else out
