"""Packed sequences whose offsets only the device knows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._attention.offsets import check_offsets, longest_bound
from ._seqinfo import _SeqLenInfo


class _DeviceSeqLenInfo(_SeqLenInfo):
    """Attention reads only the tensor and the bound. Each of the figures on the host costs a sync."""

    _bound: Any = None

    def __init__(self, side: str, offsets: Tensor, bound: Any) -> None:
        check_offsets(f"cu_seqlens_{side}", offsets)
        self.seqstart = offsets
        if bound is not None and not (isinstance(bound, Tensor) and not bound.is_cpu):
            self._bound = bound

    def __post_init__(self) -> None:
        """There is nothing to derive."""

    @property
    def seqstart_py(self) -> list[int]:  # type: ignore[override]
        return self.seqstart.tolist()

    @property
    def min_seqlen(self) -> int:  # type: ignore[override]
        return int(self.seqstart.diff().min())

    @property
    def max_seqlen(self) -> int:  # type: ignore[override]
        return int(self.seqstart.diff().max() if self._bound is None else self._bound)

    def _describes(self, rows: int) -> bool:
        return rows >= self.seqstart_py[-1]

    def _extent(self, side: str, x: Tensor) -> tuple[int, int]:
        rows = x.shape[1] if x.ndim > 1 else 0  # the validator reports the rank
        return rows, longest_bound(f"max_seqlen_{side}", self._bound, rows)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        return super().split(x[:, : self.seqstart_py[-1]] if x.ndim > 1 else x, batch_sizes)
