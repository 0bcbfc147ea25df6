"""The one description of a mask that backends read. Every interface lowers its own masks to it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

PACKED, PADDED, GAPPY, PAGED, PAGED_GAPPY = KEY_LAYOUTS = ("packed", "padded", "gappy", "paged", "paged gappy")


MOST_DECODED_QUERIES = 16
"""A call is a decoding step if no sequence has more queries than this."""


class Band(NamedTuple):
    """Query i of a sequence sees keys `i + shift - left` to `i + shift + right`. None is no bound."""

    left: int | None = None
    right: int | None = None
    bottom_right: bool = False

    def shift(self, q_len: int, kv_len: int) -> int:
        return kv_len - q_len if self.bottom_right else 0

    def keys(self, rows: range, q_len: int, kv_len: int) -> range:
        """The keys that at least one of `rows` sees."""
        shift = self.shift(q_len, kv_len)
        start = 0 if self.left is None else min(max(rows.start + shift - self.left, 0), kv_len)
        stop = kv_len if self.right is None else min(rows.stop + shift + self.right, kv_len)
        return range(start, max(start, stop) if rows else start)

    def pairs(self, q_len: int, kv_len: int) -> int:
        """How many pairs of a query and a key are visible."""

        def triangle(side: Any) -> int:
            side = torch.sym_max(side, 0)
            return side * (side + 1) // 2

        def up_to(diagonal: int) -> int:
            """The pairs whose key is less than `diagonal` past its query."""
            longest = diagonal + q_len - 1
            return (
                triangle(longest)
                - triangle(diagonal - 1)
                - triangle(longest - kv_len)
                + triangle(diagonal - 1 - kv_len)
            )

        shift = self.shift(q_len, kv_len)
        below_right = q_len * kv_len if self.right is None else up_to(shift + self.right + 1)
        return below_right - (0 if self.left is None else up_to(shift - self.left))

    def hides(self, ahead: Tensor) -> Tensor:
        """`ahead` is each key's index, less its query's and the shift."""
        left, right = (1 << 40 if bound is None else min(bound, 1 << 40) for bound in (self.left, self.right))
        return (ahead < -left) | (ahead > right)

    def has_empty_rows(self, q_len: int, kv_len: int) -> bool:
        return not (self.keys(range(1), q_len, kv_len) and self.keys(range(q_len - 1, q_len), q_len, kv_len))

    def simplified(self, q_len: int, kv_len: int) -> Band:
        """The same visibility at these lengths, without bounds that hide nothing."""
        if self.left is None and self.right is None:
            return FULL
        shift = self.shift(q_len, kv_len)
        left = None if self.left is None or q_len - 1 + shift - self.left <= 0 else self.left
        right = None if self.right is None or shift + self.right >= kv_len - 1 else self.right
        return Band(left, right, shift != 0 and (left, right) != (None, None))


FULL = Band()
CAUSAL = Band(right=0)


class Packing(NamedTuple):
    """What the host knows of a batch of sequences. Lengths on the device may change within these bounds."""

    layout: str
    q_rows: int
    kv_rows: int
    """The rows of K that the mask describes; unknown, and 0, for pages."""
    max_q_len: int
    max_kv_len: int
    same_lengths: bool = False
    """Every sequence has as many keys as queries."""
    page_size: int = 0
    filled: bool = True
    """The host knows that no rows are left after the last sequence."""
    may_idle: bool = False
    """A negative length may reach a kernel that checks its own sequences. It counts as 0."""

    def to_integers(self) -> list[int]:
        sizes = [self.q_rows, self.kv_rows, self.max_q_len, self.max_kv_len, self.page_size]
        return [KEY_LAYOUTS.index(self.layout), int(self.same_lengths), int(self.filled), *sizes]

    @classmethod
    def from_integers(cls, integers: Sequence[int]) -> Packing:
        layout, same_lengths, filled, q_rows, kv_rows, max_q_len, max_kv_len, page_size = integers
        return cls(
            KEY_LAYOUTS[layout], q_rows, kv_rows, max_q_len, max_kv_len, bool(same_lengths), page_size, bool(filled)
        )


class Sequences(NamedTuple):
    """Sequences laid end to end in a batch of one. The tensors are the mask's own, int32, on the inputs' device."""

    packing: Packing
    q_start: Tensor
    kv_start: Tensor
    """Ignored for PAGED. For PAGED_GAPPY, a logical position."""
    kv_len: Tensor | None = None
    """This is None for PACKED, and the logical end for PAGED_GAPPY."""
    page_table: Tensor | None = None

    @classmethod
    def from_offsets(
        cls,
        q_start: Tensor,
        kv_start: Tensor,
        q_rows: int,
        kv_rows: int,
        max_q_len: int,
        max_kv_len: int,
        filled: bool = False,
    ) -> Sequences:
        """Packed sequences. Passing one tensor for both offsets says that each has as many keys as queries."""
        packing = Packing(PACKED, q_rows, kv_rows, max_q_len, max_kv_len, q_start is kv_start, 0, filled)
        return cls(packing, q_start, kv_start)

    @classmethod
    def over_cache(
        cls,
        q_start: Tensor,
        kv_start: Tensor,
        kv_len: Tensor,
        q_rows: int,
        kv_rows: int,
        max_q_len: int,
        padding: int | None,
    ) -> Sequences:
        """Keys in runs of a cache. Without a `padding` that bounds each run, they may overlap."""
        if padding is None:
            return cls(Packing(GAPPY, q_rows, kv_rows, max_q_len, kv_rows), q_start, kv_start, kv_len)
        return cls(Packing(PADDED, q_rows, kv_rows, max_q_len, padding), q_start, kv_start, kv_len)

    @classmethod
    def over_pages(
        cls,
        q_start: Tensor,
        kv_start: Tensor | None,
        kv_end: Tensor,
        page_table: Tensor,
        q_rows: int,
        max_q_len: int,
        page_size: int,
        filled: bool = True,
    ) -> Sequences:
        """Keys at the logical positions from `kv_start`, or else from 0, up to `kv_end`."""
        layout = PAGED if kv_start is None else PAGED_GAPPY
        packing = Packing(layout, q_rows, 0, max_q_len, page_table.shape[-1] * page_size, False, page_size, filled)
        return cls(packing, q_start, q_start if kv_start is None else kv_start, kv_end, page_table)

    @property
    def indices(self) -> tuple[Tensor | None, ...]:
        """All its tensors, in the order of the fields."""
        return self[1:]

    @property
    def size(self) -> int:
        """How many sequences there are."""
        return self.q_start.numel() - 1

    def key(self) -> Hashable:
        """Returns all that a plan may depend on."""
        packing, q_start, kv_start, kv_len, page_table = self
        spans = kv_len is None or kv_len.shape
        return packing, q_start.shape, kv_start.shape, spans, page_table is None or page_table.shape

    def key_spans(self) -> tuple[Tensor, Tensor]:
        """The first logical position and the number of keys of each sequence."""
        if self.kv_len is None:
            return self.kv_start[:-1], self.kv_start.diff()
        if self.packing.layout == PAGED:
            return torch.zeros_like(self.kv_len), self.kv_len
        start = self.kv_start[: len(self.kv_len)]
        return start, self.kv_len - start if self.packing.layout == PAGED_GAPPY else self.kv_len


class ListsSignature(NamedTuple):
    """`KeyLists` without its tensor."""

    heads: int
    places: int
    block_size: int
    dtype: torch.dtype
    bit_strides: tuple[int, int, int] = (0, 0, 0)
    """Of an entry, a query and a head, once a backend has put words of bits in the place of the indices."""

    @property
    def keys(self) -> int:
        """A list names at most so many."""
        return self.places * self.block_size


class KeyLists(NamedTuple):
    """Index i names the keys of the query's own sequence from `i * block_size` on, and -1 names none."""

    indices: Tensor
    """`[batch, queries, 1 or key heads, places]`, in any order. A repeat counts once."""
    block_size: int = 1

    @property
    def signature(self) -> ListsSignature:
        return ListsSignature(self.indices.shape[2], self.indices.shape[3], self.block_size, self.indices.dtype)

    def key(self) -> Hashable:
        """Returns all that a plan may depend on."""
        return self.indices.shape, self.indices.dtype, self.indices.device, self.block_size


