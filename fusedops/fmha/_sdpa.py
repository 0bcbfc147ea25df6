"""Attention with the signature and layout of PyTorch's. Jagged nested tensors run as packed sequences."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._attention import routes, validate
from .._attention.call import Call
from .._attention.mask import CAUSAL, FULL, NO_MASK, Mask, Sequences
from .._attention.quantization.scaled_tensor import ScaledTensor
from .._attention.routes import HEADS_FIRST, View
from .._runtime import torch_private
from .._runtime.device_values import require
from .._runtime.torch_private import in_context_parallel
from . import _eight_bits
from ._lowering import is_causal_bias, lower
from .attn_bias import LowerTriangularMask


def _rows_and_offsets(name: str, x: Any) -> tuple[Tensor, Tensor, int]:
    """`[1, rows, heads, dim]`, where each sequence starts, and a bound on their lengths."""
    if not x.is_nested or x.layout != torch.jagged:
        raise TypeError(f"{name} must be a jagged nested tensor if any of query, key and value is nested")
    ragged_dim, longest = torch_private.jagged_parts(x)
    if x.ndim not in (3, 4) or ragged_dim != x.ndim - 2:
        raise ValueError(f"{name} must be [batch, (heads,) ragged length, dim], got {list(x.shape)}")
    if x.lengths() is not None:
        raise ValueError(f"{name} has gaps between its sequences; pack them first")
    offsets = x.offsets()
    require(offsets[0] == 0, f"the first sequence of {name} must start at offset 0")
    rows = x.values()[:, None] if x.ndim == 3 else x.values().transpose(0, 1)
    return rows[None], offsets, len(rows) if longest is None else longest


def attend_jagged(
    query: Any, key: Any, value: Any, p: float, is_causal: bool, scale: float | None, enable_gqa: bool
) -> Tensor:
    q, q_offsets, max_q_len = _rows_and_offsets("query", query)
    k, kv_offsets, max_kv_len = _rows_and_offsets("key", key)
    v, value_offsets, _ = _rows_and_offsets("value", value)
    if len(kv_offsets) != len(value_offsets):
        raise ValueError(f"key has {len(kv_offsets) - 1} sequences, but value has {len(value_offsets) - 1}")
    if value_offsets is not kv_offsets:
        require((value_offsets == kv_offsets).all(), "key and value must have the same lengths")
    if k.shape[2] not in (1, q.shape[2]) and not enable_gqa:
        raise ValueError(f"query has {q.shape[2]} heads and key has {k.shape[2]}, and enable_gqa is not set")

    q_start = q_offsets.int().contiguous()
    kv_start = q_start if kv_offsets is q_offsets else kv_offsets.int().contiguous()
    seqs = Sequences.from_offsets(q_start, kv_start, q.shape[1], k.shape[1], max_q_len, max_kv_len)
    call = routes.make_call(q, k, v, Mask(CAUSAL if is_causal else FULL, seqs))
    out = routes.attend(call, routes.make_options(call, p, scale)._replace(refuses_tf32=True))[0][0]
    _, longest = torch_private.jagged_parts(query)
    if query.ndim == 3:
        return torch.nested.nested_tensor_from_jagged(out[:, 0], q_offsets, max_seqlen=longest)
    return torch.nested.nested_tensor_from_jagged(out, q_offsets, max_seqlen=longest).transpose(1, 2)


_CAUSAL = LowerTriangularMask()
_CAUSAL_MASK = Mask(CAUSAL)


def refuse_context_parallel(caller: str) -> None:
    """PyTorch's `context_parallel` cuts the sequence, and makes up for that only in its own attention function."""
    if in_context_parallel():
        raise NotImplementedError(
            f"{caller} cannot run inside PyTorch's context_parallel, where fusedops would see only this rank's keys; "
            "use PyTorch's attention there, or fusedops.distributed.ring_attention instead"
        )


def _attend_exactly(call: Call, p: float, scale: Any, view: View | None = None) -> Tensor:
    """As PyTorch's fused kernels do, this keeps the accuracy of float32 even where TF32 is allowed."""
    options = routes.make_options(call, p, scale)
    if call.q.dtype == torch.float32:
        options = options._replace(refuses_tf32=True)
    return routes.attend(call, options, view)[0].transpose(1, 2)


