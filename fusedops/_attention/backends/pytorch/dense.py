"""A dense batch: PyTorch's fused CPU kernel where it is safe, and tiles otherwise.

The fused kernel gives zeros and an LSE of 0 for an empty row, and sometimes for a NaN one. Reading
results costs nothing on a CPU, so its own are checked, and anything doubtful is done again in tiles.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ...._runtime import torch_private
from ...call import Call, Grads, Saved
from ...mask import CAUSAL, FULL
from ...strides import without_expansion
from . import tiled
from .tiled import Settings

__all__ = ["Settings", "backward", "forward"]

_FUSED_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def _fused_causal(call: Call, settings: Settings) -> bool | None:
    """The fused kernel's causal flag, or None if it cannot serve."""
    q, k, v = call.operands
    bias = call.modifiers.bias
    if not q.is_cpu or q.dtype not in _FUSED_DTYPES or k.dtype != q.dtype or not 0 < q.shape[3] == v.shape[3]:
        return None
    if settings.dropout or settings.scale < 1e-30 or not call.modifiers.has_only("bias", "sinks"):
        return None
    if bias is not None and bias.dtype not in (q.dtype, torch.bool):
        return None
    band = call.mask.band.simplified(q.shape[1], k.shape[1])
    return False if band == FULL else True if band == CAUSAL else None


def _heads_first(x: Tensor) -> Tensor:
    return (x if x.stride(3) == 1 else x.clone(memory_format=torch.contiguous_format)).transpose(1, 2)


def _additive(bias: Tensor | None, q: Tensor, kv_len: int) -> Tensor | None:
    if bias is None:
        return None
    bias = without_expansion(bias)
    if bias.dtype == torch.bool:
        bias = torch.where(bias, q.new_zeros(()), -torch.inf)
    return bias.to(q.dtype).expand(-1, -1, -1, kv_len)


def _finite(*tensors: Tensor) -> bool:
    return all(math.isfinite(x.sum(dtype=torch.float32 if x.dtype == torch.float16 else None)) for x in tensors)


def forward(call: Call, settings: Settings) -> tuple[Tensor, Tensor]:
    q, k, v = call.operands
    causal = _fused_causal(call, settings)
    if causal is not None:
        bias = _additive(call.modifiers.bias, q, k.shape[1])
        out, lse = torch_private.cpu_attention(
            _heads_first(q), _heads_first(k), _heads_first(v), 0.0, causal, attn_mask=bias, scale=settings.scale
        )
        # A sum of logarithms is finite only if no LSE is 0, infinite or NaN.
        trusted = _finite(lse.abs().log_())
        if not trusted and bias is not None and not causal:
            empty = bias.amax(-1) == -torch.inf
            trusted = _finite(lse.abs().log_().masked_fill_(empty, 0))
            lse.masked_fill_(empty, -torch.inf)
        if trusted and ((bias is None and not (causal and k.shape[1] > q.shape[1])) or _finite(out)):
            return out.transpose(1, 2).contiguous(), lse
    return tiled.forward(call, settings)


def backward(saved: Saved, settings: Settings) -> Grads:
    call = saved.call
    q, k, v = call.operands
    causal = _fused_causal(call, settings)
    if causal is not None and saved.d_lse is None and not (settings.bias_gradient or settings.gradient_per_head):
        lse = saved.lse.nan_to_num(torch.nan, 0, 0)
        if lse.abs().max() < tiled.ROUNDED_LSE:
            # The kernel reads the LSE in the layout that its forward pass writes.
            lse = lse.transpose(1, 2).contiguous().transpose(1, 2)
            # It also sums the gradients in the inputs' dtype, which 16 bits cannot bear.
            tensors = [_heads_first(x.to(tiled.work_dtype(q))) for x in (saved.d_out, q, k, v, saved.out)]
            grads = torch_private.cpu_attention_backward(
                *tensors,
                lse,
                0.0,
                causal,
                attn_mask=_additive(call.modifiers.bias, tensors[1], k.shape[1]),
                scale=settings.scale,
            )
            if (call.modifiers.bias is None and not (causal and k.shape[1] > q.shape[1])) or _finite(*grads):
                return Grads(*(grad.transpose(1, 2) for grad in grads))
    return tiled.backward(saved, settings)
