"""Masks over sequences that are packed end to end."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ..._attention.mask import CAUSAL, Band, Mask, Sequences
from ..._attention.offsets import check_integers
from ..._attention.validate import check_at_least
from ._base import DeviceLike, window_bound
from ._device_seqinfo import _DeviceSeqLenInfo
from ._segmented import _SegmentedMask, indices_for
from ._seqinfo import InvalidLengths, _SeqLenInfo, as_lengths, check_same_count

Self = TypeVar("Self", bound="BlockDiagonalMask")


def _concatenate(name: str, tensors: Sequence[Tensor]) -> tuple[list[int], Tensor]:
    if not tensors or any(tensor.ndim < 2 or tensor.shape[2:] != tensors[0].shape[2:] for tensor in tensors):
        shapes = [list(tensor.shape) for tensor in tensors]
        raise ValueError(f"{name} must hold tensors [batch, length, ...] that agree after the length, got {shapes}")
    lengths = [tensor.shape[1] for tensor in tensors for _ in range(tensor.shape[0])]
    return lengths, torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]


@dataclass(eq=False)
class BlockDiagonalMask(_SegmentedMask):
    """Each query sees all the keys of its own sequence."""

    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls: type[Self],
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int] | None = None,
        *,
        device: DeviceLike | None = None,
    ) -> Self:
        """The mask for sequences of these lengths. `kv_seqlen` defaults to `q_seqlen`."""
        q_lengths = as_lengths("q_seqlen", q_seqlen)
        kv_lengths = q_lengths if kv_seqlen is None else as_lengths("kv_seqlen", kv_seqlen)
        check_same_count(q_seqlen=q_lengths, kv_seqlen=kv_lengths)
        queries = _SeqLenInfo.from_seqlens(q_lengths, device=device)
        return cls(queries, queries if kv_lengths == q_lengths else _SeqLenInfo.from_seqlens(kv_lengths, device=device))

    @classmethod
    def from_cu_seqlens(
        cls: type[Self],
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_k: int | None = None,
    ) -> Self:
        """The mask for offsets on the device, with no sync. Rows after the last sequence give zeros.

        Args:
            cu_seqlens_q: Sequence `b` is rows `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`. It may change in place.
            cu_seqlens_k: Defaults to `cu_seqlens_q`.
            max_seqlen_q: Any upper bound on the lengths. A tight one is fastest.
        """
        queries = _DeviceSeqLenInfo("q", cu_seqlens_q, max_seqlen_q)
        if cu_seqlens_k is None or cu_seqlens_k is cu_seqlens_q:
            return cls(queries, queries)
        keys = _DeviceSeqLenInfo("k", cu_seqlens_k, max_seqlen_k)
        check_integers("cu_seqlens_k", cu_seqlens_k, entries=cu_seqlens_q.shape[0])
        return cls(queries, keys)

    @classmethod
    def from_tensor_list(cls: type[Self], tensors: Sequence[Tensor]) -> tuple[Self, Tensor]:
        """Packs tensors `[batch, length, ...]` into `[1, rows, ...]`. `split` undoes it."""
        lengths, packed = _concatenate("tensors", tensors)
        mask = cls.from_seqlens(lengths, device=packed.device)
        mask._batch_sizes = [tensor.shape[0] for tensor in tensors]
        return mask, packed

    @classmethod
    def from_tensor_lists_qkv(
        cls: type[Self],
        tensors_q: Sequence[Tensor],
        tensors_k: Sequence[Tensor],
        tensors_v: Sequence[Tensor] | None = None,
    ) -> tuple[Self, Tensor, Tensor, Tensor | None]:
        """Acts as `from_tensor_list`, with separate lengths for the keys."""
        q_lengths, q = _concatenate("tensors_q", tensors_q)
        kv_lengths, k = _concatenate("tensors_k", tensors_k)
        batch_sizes = [tensor.shape[0] for tensor in tensors_q]
        if batch_sizes != [tensor.shape[0] for tensor in tensors_k]:
            raise InvalidLengths("tensors_q and tensors_k must hold as many tensors, with the same batch sizes")
        if tensors_v is not None and [t.shape[:2] for t in tensors_v] != [t.shape[:2] for t in tensors_k]:
            raise InvalidLengths(
                "tensors_k and tensors_v must hold as many tensors, with the same batch sizes and lengths"
            )
        mask = cls.from_seqlens(q_lengths, kv_lengths, device=q.device)
        mask._batch_sizes = batch_sizes
        return mask, q, k, None if tensors_v is None else _concatenate("tensors_v", tensors_v)[1]

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> list[Tensor]:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Cuts `[1, rows, ...]` back into tensors `[batch, length, ...]`."""
        if self.q_seqinfo is not self.k_seqinfo and self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise InvalidLengths("queries and keys have different lengths: use split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> BlockDiagonalCausalMask:
        return BlockDiagonalCausalMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_causal_from_bottomright(self) -> BlockDiagonalCausalFromBottomRightMask:
        return BlockDiagonalCausalFromBottomRightMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes)

    def make_local_attention(self, window_size: int) -> BlockDiagonalCausalLocalAttentionMask:
        return BlockDiagonalCausalLocalAttentionMask(self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> BlockDiagonalCausalLocalAttentionFromBottomRightMask:
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_size
        )

    def make_window(self, window_left: int, window_right: int) -> BlockDiagonalLocalAttentionFromBottomRightMask:
        """Each sequence's bottom-right diagonal, with `window_left` keys before it and `window_right` after."""
        return BlockDiagonalLocalAttentionFromBottomRightMask(
            self.q_seqinfo, self.k_seqinfo, self._batch_sizes, window_left, window_right
        )

    @property
    def _lengths_on_host(self) -> bool:
        return not isinstance(self.q_seqinfo, _DeviceSeqLenInfo) and not isinstance(self.k_seqinfo, _DeviceSeqLenInfo)

    def _unequal_lengths(self) -> Iterator[tuple[int, int]]:
        if self.q_seqinfo is not self.k_seqinfo and self._lengths_on_host:
            for (q_start, q_end), (start, end) in zip(
                self.q_seqinfo.intervals(), self.k_seqinfo.intervals(), strict=True
            ):
                yield q_end - q_start, end - start

    def _lower(self, query: Tensor, key: Tensor) -> Mask:
        same = self.q_seqinfo is self.k_seqinfo
        filled = self._lengths_on_host
        q_rows, max_q_len = self.q_seqinfo._extent("q", query)
        kv_rows, max_kv_len = (q_rows, max_q_len) if same and filled else self.k_seqinfo._extent("k", key)
        q_start = indices_for(query, self.q_seqinfo.seqstart)
        kv_start = q_start if same else indices_for(query, self.k_seqinfo.seqstart)
        seqs = Sequences.from_offsets(q_start, kv_start, q_rows, kv_rows, max_q_len, max_kv_len, filled)
        return Mask(self._band(), seqs)


