"""A pruned matrix as a record of plain tensors, and the arithmetic on it. Nothing here has a gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .._runtime.tracing import needs_operator, share_storage
from . import _steps
from ._backends import cusparselt, pytorch


def _column_major(x: Tensor) -> bool:
    return x.stride(1) != 1 and x.stride(0) == 1


class Packed(NamedTuple):
    rows: int
    columns: int
    values: Tensor
    meta: Tensor
    values_t: Tensor
    meta_t: Tensor
    masks: Tensor
    flipped: bool
    """Whether `masks` are those of the transpose."""
    scoped: str
    """The backends that the steps on it are limited to."""

    @classmethod
    def prune(cls, x: Tensor, algo: str, scoped: str) -> Packed:
        values, meta, values_t, meta_t, masks = _steps.prune(scoped, x, algo)
        return cls(x.shape[0], x.shape[1], values, meta, values_t, meta_t, masks, False, scoped)._settled()

    @classmethod
    def under_masks(cls, x: Tensor, masks: Tensor, straight: bool, transpose: bool, scoped: str) -> Packed:
        """Keeps what `masks` marks. They are in the kernels' layout."""
        values, meta, values_t, meta_t = _steps.pack(scoped, x, masks, False, straight, transpose, True)
        return cls(x.shape[0], x.shape[1], values, meta, values_t, meta_t, masks, False, scoped)._settled()

    def _settled(self) -> Packed:
        if not needs_operator(self.values):  # compiled code writes to its buffers again
            cusparselt.keep_compressed(self.values, self.values_t)
        return self

    @property
    def straight(self) -> bool:
        """Whether the rows are 2:4. At least one of the two forms is."""
        return self.meta.dim() > 1

    @property
    def transposable(self) -> bool:
        return self.meta_t.dim() > 1

    def t(self) -> Packed:
        rows, columns, values, meta, values_t, meta_t, masks, flipped, scoped = self
        return Packed(columns, rows, values_t, meta_t, values, meta, masks, not flipped, scoped)

    def keep(self) -> Tensor:
        return pytorch.decode_masks(self.masks, self.flipped, self.rows, self.columns)

    def shares_mask(self, other: Packed) -> bool:
        return self.flipped == other.flipped and share_storage(self.masks, other.masks)

    def to_dense(self) -> Tensor:
        if not self.straight:
            return self.t().to_dense().t().contiguous()
        return _steps.unpack(self.scoped, self.values, self.meta, self.rows, self.columns)

    def like(self, x: Tensor) -> Packed:
        """`x` under this mask."""
        if _column_major(x):
            return self.t().like(x.t()).t()
        wanted = (self.straight, self.transposable, False)
        values, _, values_t, _ = _steps.pack(self.scoped, x, self.masks, self.flipped, *wanted)
        return self._replace(values=values, values_t=values_t)

    def scale(self, x: Tensor, pruned: float = 0.0, kept: float = 1.0) -> Tensor:
        """Dense, and column-major if `x` is."""
        if _column_major(x):
            return self.t().scale(x.t(), pruned, kept).t()
        return _steps.scale(self.scoped, x, self.masks, self.flipped, pruned, kept)

    def map(self, function: Callable[..., Tensor], *others: Packed) -> Packed:
        """Applies an elementwise function that maps zeros to zero. The others have the same mask."""
        return self._replace(
            values=function(self.values, *(other.values for other in others)),
            values_t=function(self.values_t, *(other.values_t for other in others)),
        )

    def times(self, dense: Tensor, bias: Tensor | None = None) -> Tensor:
        """`self @ dense + bias`."""
        if not self.straight:
            return pytorch.multiply(self.t().to_dense().t(), dense, bias, False)
        return _steps.product(self.scoped, self.values, self.meta, self.rows, dense, bias, False)

    def after(self, dense: Tensor, bias: Tensor | None = None) -> Tensor:
        """`dense @ self + bias`."""
        if not self.transposable:
            return pytorch.multiply(self.to_dense().t(), dense, bias, True)
        return _steps.product(self.scoped, self.values_t, self.meta_t, self.columns, dense, bias, True)
