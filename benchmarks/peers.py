"""The contenders, each as a function of q, k and v in `[batch, length, heads, dim]`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusedops

from .cases import Case

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]


@functools.cache
def xformers() -> ModuleType | None:
    """`xformers.ops`, whose default on Hopper is FlashAttention-3."""
    try:
        return importlib.import_module("xformers.ops")
    except ImportError:
        return None


def flash3_operators() -> Any:
    """xFormers' wheel registers them, as does FlashAttention-3's own package."""
    if not xformers():
        importlib.import_module("flash_attn_3._C")
    return torch.ops.flash_attn_3


def ours(case: Case, backend: str | None) -> Attention:
    mask = case.mask(fusedops.fmha.attn_bias)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if backend is None:
            return fusedops.memory_efficient_attention(q, k, v, mask)
        with fusedops.backend(backend):
            return fusedops.memory_efficient_attention(q, k, v, mask)

    return run


def pytorch_attention(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, **arguments).transpose(1, 2)


def pytorch(case: Case, backend: SDPBackend) -> Attention:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return pytorch_attention(q, k, v, is_causal=case.causal, enable_gqa=bool(case.kv_heads))

    return run


def _sequence_starts(case: Case) -> Tensor:
    return case.mask(fusedops.fmha.attn_bias).q_seqinfo.seqstart  # type: ignore[no-any-return]


def _with_batch(packed: Attention) -> Attention:
    """FlashAttention's packed tensors have no batch dimension."""
    return lambda q, k, v: packed(q.squeeze(0), k.squeeze(0), v.squeeze(0))[None]


def _flash2_ragged(case: Case) -> Attention:
    """PyTorch's public function has neither packing nor windows, but its operator does."""
    flash = functools.partial(
        torch.ops.aten._flash_attention_forward, window_size_left=case.window - 1, window_size_right=case.causal - 1
    )
    if not case.lengths:
        return lambda q, k, v: flash(q, k, v, None, None, case.length, case.length, 0.0, False, False)[0]
    starts, longest = _sequence_starts(case), max(case.lengths)
    return _with_batch(lambda q, k, v: flash(q, k, v, starts, starts, longest, longest, 0.0, False, False)[0])


def _flash3(case: Case, xops: ModuleType) -> Attention:
    if case.kv_heads:  # xFormers has no backward for grouped heads, but the operator under it does
        starts = _sequence_starts(case) if case.lengths else None
        grouped = functools.partial(_GroupedFlash3.apply, xops.fmha.flash3, case, starts)
        return grouped if starts is None else _with_batch(grouped)
    mask = case.mask(xops.fmha.attn_bias)
    return lambda q, k, v: xops.memory_efficient_attention(q, k, v, mask)


class _GroupedFlash3(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operator: ModuleType, case: Case, starts: Tensor | None, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        longest = (max(case.lengths),) * 2 if case.lengths else (q.shape[1], k.shape[1])
        scale = case.dim**-0.5
        left = case.window - 1
        out, lse = operator.mha_fwd(
            q, k, v, starts, starts, None, None, *longest, 0.0, scale, case.causal, window_left=left
        )
        ctx.operator = operator
        ctx.rest = (starts, starts, *longest, scale, case.causal, left, -1)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *ctx.operator.mha_bwd(False, grad, *ctx.saved_tensors, *ctx.rest)


def contenders(case: Case) -> dict[str, Attention]:
    """Ours come first: `hopper` forced, then dispatch left to itself."""
    found = {"hopper": ours(case, "hopper"), "auto": ours(case, None)}
    if xops := xformers():
        found["FA3"] = _flash3(case, xops)
    if case.lengths or case.window:
        return found | {"FA2": _flash2_ragged(case)}
    return found | {
        "cuDNN": pytorch(case, SDPBackend.CUDNN_ATTENTION),
        "FA2": pytorch(case, SDPBackend.FLASH_ATTENTION),
    }
