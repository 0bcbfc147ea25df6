"""The seven functions, and the two passes alone, as ring-attention libraries and diffusers import them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from . import _calls
from ._api import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
    marked_lse,
    no_probabilities,
    settings_of,
)

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "_get_block_size_n",
    "_wrapped_flash_attn_backward",
    "_wrapped_flash_attn_forward",
    "_wrapped_flash_attn_varlen_backward",
    "_wrapped_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys in a block of `S_dmask`. Ours is empty or None, so any size describes it."""
    return 128


def _forward(lowered: _calls.Lowered, q: Tensor, return_softmax: bool) -> tuple[Tensor, Tensor, Any, Tensor]:
    out, lse, rng_state = _calls.forward_alone(lowered, q)
    return out, marked_lse(lse), no_probabilities(out, lowered.options.p if return_softmax else 0), rng_state


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Any, Tensor]:
    """`(out, lse, S_dmask, rng_state)`, without autograd."""
    window_size = (window_size_left, window_size_right)
    settings = settings_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, False, True)
    with torch.no_grad():
        return _forward(_calls.dense(q, k, v, settings), q, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Any, Tensor]:
    """`_flash_attn_forward` on packed sequences."""
    window_size = (window_size_left, window_size_right)
    settings = settings_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, False, True)
    lengths = _calls.Lengths(
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, None, seqused_k, leftpad_k, block_table
    )
    with torch.no_grad():
        return _forward(_calls.varlen(q, k, v, lengths, settings), q, return_softmax)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Fills `dq`, `dk` and `dv`. The `out` and LSE of a merged result give one part's share of the gradients."""
    window_size = (window_size_left, window_size_right)
    settings = settings_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, True)
    with torch.no_grad():
        lowered = _calls.dense(q, k, v, settings)
        _calls.backward_alone(lowered, (q, k, v), (dq, dk, dv), dout, out, softmax_lse, rng_state)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """`_flash_attn_backward` on packed sequences."""
    window_size = (window_size_left, window_size_right)
    settings = settings_of(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, True)
    lengths = _calls.Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    with torch.no_grad():
        lowered = _calls.varlen(q, k, v, lengths, settings)
        _calls.backward_alone(lowered, (q, k, v), (dq, dk, dv), dout, out, softmax_lse, rng_state)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
