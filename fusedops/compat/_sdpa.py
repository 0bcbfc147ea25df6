"""Redirects `torch.nn.functional.scaled_dot_product_attention`, for the calls that we serve better."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._attention.routes import inquiries
from .._runtime import torch_private
from .._runtime.settings import scoped_names
from ..fmha import _sdpa
from ..fmha._lowering import is_causal_bias

_PYTORCHS = torch_private.pytorch_attention
_PLAIN = (Tensor, torch.nn.Parameter)
_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_LARGEST_HEAD = 256
_LEAST_WORK = 1 << 30
"""A call with fewer products of channels than this is launch-bound, and PyTorch launches it sooner."""
_TILE_ROWS = 64
"""Fewer queries cost as much as this many, since reading the keys takes the time."""


def _is_leaving_python() -> bool:
    """The program should then run without fusedops. Traced, PyTorch 2.11 would call every compilation an export."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def _has_own_kernels(device: torch.device, scoped: str) -> bool:
    """Elsewhere we would borrow PyTorch's. `sdpa_kernel` asks for one of those, if it leaves only one."""
    if not inquiries.has_own_kernels(device, scoped):
        return False
    cuda = torch.backends.cuda
    enabled = cuda.flash_sdp_enabled() + cuda.mem_efficient_sdp_enabled()
    return enabled == 2 or enabled + cuda.cudnn_sdp_enabled() + cuda.math_sdp_enabled() > 1


def _gains(query: Tensor, key: Tensor) -> bool:
    if not (query.ndim == key.ndim == 4 and query.dtype in _KERNEL_DTYPES):
        return False
    # Compiled code asks this first, so that other cards get no guard on the sizes.
    if torch.compiler.is_dynamo_compiling() and not _has_own_kernels(query.device, scoped_names()):
        return False
    batch, heads, q_len, head_dim = query.shape
    work = batch * heads * max(q_len, _TILE_ROWS) * key.shape[2] * head_dim
    return work >= _LEAST_WORK and head_dim <= _LARGEST_HEAD and _has_own_kernels(query.device, scoped_names())


def _is_ours(query: Any, key: Any, value: Any, attn_mask: Any, is_causal: bool) -> bool:
    if not (type(query) in _PLAIN and type(key) in _PLAIN and type(value) in _PLAIN):
        return False
    if attn_mask is not None and not is_causal_bias(attn_mask) and (is_causal or type(attn_mask) not in _PLAIN):
        return False
    if key.is_nested or value.is_nested:
        return False
    return (_gains(query, key) or inquiries.is_forced(scoped_names())) and not _is_leaving_python()


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, *arguments: Any, **options: Any) -> Tensor:
    """Callers view the result, and expect the layout of `query`. Ours has the heads after the length."""
    if query.ndim != 4 or not query.is_contiguous():
        out = _sdpa.scaled_dot_product_attention(query, key, value, attn_mask, *arguments, **options)
        return out if query.ndim == 4 else out.contiguous()
    batch, heads, q_len, _ = query.shape
    alike = key.ndim == value.ndim == 4 and key.shape[:2] == value.shape[:2] == (batch, heads)
    if attn_mask is None and alike and key.is_contiguous() and value.is_contiguous():
        # With one head, the two layouts are the same.
        q, k, v = [x.view(batch * heads, 1, x.shape[2], x.shape[3]) for x in (query, key, value)]
        out = _sdpa.scaled_dot_product_attention(q, k, v, None, *arguments, **options)
        return out.view(batch, heads, q_len, value.shape[3])
    return _sdpa.scaled_dot_product_attention(query, key, value, attn_mask, *arguments, **options).contiguous()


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
) -> Tensor:
    """PyTorch's function, served by fusedops for large calls on Hopper and wherever a backend of ours is forced."""
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    options: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    if not isinstance(query, Tensor) or query.is_nested:  # FX's proxies and nested tensors need PyTorch's function
        return _PYTORCHS(*arguments, **options)
    # Modes and other subclasses recognise the one that `F` holds, which is now this.
    tensors = (query, key, value) if is_causal_bias(attn_mask) else (query, key, value, attn_mask)
    if torch.compiler.is_dynamo_compiling() and torch_private.has_function_modes():
        return _uncompiled(*arguments, **options)  # Dynamo would show the mode PyTorch's function
    if torch.overrides.has_torch_function(tensors):
        return torch.overrides.handle_torch_function(scaled_dot_product_attention, tensors, *arguments, **options)
    if _is_ours(query, key, value, attn_mask, is_causal):
        try:
            return _attend(*arguments, **options)
        except (TypeError, ValueError, NotImplementedError):  # PyTorch serves the call, or raises its own error
            if inquiries.is_forced(scoped_names()):
                raise
    return _PYTORCHS(*arguments, **options)


def _uncompiled(*arguments: Any, **options: Any) -> Tensor:
    return torch.compiler.disable(scaled_dot_product_attention)(*arguments, **options)


def _keep_causal_bias_working() -> None:
    """It too recognises the function that `F` holds, and would pass for a dense mask in PyTorch's."""
    from torch.nn.attention.bias import CausalBias

    override = CausalBias.__torch_function__.__func__  # type: ignore[attr-defined]

    def for_either_function(cls: type, function: Any, *arguments: Any, **options: Any) -> Any:
        function = F.scaled_dot_product_attention if function is _PYTORCHS else function
        return override(cls, function, *arguments, **options)

    CausalBias.__torch_function__ = classmethod(for_either_function)  # type: ignore[assignment, method-assign]


def install() -> None:
    _keep_causal_bias_working()
    for function in (_is_leaving_python, _has_own_kernels):
        torch.compiler.assume_constant_result(function)
    torch_private.script_as(scaled_dot_product_attention, "aten::scaled_dot_product_attention")
    F.scaled_dot_product_attention = scaled_dot_product_attention  # type: ignore[assignment]
