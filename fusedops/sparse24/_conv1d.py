"""The 2:4 forms of transformers' `Conv1D`, whose weight is `[in, out]`. Pickled models name this module."""

from __future__ import annotations

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from ._layers.frozen import FrozenLayer
from ._layers.pruned import PrunedLayer


class Sparse24Conv1D(PrunedLayer, Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def __repr__(self) -> str:
        return f"Sparse24Conv1D(nf={self.nf}, nx={self.nx}, {self._options()})"


class FrozenConv1D(FrozenLayer, Conv1D):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)

    def __repr__(self) -> str:
        return f"FrozenConv1D(nf={self.nf}, nx={self.nx})"
