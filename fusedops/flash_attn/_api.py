"""FlashAttention-2's seven functions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention.cache.arguments import CacheCall
from ..layers._stacking import unbind
from . import _calls
from ._calls import Settings, band_of, modifiers_of


def settings_of(
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    needs_lse: bool,
) -> Settings:
    band, modifiers = band_of(causal, window_size), modifiers_of(softcap, alibi_slopes)
    return Settings(band, softmax_scale, modifiers, bool(needs_lse), dropout_p, bool(deterministic))


def marked_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives +inf for a query without keys."""
    return lse.masked_fill(lse == -torch.inf, torch.inf)


def no_probabilities(out: Tensor, dropout_p: float) -> Tensor | None:
    """`S_dmask`: empty without dropout, as FlashAttention-2's is. With dropout we have none to give."""
    return None if dropout_p else out.new_empty(0)


def _results(lowered: _calls.Lowered, q: Tensor) -> Any:
    out, lse = lowered.run(q)
    return out if lse is None else (out, marked_lse(lse), no_probabilities(out, lowered.options.p))


def unpacked(name: str, x: Any, parts: int, layout: str) -> tuple[Tensor, ...]:
    if not isinstance(x, Tensor) or x.ndim != layout.count(",") + 4 or x.shape[-3] != parts:
        found = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise ValueError(f"{name} must be a tensor [{layout}, {parts}, heads, dim], got {found}")
    return unbind(x, x.ndim - 3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[batch, length, heads, dim]`, where `k` and `v` may have a divisor of the heads.

    Args:
        causal: Aligned at the bottom right: with `d` more keys than queries, query `i` sees `j <= i + d`.
        window_size: `(left, right)` shows `i + d - left <= j <= i + d + right`. A negative side is unbounded.
        softcap: If positive, turns each scaled score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`. Adds `-slope * |i + d - j|`.
        deterministic: Makes this call's gradients repeatable.
        return_attn_probs: Returns `(out, lse, S_dmask)`. `lse` is `[batch, heads, length]`, and +inf for a query
            without keys. `S_dmask` is empty, or None under dropout.
    """
    settings = settings_of(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _results(_calls.dense(q, k, v, settings), q)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[batch, length, 3, heads, dim]`."""
    q, k, v = unpacked("qkv", qkv, 3, "batch, length")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with keys and values as `[batch, length, 2, heads, dim]`."""
    k, v = unpacked("kv", kv, 2, "batch, length")
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences packed into `[rows, heads, dim]`. It never waits for the device.

    Args:
        cu_seqlens_q: Sequence `b` is rows `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`. Later rows give zeros.
        max_seqlen_q: Any upper bound on the lengths. A tight one is fastest.
        return_attn_probs: The LSE is then `[heads, rows]`.
        block_table: `[sequences, pages]`. `k` and `v` are then `[blocks, page size, heads, dim]`.
    """
    settings = settings_of(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    lengths = _calls.Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table=block_table)
    return _results(_calls.varlen(q, k, v, lengths, settings), q)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[rows, 3, heads, dim]`."""
    q, k, v = unpacked("qkv", qkv, 3, "rows")
    settings = settings_of(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return _results(_calls.varlen(q, k, v, _calls.Lengths(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), settings), q)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with keys and values as `[rows, 2, heads, dim]`."""
    k, v = unpacked("kv", kv, 2, "rows")
    settings = settings_of(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    lengths = _calls.Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return _results(_calls.varlen(q, k, v, lengths, settings), q)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes `k` and `v` into the caches, and attends to those. It has no backward.

    Args:
        k_cache: `[slots, length, heads, dim]`, or with `block_table` `[blocks, page size, heads, dim]`.
        k: New keys `[batch, count, heads, dim]`, written from row `cache_seqlens`.
        rotary_cos: `[positions, pairs]`. New key `t` is rotated at `cache_seqlens + t`. So is query `t` in a causal or
            windowed call; in others, every query is rotated at `cache_seqlens`.
        cache_seqlens: The lengths before this call, left padding included. None is the whole cache. A negative
            one marks an idle sequence, which writes nothing and gives zeros.
        cache_batch_idx: The slot of each sequence.
        cache_leftpad: The first live row of each sequence.
        num_splits: A hint, which is not needed.
    """
    given = CacheCall(
        q=q,
        k_cache=k_cache,
        v_cache=v_cache,
        k=k,
        v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        cache_seqlens=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=block_table,
        table_name="block_table",
    )
    settings = settings_of(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False, return_softmax_lse)
    out, lse = _calls.step_on_cache(given, settings)
    return out if lse is None else (out, marked_lse(lse))
