"""What all masks over several sequences in a batch of one share."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..._attention.mask import FULL, Band
from ..._attention.offsets import as_indices
from ._base import AttentionBias, DeviceLike, additive
from ._seqinfo import InvalidLengths, _SeqLenInfo

Self = TypeVar("Self", bound="_SegmentedMask")


def indices_for(query: Tensor, indices: Tensor) -> Tensor:
    if indices.is_floating_point():
        raise TypeError(f"attn_bias: lengths and page tables must be integer tensors, got {indices.dtype}")
    return as_indices(indices, query.device)


@dataclass(eq=False)
class _SegmentedMask(AttentionBias):
    q_seqinfo: _SeqLenInfo
    k_seqinfo: _SeqLenInfo

    def to(self: Self, device: DeviceLike) -> Self:
        moved = copy.copy(self)
        moved.q_seqinfo = self.q_seqinfo.to(device)
        moved.k_seqinfo = moved.q_seqinfo if self.k_seqinfo is self.q_seqinfo else self.k_seqinfo.to(device)
        return moved

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: DeviceLike = "cpu"
    ) -> Tensor:
        if not self.q_seqinfo._describes(shape[-2]):
            raise InvalidLengths(
                f"shape has {shape[-2]} query rows, but the mask describes {self.q_seqinfo.seqstart_py[-1]}"
            )
        width, key_rows = self._key_rows(shape[-1])
        visible = torch.zeros(shape[-2], width, dtype=torch.bool, device=device)
        for (start, end), rows in zip(self.q_seqinfo._spans(), key_rows, strict=True):
            seen = self._grid(end - start, len(rows), device)
            visible[start:end].index_put_(
                (torch.arange(end - start, device=device)[:, None], rows.to(device)), seen, accumulate=True
            )
        return additive(visible, shape, dtype)

    def _key_rows(self, width: int) -> tuple[int, list[Tensor]]:
        """The width of the materialized mask, and the rows of K that hold each sequence's keys."""
        if not self.k_seqinfo._describes(width):
            raise InvalidLengths(f"shape has {width} key rows, but the mask describes {self.k_seqinfo.seqstart_py[-1]}")
        return width, [torch.arange(start, end) for start, end in self.k_seqinfo._spans()]

    def _band(self) -> Band:
        return FULL

    def _lower_bias(self, query: Tensor, key: Tensor) -> Tensor | None:
        return None
