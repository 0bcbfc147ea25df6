"""Masks over a KV cache: packed queries, and keys that use only some of the cache's rows."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from ..._attention.mask import Band, Mask, Sequences
from ..._attention.validate import check_at_least
from ._base import DeviceLike, window_bound
from ._segmented import _SegmentedMask, indices_for
from ._seqinfo import (
    InvalidLengths,
    _GappySeqInfo,
    _PaddedSeqLenInfo,
    _SeqLenInfo,
    _SpacedSeqInfo,
    as_lengths,
    check_same_count,
)

if TYPE_CHECKING:
    from ._paged import PagedBlockDiagonalGappyKeysMask, PagedBlockDiagonalPaddedKeysMask

Padded = TypeVar("Padded", bound="BlockDiagonalPaddedKeysMask")
Gappy = TypeVar("Gappy", bound="BlockDiagonalGappyKeysMask")
PagedPadded = TypeVar("PagedPadded", bound="PagedBlockDiagonalPaddedKeysMask")
PagedGappy = TypeVar("PagedGappy", bound="PagedBlockDiagonalGappyKeysMask")


def queries_for(q_seqlen: Sequence[int], kv_seqlen: Sequence[int], device: DeviceLike | None) -> _SeqLenInfo:
    q_lengths = as_lengths("q_seqlen", q_seqlen)
    check_same_count(q_seqlen=q_lengths, kv_seqlen=as_lengths("kv_seqlen", kv_seqlen))
    return _SeqLenInfo.from_seqlens(q_lengths, device=device)


def padded_infos(
    q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], device: DeviceLike | None
) -> tuple[_SeqLenInfo, _PaddedSeqLenInfo]:
    return queries_for(q_seqlen, kv_seqlen, device), _PaddedSeqLenInfo.from_seqlens_padded(
        kv_seqlen, kv_padding, device=device
    )


def page_capacity(block_tables: Tensor, page_size: int, sequences: int) -> int:
    """The most keys that one sequence can have."""
    if not isinstance(block_tables, Tensor) or block_tables.is_floating_point():
        raise TypeError("block_tables must be an integer tensor")
    if block_tables.ndim != 2 or block_tables.shape[0] < sequences:
        raise ValueError(
            f"block_tables must have a row for each of the {sequences} sequences, got shape {list(block_tables.shape)}"
        )
    check_at_least("page_size", page_size, 1)
    return block_tables.shape[1] * page_size


@dataclass(eq=False)
class _CacheMask(_SegmentedMask):
    k_seqinfo: _SpacedSeqInfo

    def _over_cache(self, query: Tensor, padding: int | None) -> Mask:
        # Callers write to `seqlen` directly, so only a sequence's capacity bounds its length.
        q_rows, max_q_len = self.q_seqinfo._rows_and_longest()
        kv_rows, _ = self.k_seqinfo._rows_and_longest()
        q_start = indices_for(query, self.q_seqinfo.seqstart)
        kv_start = indices_for(query, self.k_seqinfo.seqstart)
        kv_len = indices_for(query, self.k_seqinfo.seqlen)
        return Mask(self._band(), Sequences.over_cache(q_start, kv_start, kv_len, q_rows, kv_rows, max_q_len, padding))


class _CausalWithOffset:
    """Causal within each sequence, with its last query on its last key."""

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return j <= i + surplus

    def _band(self) -> Band:
        return Band(None, 0, True)


@dataclass(eq=False)
class BlockDiagonalPaddedKeysMask(_CacheMask):
    """Sequence b owns `kv_padding` rows of the cache, and its queries see the first `kv_seqlen[b]`."""

    k_seqinfo: _PaddedSeqLenInfo

    @classmethod
    def from_seqlens(
        cls: type[Padded],
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: DeviceLike | None = None,
    ) -> Padded:
        """`causal_diagonal` is ignored."""
        return cls(*padded_infos(q_seqlen, kv_padding, kv_seqlen, device))

    def make_local_attention(self, window_left: int, window_right: int) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: type[PagedPadded]) -> PagedPadded:
        """The same lengths, in the same tensors, over pages. Only `paged_type` decides causality."""
        capacity = page_capacity(block_tables, page_size, len(self.k_seqinfo.seqlen_py))
        if self.k_seqinfo.max_seqlen > capacity:
            raise InvalidLengths(f"a sequence has {self.k_seqinfo.max_seqlen} keys, but block_tables holds {capacity}")
        return paged_type(
            self.q_seqinfo, dataclasses.replace(self.k_seqinfo, padding=capacity), block_tables, page_size
        )

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        return self._over_cache(query, self.k_seqinfo.padding)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetPaddedKeysMask(_CausalWithOffset, BlockDiagonalPaddedKeysMask):
    """A padded cache, causal with each sequence's last query on its last key."""

    causal_diagonal: Any = None


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """A padded cache: the bottom-right diagonal, with `window_left` keys before it and `window_right` after."""

    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        check_at_least("window_left", self.window_left, 0)
        check_at_least("window_right", self.window_right, 0)

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_left: int,
        window_right: int,
        *,
        device: DeviceLike | None = None,
    ) -> BlockDiagonalLocalAttentionPaddedKeysMask:
        return cls(*padded_infos(q_seqlen, kv_padding, kv_seqlen, device), window_left, window_right)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return (i + surplus - j <= self.window_left) & (j - i - surplus <= self.window_right)

    def _band(self) -> Band:
        return Band(window_bound(self.window_left), window_bound(self.window_right), True)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(BlockDiagonalPaddedKeysMask):
    """A padded cache, causal from the bottom right over the last `_window_size` keys."""

    _window_size: int

    def __post_init__(self) -> None:
        check_at_least("window_size", self._window_size, 1)

    @classmethod
    def from_seqlens_local(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        window_size: int,
        *,
        device: DeviceLike | None = None,
    ) -> BlockDiagonalCausalLocalAttentionPaddedKeysMask:
        return cls(*padded_infos(q_seqlen, kv_padding, kv_seqlen, device), window_size)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return (j <= i + surplus) & (i + surplus - j < self._window_size)

    def _band(self) -> Band:
        return Band(window_bound(self._window_size - 1), 0, True)


