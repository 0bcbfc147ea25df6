"""2:4 sparsity. `fusedops.sp24` has the same names, where xFormers has them."""

from . import _aten  # noqa: F401 (it registers the operators)
from ._api import (
    BACKEND_CUSPARSELT,
    BACKEND_CUTLASS,
    BACKEND_DENSE,
    GRADIENT_DENSE,
    GRADIENT_SP24,
    GRADIENT_STE,
    explain,
    sparsify24,
    sparsify24_like,
    sparsify24_ste,
)
from ._fp8 import _sparse24_fp8_sm90_cutlass_gemm, _sparse24_sm90_cutlass_compress
from ._layers.convert import bake, freeze, load_frozen, sparsify_linears
from ._layers.from_pretrained import from_pretrained
from ._layers.one_shot import prune_linears
from ._layers.report import report
from ._layers.training import decay_pruned_weights, fix_masks, reuse_pruned_weights
from ._linear import Sparse24Linear
from ._mlp import Sparse24MLP, mlp
from ._native import (
    Sp24Gemm,
    Sp24GemmCusplt,
    Sp24GemmCuspltSearch,
    SparsifyApply,
    SparsifyApplyDenseOutput,
    SparsifyBothWays,
    _has_cusparseLt,
    _sparse24_gemm,
    sparse24_apply,
    sparse24_apply_dense_output,
    sparse24_largest_mask_2d,
    sparse24_largest_with_Krandom_mask_2d,
    sparse24_sparsify_both_ways,
    sparseNM_dense,
)
from ._tensor import Sparse24Tensor, Sparse24TensorCuSparseLt, Sparse24TensorCutlass, restore

__all__ = [
    "BACKEND_CUSPARSELT",
    "BACKEND_CUTLASS",
    "BACKEND_DENSE",
    "GRADIENT_DENSE",
    "GRADIENT_SP24",
    "GRADIENT_STE",
    "Sp24Gemm",
    "Sp24GemmCusplt",
    "Sp24GemmCuspltSearch",
    "Sparse24Linear",
    "Sparse24MLP",
    "Sparse24Tensor",
    "Sparse24TensorCuSparseLt",
    "Sparse24TensorCutlass",
    "SparsifyApply",
    "SparsifyApplyDenseOutput",
    "SparsifyBothWays",
    "_has_cusparseLt",
    "_sparse24_fp8_sm90_cutlass_gemm",
    "_sparse24_gemm",
    "_sparse24_sm90_cutlass_compress",
    "bake",
    "decay_pruned_weights",
    "explain",
    "fix_masks",
    "freeze",
    "from_pretrained",
    "load_frozen",
    "mlp",
    "prune_linears",
    "report",
    "restore",
    "reuse_pruned_weights",
    "sparse24_apply",
    "sparse24_apply_dense_output",
    "sparse24_largest_mask_2d",
    "sparse24_largest_with_Krandom_mask_2d",
    "sparse24_sparsify_both_ways",
    "sparseNM_dense",
    "sparsify24",
    "sparsify24_like",
    "sparsify24_ste",
    "sparsify_linears",
]
