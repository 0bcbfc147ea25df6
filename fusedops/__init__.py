"""Fused operators for PyTorch, with the names of `xformers.ops`."""

import importlib
from types import ModuleType

import torch.nn.attention

from . import flex, fmha, indexing, sp24, sparse24
from ._attention.routes import FORWARD_OPERATORS as _ATTENTION_OPERATORS
from ._runtime.pytorch_kernels import OUR_IMPLEMENTATION as _OUR_IMPLEMENTATION
from ._runtime.settings import backend
from .flex import create_block_mask, flex_attention
from .fmha import (
    AttentionBias,
    AttentionOp,
    AttentionOpBase,
    LowerTriangularMask,
    MemoryEfficientAttentionCkOp,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    MemoryEfficientAttentionSplitKCkOp,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
    merge_attentions,
    quantize_fp8,
    quantize_int8,
)
from .fmha._api import explain
from .fmha._sdpa import scaled_dot_product_attention
from .indexing import index_select_cat, scaled_index_add
from .layers import rmsnorm, swiglu_op
from .layers._masked_matmul import masked_matmul
from .layers._rope import rope_padded
from .layers._stacking import get_stack_strides, stack_or_none, unbind
from .layers.rmsnorm import RMSNorm
from .layers.swiglu_op import (
    SwiGLU,
    SwiGLUEagerOp,
    SwiGLUFusedOp,
    SwiGLUOp,
    SwiGLUOpDispatch,
    SwiGLUPackedFusedOp,
    swiglu,
)
from .sparse24 import (
    Sparse24Linear,
    Sparse24Tensor,
    reuse_pruned_weights,
    sparsify24,
    sparsify24_like,
    sparsify24_ste,
    sparsify_linears,
)
from .top_k import select_keys, selection_loss, sparse_attention

__version__ = "0.2.0"

AttentionMask = AttentionBias

OPERATORS_TO_SAVE = (*_ATTENTION_OPERATORS, *sparse24._steps.FORWARD_PRODUCTS)
"""Our costly forward operators, whose results a selective checkpointing policy should keep."""

torch.nn.attention.register_flash_attention_impl(
    _OUR_IMPLEMENTATION, register_fn=lambda: importlib.import_module("fusedops.compat._aten").activate()
)


def __getattr__(name: str) -> ModuleType:
    if name not in ("compat", "distributed", "flash_attn", "flash_attn_interface", "tree_attention"):
        raise AttributeError(f"module 'fusedops' has no attribute {name!r}")
    return importlib.import_module(f"fusedops.{name}")


__all__ = [
    "OPERATORS_TO_SAVE",
    "AttentionBias",
    "AttentionMask",
    "AttentionOp",
    "AttentionOpBase",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "RMSNorm",
    "Sparse24Linear",
    "Sparse24Tensor",
    "SwiGLU",
    "SwiGLUEagerOp",
    "SwiGLUFusedOp",
    "SwiGLUOp",
    "SwiGLUOpDispatch",
    "SwiGLUPackedFusedOp",
    "backend",
    "create_block_mask",
    "explain",
    "flex",
    "flex_attention",
    "fmha",
    "get_stack_strides",
    "index_select_cat",
    "indexing",
    "masked_matmul",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
    "quantize_fp8",
    "quantize_int8",
    "reuse_pruned_weights",
    "rmsnorm",
    "rope_padded",
    "scaled_dot_product_attention",
    "scaled_index_add",
    "select_keys",
    "selection_loss",
    "sp24",
    "sparse24",
    "sparse_attention",
    "sparsify24",
    "sparsify24_like",
    "sparsify24_ste",
    "sparsify_linears",
    "stack_or_none",
    "swiglu",
    "swiglu_op",
    "unbind",
]
