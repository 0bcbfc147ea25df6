"""Functions with the names of xFormers' native 2:4 operators. None has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import torch_private
from .._runtime.settings import scoped_names
from . import _steps, _validate
from ._backends import pytorch
from ._format import SQUARE, meta_shape, values_shape
from ._tensor import CLASSES


def _plain(x: Tensor) -> Tensor:
    _validate.matrix("input", x)
    return x.detach().to_dense()


def sparse24_sparsify_both_ways(input: Tensor, algorithm: str = "", backend: str = "cutlass") -> tuple[Tensor, ...]:
    """`packed`, `meta`, `packed_t`, `meta_t` and `threads_masks`, as `Sparse24Tensor` takes them."""
    _validate.algorithm("algorithm", algorithm)
    _validate.one_of("backend", backend, CLASSES, RuntimeError)
    return _steps.prune(scoped_names(), _plain(input), algorithm)


def sparse24_apply(input: Tensor, threads_masks: Tensor, backend: str = "cutlass") -> tuple[Tensor, ...]:
    """`packed`, `meta`, `packed_t` and `meta_t` of `input` under a given mask."""
    _validate.one_of("backend", backend, CLASSES, RuntimeError)
    x = _plain(input)
    return _steps.pack(scoped_names(), x, *_validate.threads_masks(threads_masks, x.shape, x.device), True, True, True)


def sparse24_apply_dense_output(input: Tensor, threads_masks: Tensor, mul0: float = 0.0, mul1: float = 1.0) -> Tensor:
    """`input` times `mul1` where the mask keeps it, and times `mul0` elsewhere."""
    x, factors = _plain(input), (_validate.factor("mul0", mul0), _validate.factor("mul1", mul1))
    return _steps.scale(scoped_names(), x, *_validate.threads_masks(threads_masks, x.shape, x.device), *factors)


def _sparse24_gemm(a: Tensor, b: Tensor, meta_reordered: Tensor) -> Tensor:
    """Packed `a` times dense `b`. The result has the padding rows of `a` too."""
    _validate.matrix("b", b)
    rows = len(a) * SQUARE
    _validate.field("a", a, [values_shape(rows, len(b))], b.dtype, b.device)
    _validate.field("meta_reordered", meta_reordered, [meta_shape(rows, len(b))], torch.uint8, b.device)
    return _steps.product(scoped_names(), a.detach(), meta_reordered, rows, b.detach(), None, False)


def sparse24_largest_mask_2d(input: Tensor) -> Tensor:
    """The mask that `sparsify24` chooses by default, as zeros and ones of the input's dtype."""
    masks = sparse24_sparsify_both_ways(input)[4]
    return sparse24_apply_dense_output(torch.ones(input.shape, dtype=input.dtype, device=input.device), masks)


def sparse24_largest_with_Krandom_mask_2d(input: Tensor, numRandom: int) -> Tensor:
    """Keeps `8 - numRandom` of a tile as `sparsify24` would, and fills it in an order hashed from the values."""
    x = _plain(input)
    if not isinstance(numRandom, int) or not 0 <= numRandom <= 8:
        raise RuntimeError(f"numRandom must be an integer from 0 to 8, got {numRandom!r}")
    if x.shape[0] % 4 or x.shape[1] % 4:
        raise RuntimeError(f"the sizes of input must be multiples of 4, got {tuple(x.shape)}")
    tiles = pytorch.to_tiles(x).flatten(1)
    bits = tiles.float().view(torch.int32).long() & 0xFFFFFFFF
    hashes = (bits >> 13) + bits.sum(1, keepdim=True) + torch.arange(16, device=x.device) * 0x9E3779B1
    for _ in range(2):
        hashes = ((hashes & 0xFFFFFFFF) ^ (hashes & 0xFFFFFFFF) >> 15) * 0x2C1B3C6D
    keep = torch.zeros_like(bits)
    for order, limit in (
        (pytorch.ranked(tiles, False), 8 - numRandom),
        (pytorch.ranked(hashes >> 8 & 0xFFFFFF, True), 8),
    ):
        for index in order.split(1, 1):
            grid = keep.view(-1, 4, 4)
            free = (grid.sum(2).gather(1, index // 4) < 2) & (grid.sum(1).gather(1, index % 4) < 2)
            keep = keep.scatter(1, index, keep.gather(1, index) | (free & (keep.sum(1, keepdim=True) < limit)))
    return pytorch.from_tiles(keep, *x.shape).to(x.dtype)


def sparseNM_dense(input: Tensor, sort_preproc: str, N: int, M: int) -> Tensor:
    """A copy that keeps the `N` largest of each `M` neighbours in a row, by "largest" or "largest_abs"."""
    x = _plain(input)
    _validate.one_of("sort_preproc", sort_preproc, ("largest", "largest_abs"), RuntimeError)
    if not (isinstance(N, int) and isinstance(M, int) and 0 < N <= M):
        raise RuntimeError(f"N and M must be integers with 0 < N <= M, got N={N!r} and M={M!r}")
    if (N, M) == (2, 4):
        values, meta, *_ = _steps.prune(scoped_names(), x, f"{sort_preproc}_notranspose")
        return _steps.unpack(scoped_names(), values, meta, *x.shape)
    magnitude = sort_preproc == "largest_abs"
    padded = F.pad(x, (0, -x.shape[1] % M), value=0 if magnitude else -torch.inf)
    groups = padded.reshape(len(x), padded.shape[1] // M, M)
    best = pytorch.ranked(groups, magnitude)[..., :N]
    return torch.zeros_like(groups).scatter(2, best, groups.gather(2, best)).flatten(1)[:, : x.shape[1]].contiguous()


def _has_cusparseLt() -> bool:
    """Whether `backend="cusparselt"` can be used, which as a hint it always can."""
    return True


class _Operator:
    OPERATOR_CATEGORY = "sp24"
    NAME: ClassVar[str]
    OPERATOR: ClassVar[Callable[..., Any]]

    @classmethod
    def is_available(cls) -> bool:
        return True


class SparsifyBothWays(_Operator):
    NAME, OPERATOR = "sparse24_sparsify_both_ways", sparse24_sparsify_both_ways


class SparsifyApply(_Operator):
    NAME, OPERATOR = "sparse24_apply", sparse24_apply


class SparsifyApplyDenseOutput(_Operator):
    NAME, OPERATOR = "sparse24_apply_dense_output", sparse24_apply_dense_output


class Sp24Gemm(_Operator):
    NAME, OPERATOR = "_sparse24_gemm", _sparse24_gemm


class Sp24GemmCusplt(_Operator):
    """PyTorch's own operator, which takes the result of `torch._cslt_compress` and not `packed`."""

    NAME, OPERATOR = "_cslt_sparse_mm", torch_private.cusparselt_operator

    @classmethod
    def is_available(cls) -> bool:
        return torch.backends.cusparselt.is_available() and torch.cuda.is_available()


class Sp24GemmCuspltSearch(Sp24GemmCusplt):
    NAME, OPERATOR = "_cslt_sparse_mm_search", torch_private.cusparselt_search_operator