@dataclass(eq=False)
class BlockDiagonalGappyKeysMask(_CacheMask):
    """Sequence b sees `kv_seqlen[b]` rows from `kv_seqstarts[b]`. Runs may come in any order, and overlap."""

    k_seqinfo: _GappySeqInfo

    @classmethod
    def from_seqlens(
        cls: type[Gappy],
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        *,
        device: DeviceLike | None = None,
    ) -> Gappy:
        """`kv_seqstarts` ends with one more entry, the number of rows of K."""
        return cls(
            queries_for(q_seqlen, kv_seqlen, device),
            _GappySeqInfo.from_seqlens_gappy(kv_seqstarts, kv_seqlen, False, device=device),
        )

    def make_paged(
        self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: type[PagedGappy]
    ) -> PagedGappy:
        """The same runs over pages, where sequence b's pages stand for the rows from `b * notional_padding`."""
        keys = self.k_seqinfo
        capacity = page_capacity(block_tables, page_size, len(keys.seqlen_py))
        if notional_padding % page_size:
            raise ValueError(f"notional_padding ({notional_padding}) must be a multiple of page_size ({page_size})")
        starts = [start - b * notional_padding for b, start in enumerate(keys.seqstart_py[:-1])]
        if min(starts) < 0 or max(starts) >= capacity:
            raise InvalidLengths(f"each run must start within its sequence's {capacity} positions, got starts {starts}")
        paged = paged_type._paged_keys(starts, keys.seqlen_py, capacity, keys.seqstart.device)
        return paged_type(self.q_seqinfo, paged, block_tables, page_size)

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        return self._over_cache(query, None)


@dataclass(eq=False)
class BlockDiagonalCausalWithOffsetGappyKeysMask(_CausalWithOffset, BlockDiagonalGappyKeysMask):
    """Gappy keys, causal with each sequence's last query on its last key."""
