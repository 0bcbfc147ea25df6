"""The operators behind `varlen_attn`, jagged tensors and FP8 attention, which take FlashAttention's arguments.

Either pass may meet PyTorch's other one, so calls with dropout are left to it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._attention.mask import CAUSAL, FULL, Band
from ..._attention.modifiers import NO_MODIFIERS
from ...flash_attn import _calls
from ...flash_attn._calls import Lengths, Lowered, Settings
from . import calls


def pytorchs_lse(lse: Tensor) -> Tensor:
    """PyTorch marks a query without keys with +inf."""
    return lse.nan_to_num_(torch.nan, torch.inf, torch.inf)


def our_lse(lse: Tensor) -> Tensor:
    return lse.nan_to_num(torch.nan, -torch.inf, -torch.inf)


def _needs_us(key: Tensor, lengths: Lengths) -> bool:
    """PyTorch's own kernel takes only pages of a multiple of 256 keys."""
    return lengths.block_table is not None and key.shape[1] % 256 != 0


def _is_ours(query: Tensor, key: Tensor, lengths: Lengths) -> bool:
    if lengths.cu_seqlens_q is None:
        batch, q_len, heads, _ = query.shape
        return lengths.seqused_k is None and calls.is_ours(query, heads, batch, batch * q_len, key.shape[1])
    return calls.is_ours(query, query.shape[1], len(lengths.cu_seqlens_q) - 1, len(query), lengths.max_seqlen_k)


def _lower(query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, settings: Settings) -> Lowered:
    if lengths.cu_seqlens_q is None:
        lowered = _calls.dense(query, key, value, settings)
    else:
        lowered = _calls.varlen(query, key, value, lengths, settings)
    return lowered._replace(options=lowered.options._replace(traced=True))


def _forward(
    query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, settings: Settings, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        lowered = _lower(query, key, value, lengths, settings)
        result, lse = lowered.run(query, out)
    lse = lse.contiguous()
    if lowered.may_have_empty_rows:
        lse = pytorchs_lse(lse)
    return calls.laid_out_like(result, query) if out is None else out, lse


def _backward(
    d_out: Tensor, inputs: tuple[Tensor, Tensor, Tensor], out: Tensor, lse: Tensor, lengths: Lengths, settings: Settings
) -> tuple[Tensor, ...]:
    grads = _calls.gradients(_lower(*inputs, lengths, settings), inputs[0], d_out, out, lse)
    return tuple(calls.laid_out_like(grad.reshape(x.shape), x) for grad, x in zip(grads, inputs, strict=True))


def _settings(band: Band, scale: float | None, descales: tuple[Tensor | None, ...] = ()) -> Settings:
    return Settings(band, scale, NO_MODIFIERS, needs_lse=True, descales=descales)


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *descales: Tensor | None,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> Any:
    """PyTorch has no kernel for FP8. With `num_splits=1`, the size of the batch must not change the kernel."""
    lengths = Lengths(cum_seq_q, cum_seq_k, max_q, max_k, None, seqused_k, None, block_table)
    if dropout_p or return_debug_mask or alibi_slopes is not None:
        return None
    if not (descales or _needs_us(key, lengths) or (num_splits != 1 and _is_ours(query, key, lengths))):
        return None
    settings = _settings(_calls.band_of(is_causal, (window_size_left, window_size_right)), scale, descales)
    result, lse = _forward(query, key, value, lengths, settings._replace(deterministic=num_splits == 1), out)
    state = query.new_empty(2, dtype=torch.uint64)
    return result, lse, state, state.new_empty(()), result.new_empty(0)


def _flash_into(out: Tensor, *arguments: Any, **options: Any) -> Any:
    results = _flash(*arguments, **options, out=out)
    return results and results[1]


def _fp8(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    """The tensors are `[batch, heads, length, dim]`."""
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    longest, descales = (q.shape[1], k.shape[1]), (q_descale, k_descale, v_descale)
    results = _flash(q, k, v, None, None, *longest, dropout_p, is_causal, return_debug_mask, *descales, scale=scale)
    return results and (results[0].transpose(1, 2), results[1], None, None, *longest, *results[2:])


def _flash_backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
) -> Any:
    lengths = Lengths(cum_seq_q, cum_seq_k, max_q, max_k)
    if dropout_p or not _is_ours(query, key, lengths):
        return None
    settings = _settings(_calls.band_of(is_causal, (window_size_left, window_size_right)), scale)
    return _backward(d_out, (query, key, value), out, lse, lengths, settings)


def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Any:
    """Only packed calls are ours. A dense one comes from an operator of `sdpa.py`, which has turned it down."""
    lengths = Lengths(cum_seq_q, cum_seq_k, max_q, max_k, None, seqused_k, None, block_table)
    if cum_seq_q is None or attn_bias is not None or dropout_p or return_debug_mask:
        return None
    if not _is_ours(query, key, lengths):
        return None
    out, lse = _forward(query, key, value, lengths, _settings(CAUSAL if is_causal else FULL, scale))
    seed, offset = (query.new_empty((), dtype=torch.int64) for _ in range(2))
    return out, lse, cum_seq_q, cum_seq_k, max_q, max_k, seed, offset, None


def _cudnn_backward(
    d_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    seed: Tensor,
    offset: Tensor,
    attn_bias: Tensor | None,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    *,
    scale: float | None = None,
) -> Any:
    lengths = Lengths(cum_seq_q, cum_seq_k, max_q, max_k)
    if query.ndim != 3 or attn_bias is not None or dropout_p or not _is_ours(query, key, lengths):
        return None
    return _backward(d_out, (query, key, value), out, lse, lengths, _settings(CAUSAL if is_causal else FULL, scale))


FORWARD: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _flash,
    "_flash_attention_forward.quantized": _flash,
    "_flash_attention_forward_no_dropout_inplace": _flash_into,
    "_scaled_dot_product_flash_attention.quantized": _fp8,
}
BACKWARD: dict[str, Callable[..., Any]] = {"_flash_attention_backward": _flash_backward}
if torch.__version__ >= "2.14":  # `varlen_attn` may then pick cuDNN, whose packed LSE has FlashAttention's layout
    FORWARD["_cudnn_attention_forward"] = _cudnn
    BACKWARD["_cudnn_attention_backward"] = _cudnn_backward
