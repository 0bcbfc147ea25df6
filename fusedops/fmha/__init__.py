"""Fused multi-head attention, with the names of `xformers.ops.fmha`."""

from __future__ import annotations

import torch
from torch import Tensor

from .._attention.merge import merge_attentions
from .._attention.quantization.quantize import quantize_fp8, quantize_int8
from . import attn_bias, ck, ck_splitk, common, cutlass, cutlass_blackwell, dispatch, flash, flash3, triton_splitk
from ._api import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
)
from .attn_bias import VARLEN_BIASES, AttentionBias, BlockDiagonalMask, LowerTriangularMask
from .common import AttentionBwOpBase, AttentionFwOpBase, AttentionOp, AttentionOpBase, Context, Gradients, Inputs
from .dispatch import _get_use_fa3, _set_use_fa3

MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)
MemoryEfficientAttentionCkOp = (ck.FwOp, ck.BwOp)
MemoryEfficientAttentionSplitKCkOp = (ck_splitk.FwOp, ck.BwOp)
MemoryEfficientAttentionCutlassBlackwellOp = (cutlass_blackwell.FwOp, cutlass_blackwell.BwOp)

ALL_FW_OPS = [
    cutlass.FwOp if torch.version.cuda else ck.FwOp,
    cutlass_blackwell.FwOp,
    flash.FwOp,
    flash3.FwOp,
    triton_splitk.FwOp,
]
ALL_BW_OPS = [cutlass.BwOp if torch.version.cuda else ck.BwOp, cutlass_blackwell.BwOp, flash.BwOp, flash3.BwOp]


def _memory_efficient_attention_forward(inp: Inputs, op: type[AttentionFwOpBase] | None) -> Tensor:
    return (op or dispatch._dispatch_fw(inp, False)).apply(inp, False)[0]


def _memory_efficient_attention_forward_requires_grad(
    inp: Inputs, op: type[AttentionFwOpBase] | None
) -> tuple[Tensor, Context]:
    out, context = (op or dispatch._dispatch_fw(inp, True)).apply(inp, True)
    assert context is not None
    return out, context


__all__ = [
    "ALL_BW_OPS",
    "ALL_FW_OPS",
    "VARLEN_BIASES",
    "AttentionBias",
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Context",
    "Gradients",
    "Inputs",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassBlackwellOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "_get_use_fa3",
    "_set_use_fa3",
    "attn_bias",
    "ck",
    "ck_splitk",
    "common",
    "cutlass",
    "cutlass_blackwell",
    "dispatch",
    "flash",
    "flash3",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "quantize_fp8",
    "quantize_int8",
    "triton_splitk",
]
