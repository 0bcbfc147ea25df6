"""Masks that apply alike to every entry of a dense batch."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..._attention.mask import CAUSAL, Band, Mask
from ..._attention.validate import check_at_least
from ._base import AttentionBias, DeviceLike, additive, window_bound

_CAUSAL = Mask(CAUSAL)
_CAUSAL_FROM_BOTTOM_RIGHT = Mask(Band(None, 0, True))


class _DenseMask(AttentionBias):
    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: DeviceLike = "cpu"
    ) -> Tensor:
        return additive(self._grid(shape[-2], shape[-1], device), shape, dtype).contiguous()

    def _lower_bias(self, query: Tensor, key: Tensor) -> Tensor | None:
        return None


class LowerTriangularMask(_DenseMask):
    """Causal, aligned at the top left: query i sees keys 0 to i."""

    def __init__(self, device: DeviceLike | None = None) -> None:
        """`device` is ignored: this mask holds no tensor."""

    def add_bias(self, bias: Tensor) -> LowerTriangularMaskWithTensorBias:
        """This mask with a tensor bias, which replaces any it had."""
        return LowerTriangularMaskWithTensorBias(bias)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return j <= i

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        return _CAUSAL


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    """Causal, aligned at the top left, plus a tensor bias."""

    def __init__(self, bias: Tensor) -> None:
        if not isinstance(bias, Tensor):
            raise TypeError(f"bias must be a tensor, got {type(bias).__name__}")
        self._bias = bias

    def to(self, device: DeviceLike) -> LowerTriangularMaskWithTensorBias:
        moved = copy.copy(self)
        moved._bias = self._bias.to(device)
        return moved

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: DeviceLike = "cpu"
    ) -> Tensor:
        causal, bias = super().materialize(shape, dtype, device), self._bias.to(device)
        return causal.where(bias, -torch.inf) if bias.dtype == torch.bool else causal + bias

    def _lower_bias(self, query: Tensor, key: Tensor) -> Tensor | None:
        return self._bias


class LowerTriangularFromBottomRightMask(_DenseMask):
    """Causal, aligned at the bottom right: the last query sees every key."""

    def make_local_attention(self, window_size: int) -> LowerTriangularFromBottomRightLocalAttentionMask:
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return j <= i + surplus

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        return _CAUSAL_FROM_BOTTOM_RIGHT


@dataclass
class LowerTriangularFromBottomRightLocalAttentionMask(LowerTriangularFromBottomRightMask):
    """Causal from the bottom right, over the last `_window_size` keys, the diagonal included."""

    _window_size: int

    def __post_init__(self) -> None:
        check_at_least("window_size", self._window_size, 1)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return (j <= i + surplus) & (i + surplus - j < self._window_size)

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        return Mask(Band(window_bound(self._window_size - 1), 0, True))


@dataclass
class LocalAttentionFromBottomRightMask(_DenseMask):
    """The bottom-right diagonal, with `window_left` keys before it and `window_right` after."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        check_at_least("window_left", self.window_left, 0)
        check_at_least("window_right", self.window_right, 0)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return (i + surplus - j <= self.window_left) & (j - i - surplus <= self.window_right)

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        return Mask(Band(window_bound(self.window_left), window_bound(self.window_right), True))
