"""FlashAttention-3's interface. `num_splits`, `pack_gqa`, `sm_margin` and `scheduler_metadata` are unused hints."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ._attention.cache.arguments import CacheCall
from ._attention.merge import merge_attentions
from ._attention.validate import check_at_least, check_types
from .flash_attn import _calls
from .flash_attn._api import unpacked
from .flash_attn._calls import Settings, band_of, modifiers_of
from .fmha.attn_bias._base import window_bound

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]

_LONGEST_CHUNK = 1 << 29


def _settings(
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    attention_chunk: int,
    softcap: float,
    qv: Tensor | None,
    descales: tuple[Tensor | None, ...],
    deterministic: bool,
    needs_lse: bool,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> Settings:
    if sinks is not None and s_aux is not None:
        raise ValueError("sinks and s_aux are two names for one argument, so pass only one")
    if attention_chunk:
        check_at_least("attention_chunk", attention_chunk, 0)
        attention_chunk = window_bound(attention_chunk) or _LONGEST_CHUNK
    band, chunk = band_of(causal, window_size), attention_chunk or 0
    modifiers = modifiers_of(softcap, None, s_aux if sinks is None else sinks)
    if descales and descales[0] is descales[1] is descales[2] is None:
        descales = ()
    return Settings(band, softmax_scale, modifiers, bool(needs_lse), 0.0, bool(deterministic), chunk, qv, descales)


def _results(out: Tensor, lse: Tensor | None) -> Any:
    return out if lse is None else (out, lse)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention on `[batch, length, heads, dim]`, with the masks of `fusedops.flash_attn.flash_attn_func`.

    Args:
        qv: Adds `qv @ v.T` to the scores. The scale then defaults to that of both head sizes together.
        q_descale: `[batch, key heads]`: the scale of FP8 inputs, whose output is bfloat16. Other dtypes have none.
        attention_chunk: If positive, a query sees only the chunk of so many keys in which its diagonal lies.
        return_attn_probs: Returns `(out, lse)`. `lse` is `[batch, heads, length]`, and -inf for a query without keys.
        sinks: `[heads]`: a logit that joins each row's softmax and has no value. `s_aux` is another name for it.
        out: Receives the output, and is returned as it.
    """
    descales = (q_descale, k_descale, v_descale)
    settings = _settings(
        softmax_scale, causal, window_size, attention_chunk, softcap, qv, descales, deterministic, return_attn_probs,
        sinks, s_aux,
    )  # fmt: skip
    if out is not None:
        _calls.check_out("out", out, q, v)
    return _results(*_calls.dense(q, k, v, settings).run(q, out))


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on `[batch, length, 3, heads, dim]`, or with `num_heads_q` on all heads side by side."""
    if isinstance(qkv, Tensor) and qkv.ndim == 4:
        if num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
            raise ValueError(f"num_heads_q must leave k and v equal shares of {qkv.shape[2]} heads, got {num_heads_q}")
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    else:
        q, k, v = unpacked("qkv", qkv, 3, "batch, length")
    descales = (q_descale, k_descale, v_descale)
    settings = _settings(
        softmax_scale, causal, window_size, attention_chunk, softcap, None, descales, deterministic, return_attn_probs,
        sinks, s_aux,
    )  # fmt: skip
    if out is not None:
        _calls.check_out("out", out, q, v)
    return _results(*_calls.dense(q, k, v, settings).run(q, out))


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on sequences packed into `[rows, heads, dim]`. It never waits for the device.

    `seqused_q` and `seqused_k` shorten each sequence inside its rows. Unused rows give zeros. The LSE is
    `[heads, rows]`. A side whose `cu_seqlens` is None is a dense batch.
    """
    descales = (q_descale, k_descale, v_descale)
    settings = _settings(
        softmax_scale, causal, window_size, attention_chunk, softcap, qv, descales, deterministic, return_attn_probs,
        sinks, s_aux,
    )  # fmt: skip
    if out is not None:
        _calls.check_out("out", out, q, v)
    lengths = _calls.Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k)
    return _results(*_calls.varlen(q, k, v, lengths, settings).run(q, out))


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """Acts as `fusedops.flash_attn.flash_attn_with_kvcache`, and also takes packed queries and new keys, and FP8.

    Args:
        cu_seqlens_q: Makes `q` packed, as `cu_seqlens_k_new` does `k` and `v`.
        k: With an FP8 cache, 16-bit `k` and `v` are divided by their descales and rounded, and saturate at 448.
        rotary_seqlens: The position of each sequence's first new token, in place of `cache_seqlens`.
        return_softmax_lse: Returns `out`, `lse`, and two empty tensors where FlashAttention-3 has its scratch space.
    """
    given = CacheCall(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, rotary_interleaved, cache_seqlens, cache_batch_idx,
        cache_leftpad, page_table, "page_table", cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, rotary_seqlens,
    )  # fmt: skip
    descales = (q_descale, k_descale, v_descale)
    settings = _settings(
        softmax_scale, causal, window_size, attention_chunk, softcap, qv, descales, False, return_softmax_lse,
        sinks, s_aux,
    )  # fmt: skip
    if out is not None:
        _calls.check_out("out", out, q, v_cache)
    out, lse = _calls.step_on_cache(given, settings, out)
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `[splits, batch, length, heads, dim]` by LSEs `[splits, batch, length, heads]`, into `(out, lse)`."""
    check_types(out_partial=out_partial, lse_partial=lse_partial)
    if out_partial.ndim != 5 or lse_partial.shape != out_partial.shape[:4]:
        raise ValueError(
            "out_partial must be [splits, batch, length, heads, dim], and lse_partial that without dim; "
            f"got {list(out_partial.shape)} and {list(lse_partial.shape)}"
        )
    if out is not None and (out.shape != out_partial.shape[1:] or out_dtype not in (None, out.dtype)):
        raise ValueError(f"out must have shape {list(out_partial.shape[1:])} and any out_dtype that is given")
    # A split without keys may leave its output unwritten.
    out_partial = out_partial.masked_fill((lse_partial == -torch.inf)[..., None], 0)
    dtype = out_dtype if out is None else out.dtype
    merged, lse = merge_attentions(out_partial, lse_partial.transpose(2, 3), output_dtype=dtype)
    assert lse is not None
    return merged if out is None else out.copy_(merged), lse.transpose(1, 2)


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty hint: our kernels schedule themselves from the lengths."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Any of the forms above. Returns `out`, `lse`, and two empty tensors."""
    window_size = (window_size_left, window_size_right)
    descales = (q_descale, k_descale, v_descale)
    settings = _settings(
        softmax_scale, causal, window_size, attention_chunk, softcap, qv, descales, False, True, sinks, s_aux
    )
    if out_ is not None:
        _calls.check_out("out_", out_, q, v)
    of_a_cache = (k_new, v_new, cu_seqlens_k_new, page_table, kv_batch_idx, rotary_cos, rotary_sin, seqlens_rotary)
    if any(x is not None for x in of_a_cache):
        if cu_seqlens_k is not None or seqused_q is not None:
            raise NotImplementedError("cu_seqlens_k and seqused_q cannot be combined with the arguments of a cache")
        given = CacheCall(
            q=q,
            k_cache=k,
            v_cache=v,
            k=k_new,
            v=v_new,
            rotary_cos=rotary_cos,
            rotary_sin=rotary_sin,
            rotary_interleaved=rotary_interleaved,
            cache_seqlens=seqused_k,
            cache_batch_idx=kv_batch_idx,
            cache_leftpad=leftpad_k,
            page_table=page_table,
            table_name="page_table",
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k_new=cu_seqlens_k_new,
            max_seqlen_q=max_seqlen_q,
            rotary_seqlens=seqlens_rotary,
        )
        out, lse = _calls.step_on_cache(given, settings, out_)
    else:
        lengths = _calls.Lengths(
            cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k, leftpad_k
        )
        out, lse = _lower(q, k, v, lengths, settings).run(q, out_)
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _lower(q: Tensor, k: Tensor, v: Tensor, lengths: _calls.Lengths, settings: Settings) -> _calls.Lowered:
    if any(isinstance(x, Tensor) for x in lengths):
        return _calls.varlen(q, k, v, lengths, settings)
    return _calls.dense(q, k, v, settings)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> None:
    """Fills `dq`, `dk` and `dv`. `sequed_q` and `sequed_k` are FlashAttention-3's spellings of `seqused`."""
    window_size = (window_size_left, window_size_right)
    settings = _settings(softmax_scale, is_causal, window_size, 0, softcap, None, (), deterministic, True)
    lengths = _calls.Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, sequed_q, sequed_k)
    with torch.no_grad():
        _calls.backward_alone(_lower(q, k, v, lengths, settings), (q, k, v), (dq, dk, dv), dout, out, softmax_lse)
