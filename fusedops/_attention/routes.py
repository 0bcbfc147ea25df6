"""From the arguments of a public function to a plan or a registered operator. This is the warm path."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime.settings import scoped_names
from .._runtime.tracing import needs_operator
from ..fmha.attn_bias._base import AttentionBias, lower_by_materializing
from . import autograd, operators, validate
from .mask import FULL, NO_MASK, Mask
from .planning import BOTH_PASSES, FORWARD, Options, plan_for
from .quantized import ScaledTensor, unwrap


def lower(attn_bias: Any, q: Tensor, k: Tensor) -> Mask:
    if attn_bias is None:
        return NO_MASK
    if isinstance(attn_bias, AttentionBias):
        return attn_bias._lower(q, k)
    if isinstance(attn_bias, Tensor):
        return Mask(FULL, None, attn_bias)
    if hasattr(attn_bias, "materialize") and not isinstance(attn_bias, type):
        return lower_by_materializing(attn_bias, q, k)
    raise TypeError(f"attn_bias must be None, a tensor or an instance of AttentionBias, got {attn_bias!r:.80}")


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.requires_grad:
        raise TypeError(f"{name} must be a number: a tensor would get no gradient here")
    if isinstance(value, torch.SymFloat):
        return value  # type: ignore[return-value]
    if not hasattr(type(value), "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r:.80}")
    return float(value)


def _autocast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else x


Extras = tuple[Any, Any, Any]
"""The arguments `softcap`, `alibi_slopes` and `sinks`."""
NO_EXTRAS = (None, None, None)


def _with_extras(mask: Mask, softcap: Any, slopes: Any, sinks: Any) -> Mask:
    validate.check_types(**{name: x for name, x in (("alibi_slopes", slopes), ("sinks", sinks)) if x is not None})
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes gets no gradient, so it must not require one; detach it")
    return Mask(mask.band, mask.seqs, mask.bias, 0.0 if softcap is None else _number("softcap", softcap), slopes, sinks)


def prepare(
    q: Tensor, k: Tensor, v: Tensor, attn_bias: Any, p: Any, scale: Any, extras: Extras = NO_EXTRAS
) -> tuple[Tensor, Tensor, Tensor, Mask, float, float | None]:
    """Lowers the mask, applies autocast and makes the numbers floats."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        validate.check_types(query=q, key=k, value=v)
    mask = lower(attn_bias, q, k)
    if torch._C._is_any_autocast_enabled() and q.device.type != "meta" and torch.is_autocast_enabled(q.device.type):
        dtype = torch.get_autocast_dtype(q.device.type)
        q, k, v = _autocast(q, dtype), _autocast(k, dtype), _autocast(v, dtype)
        if mask.bias is not None:
            mask = Mask(mask.band, mask.seqs, _autocast(mask.bias, dtype))
    if extras[0] is not None or extras[1] is not None or extras[2] is not None:
        mask = _with_extras(mask, *extras)
    if ScaledTensor in (type(q), type(k), type(v)):
        q, k, v, mask = unwrap(q, k, v, mask)
    if type(p) is not float:
        p = _number("p", p)
    if scale is not None and type(scale) is not float:
        scale = _number("scale", scale)
    return q, k, v, mask, p, scale


def gradients_wanted(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> tuple[int, bool]:
    """The passes that the call needs, and whether the bias needs a gradient."""
    if not torch.is_grad_enabled():
        return FORWARD, False
    bias_gradient = mask.bias is not None and mask.bias.requires_grad
    learned = bias_gradient or (mask.sinks is not None and mask.sinks.requires_grad)
    return BOTH_PASSES if learned or q.requires_grad or k.requires_grad or v.requires_grad else FORWARD, bias_gradient


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_bias: Any,
    p: Any,
    scale: Any,
    ops: tuple[str, str],
    output_dtype: Any,
    needs_lse: bool,
    extras: Extras,
) -> tuple[Tensor, Any]:
    """The output, and the LSE if it is needed."""
    q, k, v, mask, p, scale = prepare(q, k, v, attn_bias, p, scale, extras)
    passes, bias_gradient = gradients_wanted(q, k, v, mask)
    options = Options(p, scale, output_dtype, ops[0], ops[1], scoped_names(), passes, needs_lse, bias_gradient)
    if type(q) is not Tensor and any(type(x).__name__ == "DTensor" for x in (q, k, v)):
        from . import dtensor

        return dtensor.attend(q, k, v, mask, lambda q, k, v, mask: _run(q, k, v, mask, options))
    return _run(q, k, v, mask, options)


def _run(q: Tensor, k: Tensor, v: Tensor, mask: Mask, options: Options) -> tuple[Tensor, Any]:
    if needs_operator(q, k, v):
        if mask.scales is not None:
            raise NotImplementedError("a ScaledTensor cannot be traced; call attention on it outside compiled code")
        return operators.forward(q, k, v, mask, options)
    plan = plan_for(q, k, v, mask, options)
    if options.passes == FORWARD:
        return plan.forward(q, k, v, mask)[:2]
    return autograd.apply(plan, mask, options.needs_lse, q, k, v, mask.bias, mask.sinks)
