"""Between `ScaledTensor`s and the plain tensors that a call holds, in eager and in compiled code."""

from __future__ import annotations

import torch
from torch import Tensor

from .call import Call, Quantization
from .quantized import canonical_scale
from .scaled_tensor import ScaledTensor, pack_fp8_tensorwise_per_head


def wrap(codes: Tensor, scale: Tensor, original_dtype: torch.dtype, shift: Tensor | None = None) -> ScaledTensor:
    if torch.compiler.is_dynamo_compiling():
        from .traced import with_scale

        return with_scale(codes, scale, original_dtype, shift)
    return pack_fp8_tensorwise_per_head(codes, scale, original_dtype, shift)


def _codes_and_scale(name: str, x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scale = x.unpack() if isinstance(x, ScaledTensor) else (x, torch.ones((), device=x.device))
    if not isinstance(scale, Tensor) or not scale.is_floating_point() or scale.ndim > 3:
        raise TypeError(f"the scale of {name} must be a floating-point tensor of at most 3 dimensions")
    if x.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError(f"{name} requires a gradient, but attention on a ScaledTensor has no backward")
    return codes, canonical_scale(scale.detach()).float().contiguous()


def _shift_of_keys(call: Call) -> Tensor | None:
    """`[batch or 1, 1, heads, dim]`."""
    for name, x in (("query", call.q), ("value", call.v)):
        if isinstance(x, ScaledTensor) and x.shift is not None:
            raise ValueError(f"{name} has a shift, which only key may have")
    k = call.k
    if not isinstance(k, ScaledTensor) or k.shift is None or k.ndim < 3:
        return None
    if k.shift.ndim != k.ndim or k.shift.shape[1] != 1:
        raise ValueError(f"the shift of key must be the same in all its rows, got {list(k.shift.shape)}")
    return k.shift.detach().float().expand(-1, 1, *k.shape[2:]).reshape(k.shift.shape[0], 1, -1, k.shape[-1])


def unwrap(call: Call) -> Call:
    """Moves the scales of the operands into the call's `quantization`."""
    q, q_scale = _codes_and_scale("query", call.q)
    k, k_scale = _codes_and_scale("key", call.k)
    v, v_scale = _codes_and_scale("value", call.v)
    is_real = q.dtype == torch.int8 and not isinstance(call.v, ScaledTensor) and v.dtype.itemsize > 1
    scales = Quantization(q_scale, k_scale, None if is_real else v_scale, _shift_of_keys(call))
    return Call(q, k, v, call.mask, call.modifiers, scales)
