"""Attention on 16-bit inputs that quantises them on the way, where that is faster."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._attention import routes
from .._attention.call import HALF, Call, Quantization
from .._attention.mask import CAUSAL, NO_MASK, Mask
from .._attention.modifiers import NO_MODIFIERS, as_number
from .._attention.quantization import quantize
from .._attention.routes import inquiries
from .._runtime.settings import scoped_names
from .._runtime.tracing import is_transformed

_HEAD_SIZES = (64, 128, 256)
_LEAST_PAIRS_PER_ROW = 640
"""The visible scores for each quantised row, from which the kernel wins back the quantising."""
_LEAST_WORK = 1 << 35
"""This counts products of channels.

A smaller call takes less time on the GPU than its further launches take on the host.
"""


def _gains(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    (batch, q_len, heads, dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
    if not (q.dtype == k.dtype == v.dtype and q.dtype in HALF and q.device == k.device == v.device):
        return False
    if dim not in _HEAD_SIZES or k.shape != v.shape or k.shape[3] != dim or q_len < 128:
        return False
    if causal and kv_len > q_len:  # the last keys are seen by nobody, and may hold NaN
        return False
    pairs = heads * (q_len * kv_len - (kv_len * kv_len // 2 if causal else 0))
    rows = heads * q_len + 2 * kv_heads * kv_len
    return pairs >= _LEAST_PAIRS_PER_ROW * rows and batch * pairs * dim >= _LEAST_WORK


def attend(
    query: Tensor, key: Tensor, value: Tensor, causal: bool, scale: Any, needs_lse: bool = False
) -> routes.Results | None:
    """Attends over `[batch, length, heads, dim]`. It gives None for a call that should stay in 16 bits."""
    q, k, v = routes.make_call(query, key, value, NO_MASK).operands
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    if trains or is_transformed() or (scale is not None and not 1e-30 < as_number("scale", scale) < 1e30):
        return None
    if not (inquiries.has_own_kernels(q.device, scoped_names()) and _gains(q, k, v, causal)):
        return None
    of_q, of_k, of_v = quantize.quantize([q, k, v], quantize.int8_formats(rotate=True, centre=True, fp8_product=True))
    # The keys' shift changes only the LSE.
    scales = Quantization(of_q.scale, of_k.scale, of_v.scale, of_k.shift if needs_lse else None)
    call = Call(of_q.codes, of_k.codes, of_v.codes, Mask(CAUSAL) if causal else NO_MASK, NO_MODIFIERS, scales)
    return routes.attend(call, routes.make_options(call, scale=scale, output_dtype=q.dtype, needs_lse=needs_lse))
