"""The three functions that make a pruned matrix."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._runtime.device import describe
from .._runtime.dispatch import Explanation
from .._runtime.settings import scoped_names
from .._runtime.tracing import is_transformed
from . import _autograd, _dense, _plan, _validate
from ._tensor import CLASSES, Sparse24Tensor, parts_of

GRADIENT_SP24, GRADIENT_DENSE, GRADIENT_STE = "24sparse", "24dense", "ste"
BACKEND_CUTLASS, BACKEND_CUSPARSELT, BACKEND_DENSE = "cutlass", "cusparselt", "dense"
_GRADIENTS = (GRADIENT_SP24, GRADIENT_DENSE, GRADIENT_STE)


def _entry_points() -> Any:
    if torch.compiler.is_dynamo_compiling():
        from . import _traced

        return _traced
    return _autograd


def _mask_of(x: Tensor) -> Tensor | None:
    """Under a transform, where a pruned matrix may be an ordinary tensor."""
    if isinstance(x, Sparse24Tensor):
        return parts_of(x).keep()
    return _dense.MASKS.get(x) if isinstance(x, Tensor) and not torch.compiler.is_compiling() else None


def _prune_densely(x: Tensor, algo: str, factors: tuple[float, float]) -> Any:
    keep = _mask_of(x)
    if keep is None:
        keep = _dense.kept(x.detach(), algo, scoped_names())
    return _dense.masked(x.to_dense() if isinstance(x, Sparse24Tensor) else x, keep, factors)


def _prune(x: Tensor, algo: str, backend: str, gradient: str, pruned: float, kept: float) -> Sparse24Tensor:
    _validate.matrix("x", x)
    _validate.algorithm("algo", algo)
    _validate.one_of("backend", backend, CLASSES, AssertionError)
    if is_transformed():
        return _prune_densely(x, algo, (pruned, kept) if gradient == "scaled" else _dense.factors_for(gradient))
    return _entry_points().prune(x, algo, backend, gradient, pruned, kept, scoped_names())


def sparsify24(
    x: Tensor, algo: str = "", gradient: str = GRADIENT_SP24, backend: str = BACKEND_CUTLASS
) -> Sparse24Tensor:
    """Prunes a matrix to 2:4. One that is already sparse keeps its mask.

    The default `algo` keeps the largest signed values of each 4 x 4 tile, which suits activations;
    weights usually want "largest_abs_values_greedy". The gradient of `x` is masked and sparse
    ("24sparse", for activations), masked and dense ("24dense"), or left whole ("ste").
    `backend` only names the class of the result.
    """
    _validate.one_of("gradient", gradient, _GRADIENTS, ValueError)
    return _prune(x, algo, backend, gradient, 0.0, 1.0)


def sparsify24_ste(
    x: Tensor, algo: str = "", backend: str = BACKEND_CUTLASS, bw_mul0: float = 1.0, bw_mul1: float = 1.0
) -> Sparse24Tensor:
    """As `sparsify24`, with a dense gradient that is scaled by `bw_mul0` where pruned and `bw_mul1` where kept."""
    return _prune(
        x, algo, backend, "scaled", _validate.factor("bw_mul0", bw_mul0), _validate.factor("bw_mul1", bw_mul1)
    )


def sparsify24_like(
    x: Tensor, pattern: Sparse24Tensor, gradient: str = GRADIENT_SP24, backend: str = "", out_dense: bool | None = None
) -> Tensor:
    """`x` under the mask of `pattern`: an ordinary tensor with `out_dense` or `backend="dense"`, else a sparse one."""
    keep = _mask_of(pattern) if is_transformed() else None
    if keep is None and not isinstance(pattern, Sparse24Tensor):
        raise ValueError(f"pattern must be a Sparse24Tensor, got {type(pattern).__name__}")
    _validate.matrix("x", x)
    _validate.same_place("x", x, "pattern", pattern)
    _validate.one_of("gradient", gradient, _GRADIENTS, ValueError)
    _validate.one_of("backend", backend, ("", *CLASSES, BACKEND_DENSE), RuntimeError)
    if keep is not None:
        return _dense.masked(x.to_dense() if isinstance(x, Sparse24Tensor) else x, keep, _dense.factors_for(gradient))
    return _entry_points().mask(x, pattern, BACKEND_DENSE if out_dense else backend, gradient, scoped_names())


def explain(x: Tensor) -> Explanation:
    """Which backends would serve a matrix like `x`, dense or sparse, and why not the others."""
    _validate.matrix("x", x)
    device = describe(x.device)
    selections = {step: _plan.select(step, device, x.dtype, scoped_names()) for step in ("prune", "product")}
    return Explanation(f"2:4 sparsity in {x.dtype} on {device}", selections)