def _folded(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """Returns the tensor with one batch dimension."""
    return (
        x
        if x.shape[:-3] == batch and x.ndim == 4
        else x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])
    )


def _is_usual(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """Plain tensors of four dimensions, with nothing to broadcast."""
    if not type(query) is type(key) is type(value) is Tensor or query.is_nested or key.is_nested or value.is_nested:
        return False
    q, k, v = query.shape, key.shape, value.shape
    return len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1])


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, p: float, is_causal: bool, scale: Any) -> Tensor:
    bias = mask if not is_causal else _CAUSAL if mask is None else _CAUSAL.add_bias(mask)
    return _attend_exactly(lower(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), bias), p, scale)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    eight_bits: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention` on fusedops' backends.

    Tensors are `[..., heads, length, dim]`, and their leading dimensions broadcast. `is_causal` aligns at
    the top left, and may be combined with `attn_mask`. The result lies in memory with the heads after the length.
    It also takes PyTorch's `CausalBias` as `attn_mask`, and jagged nested tensors.

    `eight_bits` lets inference on 16-bit inputs run in 8 bits, as under `quantize_int8` with `fp8_product`. A call
    stays in 16 bits where that is faster, or where it needs a gradient, dropout or `attn_mask`.
    """
    refuse_context_parallel("fusedops.scaled_dot_product_attention")
    if eight_bits and attn_mask is None and not dropout_p and _is_usual(query, key, value, enable_gqa):
        q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        if (results := _eight_bits.attend(q, k, v, is_causal, scale)) is not None:
            return results[0].transpose(1, 2)
    if (attn_mask is None or type(attn_mask) is Tensor) and _is_usual(query, key, value, enable_gqa):
        if attn_mask is not None:
            return _attend(query, key, value, attn_mask, dropout_p, is_causal, scale)
        call = routes.make_call(query, key, value, _CAUSAL_MASK if is_causal else NO_MASK)
        return _attend_exactly(call, dropout_p, scale, HEADS_FIRST)
    validate.check_types(query=query, key=key, value=value, **({} if attn_mask is None else {"attn_mask": attn_mask}))
    if ScaledTensor in (type(query), type(key), type(value)):
        raise TypeError("query, key and value must not be ScaledTensors here; use memory_efficient_attention")
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ValueError("attn_mask must be None for nested tensors")
        return attend_jagged(query, key, value, dropout_p, is_causal, scale, enable_gqa)
    if is_causal and is_causal_bias(attn_mask):
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")

    def fail(cause: str) -> ValueError:
        return ValueError(
            f"{cause}: query is {list(query.shape)}, key is {list(key.shape)}, value is {list(value.shape)}"
        )

    rank = max(query.ndim, key.ndim, value.ndim)
    if min(query.ndim, key.ndim, value.ndim) < 2:
        raise fail("query, key and value need at least 2 dimensions")
    q, k, v = (x[(None,) * (3 - x.ndim)] if x.ndim < 3 else x for x in (query, key, value))
    heads, kv_heads = q.shape[-3], math.lcm(k.shape[-3], v.shape[-3]) if k.shape[-3] != v.shape[-3] else k.shape[-3]
    if not enable_gqa and not all(x.shape[-3] in (1, kv_heads if heads == 1 else heads) for x in (k, v)):
        raise fail("the heads differ, and enable_gqa is not set")
    if heads == 1 and not enable_gqa:
        q = q.expand(*q.shape[:-3], kv_heads, -1, -1)
    k, v = (x if x.shape[-3] == kv_heads else x.repeat_interleave(kv_heads // x.shape[-3], -3) for x in (k, v))

    batch = tuple(q.shape[:-3])
    if not batch == k.shape[:-3] == v.shape[:-3]:
        try:
            batch = tuple(torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3]))
        except RuntimeError:
            raise fail("the batch dimensions do not broadcast") from None
    if attn_mask is not None and len(batch) > 1 and not is_causal_bias(attn_mask) and attn_mask.ndim > 3:
        attn_mask = _folded(attn_mask, batch)
    q, k, v = (_folded(x, batch) for x in (q, k, v))
    out = _attend(q, k, v, attn_mask, dropout_p, is_causal, scale)
    return out if rank == 4 else out[0, 0] if rank == 2 else out.view(*batch, *out.shape[1:])