class Mask(NamedTuple):
    """Which keys each query sees: those of its sequence that are in its band and, if there are lists, in its list."""

    band: Band = FULL
    seqs: Sequences | None = None
    lists: KeyLists | None = None


NO_MASK = Mask()


class RowKeys(NamedTuple):
    """Gives each packed query its sequence, its place in it, and the keys `first` to `end` that it sees."""

    sequence: Tensor
    position: Tensor
    first: Tensor
    end: Tensor


def row_keys(seqs: Sequences, band: Band, rows: Tensor) -> RowKeys:
    """Computed on the device, with no sync. A row past the last sequence sees nothing."""
    q_start, kv_len = seqs.q_start.long(), seqs.key_spans()[1].long()
    # Inductor 2.11 cannot search a slice, so this searches the first offset too.
    sequence = (torch.searchsorted(q_start, rows, right=True) - 1).clamp(0, len(kv_len) - 1)
    position = rows - q_start[sequence]
    end = torch.where(rows < q_start[-1], kv_len[sequence], 0)
    diagonal = position + (kv_len - q_start.diff())[sequence] if band.bottom_right else position
    first = torch.zeros_like(rows) if band.left is None else (diagonal - band.left).clamp_min(0)
    if band.right is not None:
        end = torch.minimum(end, diagonal + band.right + 1)
    return RowKeys(sequence, position, first, end)