@dataclass(eq=False)
class BlockDiagonalCausalMask(BlockDiagonalMask):
    """Causal within each sequence, aligned at the top left."""

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return j <= i

    def _band(self) -> Band:
        return CAUSAL


@dataclass(eq=False)
class BlockDiagonalCausalFromBottomRightMask(BlockDiagonalMask):
    """Causal within each sequence, aligned at the bottom right."""

    def __post_init__(self) -> None:
        for q_len, kv_len in self._unequal_lengths():
            if kv_len < q_len:
                raise ValueError(
                    f"a sequence has {q_len} queries and only {kv_len} keys, so its first queries would see none"
                )

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return j <= i + surplus

    def _band(self) -> Band:
        return Band(None, 0, True)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(BlockDiagonalCausalMask):
    """Causal from the top left, over the last `_window_size` keys, the diagonal included."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        check_at_least("window_size", self._window_size, 1)
        for q_len, kv_len in self._unequal_lengths():
            if q_len - self._window_size >= kv_len:
                raise RuntimeError(
                    f"a sequence has {q_len} queries and only {kv_len} keys, "
                    f"so with a window of {self._window_size} its last queries would see none"
                )

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return (j <= i) & (i - j < self._window_size)

    def _band(self) -> Band:
        return Band(window_bound(self._window_size - 1), 0, False)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(BlockDiagonalCausalFromBottomRightMask):
    """Causal from the bottom right, over the last `_window_size` keys, the diagonal included."""

    _window_size: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("window_size", self._window_size, 1)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return (j <= i + surplus) & (i + surplus - j < self._window_size)

    def _band(self) -> Band:
        return Band(window_bound(self._window_size - 1), 0, True)


@dataclass(eq=False)
class BlockDiagonalLocalAttentionFromBottomRightMask(BlockDiagonalMask):
    """Each sequence's bottom-right diagonal, with `window_left` keys before it and `window_right` after."""

    window_left: int = -1
    window_right: int = -1

    def __post_init__(self) -> None:
        check_at_least("window_left", self.window_left, 0)
        check_at_least("window_right", self.window_right, 0)

    def _sees(self, i: Tensor, j: Tensor, surplus: int) -> Tensor:
        return (i + surplus - j <= self.window_left) & (j - i - surplus <= self.window_right)

    def _band(self) -> Band:
        return Band(window_bound(self.window_left), window_bound(self.window_right), True)
