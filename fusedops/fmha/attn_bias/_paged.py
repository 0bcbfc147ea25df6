"""Masks over a pool of pages.

Position t of sequence b is row `block_tables[b, t // page_size] * page_size + t % page_size`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from ..._attention.mask import PAGED, PAGED_GAPPY, Mask, Sequences
from ._base import AttentionBias, DeviceLike
from ._cached import (
    BlockDiagonalCausalWithOffsetGappyKeysMask,
    BlockDiagonalCausalWithOffsetPaddedKeysMask,
    BlockDiagonalGappyKeysMask,
    BlockDiagonalPaddedKeysMask,
    _CacheMask,
    _CausalWithOffset,
    padded_infos,
    page_capacity,
    queries_for,
)
from ._segmented import indices_for
from ._seqinfo import InvalidLengths, _GappySeqInfo, _PaddedSeqLenInfo

Self = TypeVar("Self", bound="_PagedMask")
Padded = TypeVar("Padded", bound="PagedBlockDiagonalPaddedKeysMask")
Gappy = TypeVar("Gappy", bound="PagedBlockDiagonalGappyKeysMask")


@dataclass(eq=False)
class _PagedMask(_CacheMask):
    block_tables: Tensor
    page_size: int

    _LAYOUT: ClassVar[str]
    _UNPAGED_TYPE: ClassVar[type[AttentionBias]]

    def to(self: Self, device: DeviceLike) -> Self:
        moved = super().to(device)
        moved.block_tables = self.block_tables.to(device)
        return moved

    def _key_rows(self, width: int) -> tuple[int, list[Tensor]]:
        """Asked for the logical width, as xFormers requires, this gives the width of the pages that the table names."""
        table, size, ends = self.block_tables.cpu().long(), self.page_size, self.k_seqinfo.seqlen.tolist()
        starts = self.k_seqinfo.seqstart.tolist() if self._LAYOUT == PAGED_GAPPY else [0] * len(ends)
        positions = [torch.arange(start, end) for start, end in zip(starts, ends, strict=False)]
        rows = [pages[t // size] * size + t % size for pages, t in zip(table, positions, strict=False)]
        if width == table.numel() * size and width:
            return (int(table.max()) + 1) * size, rows
        if any(len(used) and not 0 <= used.min() <= used.max() < width for used in rows):
            raise ValueError(f"shape has {width} key rows, which do not cover the pages in use")
        return width, rows

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        q_rows, max_q_len = self.q_seqinfo._rows_and_longest()
        q_start = indices_for(query, self.q_seqinfo.seqstart)
        kv_start = indices_for(query, self.k_seqinfo.seqstart) if self._LAYOUT == PAGED_GAPPY else None
        kv_end = indices_for(query, self.k_seqinfo.seqlen)
        table = indices_for(query, self.block_tables)
        return Mask(
            self._band(), Sequences.over_pages(q_start, kv_start, kv_end, table, q_rows, max_q_len, self.page_size)
        )


@dataclass(eq=False)
class PagedBlockDiagonalPaddedKeysMask(_PagedMask):
    """The queries of sequence b see its first `kv_seqlen[b]` positions."""

    k_seqinfo: _PaddedSeqLenInfo

    _LAYOUT = PAGED
    _UNPAGED_TYPE = BlockDiagonalPaddedKeysMask

    @classmethod
    def from_seqlens(
        cls: type[Padded],
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: DeviceLike | None = None,
    ) -> Padded:
        capacity = page_capacity(block_tables, page_size, len(kv_seqlen))
        return cls(*padded_infos(q_seqlen, capacity, kv_seqlen, device), block_tables, page_size)


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(_CausalWithOffset, PagedBlockDiagonalPaddedKeysMask):
    """Paged keys, causal with each sequence's last query on its last key."""

    _UNPAGED_TYPE = BlockDiagonalCausalWithOffsetPaddedKeysMask


@dataclass(eq=False)
class PagedBlockDiagonalGappyKeysMask(_PagedMask):
    """The queries of sequence b see `kv_seqlen[b]` of its positions, from `kv_seqstarts[b]`."""

    k_seqinfo: _GappySeqInfo

    _LAYOUT = PAGED_GAPPY
    _UNPAGED_TYPE = BlockDiagonalGappyKeysMask

    @classmethod
    def from_seqlens(
        cls: type[Gappy],
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: DeviceLike | None = None,
    ) -> Gappy:
        """`kv_seqstarts` has an entry for each sequence; one more is ignored."""
        count = len(kv_seqlen)
        capacity = page_capacity(block_tables, page_size, count)
        if len(kv_seqstarts) not in (count, count + 1):
            raise ValueError(f"kv_seqstarts needs an entry for each of the {count} sequences, got {len(kv_seqstarts)}")
        where = block_tables.device if device is None else device
        keys = cls._paged_keys(kv_seqstarts[:count], kv_seqlen, capacity, where)
        return cls(queries_for(q_seqlen, kv_seqlen, where), keys, block_tables, page_size)

    @staticmethod
    def _paged_keys(starts: Sequence[int], lengths: Sequence[int], capacity: int, device: DeviceLike) -> _GappySeqInfo:
        keys = _GappySeqInfo.from_seqlens_gappy([*starts, -1], lengths, True, device=device)
        if max(keys.seqlen_py) > capacity:
            raise InvalidLengths(f"a run ends at position {max(keys.seqlen_py)}, but block_tables holds {capacity}")
        return keys


@dataclass(eq=False)
class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(_CausalWithOffset, PagedBlockDiagonalGappyKeysMask):
    """Paged gappy keys, causal with each sequence's last query on its last key."""

    _UNPAGED_TYPE = BlockDiagonalCausalWithOffsetGappyKeysMask
