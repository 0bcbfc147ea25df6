"""Records where each sequence lies among the rows of a packed tensor, on the host and on the device."""

from __future__ import annotations

import copy
import itertools
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._attention.validate import check_at_least
from ..._runtime.device_values import send
from ..._runtime.torch_private import mark_dynamic
from ._base import DeviceLike

Self = TypeVar("Self", bound="_SeqLenInfo")

_SIZE_OFFSET = 2  # torch.compile specialises on sizes 0 and 1


class InvalidLengths(ValueError, AssertionError):
    """A ValueError that handlers written for xFormers' assertions catch too."""


def resolve_device(device: DeviceLike | None) -> torch.device:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    resolved = torch.device(device)
    if resolved.type == "cuda" and resolved.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return resolved


def as_lengths(name: str, values: Sequence[int]) -> list[int]:
    if isinstance(values, Tensor):
        raise InvalidLengths(f"{name} must be a sequence of ints, not a tensor; call .tolist() on it")
    try:
        lengths = [value if isinstance(value, (int, torch.SymInt)) else operator.index(value) for value in values]
    except TypeError:
        raise TypeError(f"{name} must be a sequence of ints, got {values!r}") from None
    if lengths and min(lengths) < 0:
        raise ValueError(f"{name} must not be negative, got {min(lengths)}")
    return lengths


def check_same_count(**lists: Sequence[Any]) -> None:
    if len({len(values) for values in lists.values()}) > 1:
        counts = " and ".join(f"{len(values)} in {name}" for name, values in lists.items())
        raise InvalidLengths(f"there must be one entry for each sequence, got {counts}")


def _index_tensor(values: list[int], device: torch.device) -> Tensor:
    if values and max(values) >= 1 << 31:
        raise ValueError(f"sequence offsets must fit 32 bits, got {max(values)}")
    if device.type != "cuda" or torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.int32, device=device)
    return torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=True).to(device, non_blocking=True)


def _mark_dynamic(tensor: Tensor, *dims: int) -> None:
    if not torch.compiler.is_compiling():
        mark_dynamic(tensor, *dims)


@dataclass(eq=False)
class _SeqLenInfo:
    """Sequences that follow each other: sequence b is rows `seqstart[b]` to `seqstart[b + 1]`."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    _single_rows = False

    def __post_init__(self) -> None:
        # torch.compile guards on every Python int that it reads, but not on a dynamic size. So
        # the two host figures that attention needs also travel as the sizes of an empty tensor.
        sizes = (max(self.seqstart_py[-1], 0) + _SIZE_OFFSET, max(self.max_seqlen, 0) + _SIZE_OFFSET, 0)
        self._sizes = self.seqstart.new_empty(sizes)
        _mark_dynamic(self._sizes, 0, 1)
        _mark_dynamic(self.seqstart, 0)

    def _rows_and_longest(self) -> tuple[int, int]:
        if self._sizes.ndim == 2:  # inside an exported program: see `_pytree.py`
            rows = self._sizes.shape[0] - _SIZE_OFFSET
            return rows, 1 if self._single_rows else rows
        if torch.compiler.is_compiling():
            return self._sizes.shape[0] - _SIZE_OFFSET, self._sizes.shape[1] - _SIZE_OFFSET
        return self.seqstart_py[-1], max(self.max_seqlen, 0)

    def _extent(self, side: str, x: Tensor) -> tuple[int, int]:
        """The rows of `x`, the queries ("q") or the keys ("k"), and a bound on its sequences' lengths."""
        return self._rows_and_longest()

    def _describes(self, rows: int) -> bool:
        return rows == self.seqstart_py[-1]

    def to(self: Self, device: DeviceLike) -> Self:
        target = resolve_device(device)
        if self.seqstart.device == target:
            return self
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                setattr(moved, name, send(value, target))
            elif isinstance(value, list):
                setattr(moved, name, list(value))
        moved.__post_init__()
        return moved

    def intervals(self) -> Iterator[tuple[int, int]]:
        """The start and end of each sequence's used rows."""
        return itertools.pairwise(self.seqstart_py)

    def _spans(self) -> list[tuple[int, int]]:
        """As `intervals`, but read from the tensors, which callers may have written to."""
        return list(itertools.pairwise(self.seqstart.tolist()))

    @classmethod
    def from_seqlens(cls: type[Self], seqlens: Sequence[int], *, device: DeviceLike | None = None) -> Self:
        lengths = as_lengths("seqlens", seqlens)
        starts = [0, *itertools.accumulate(lengths)]
        longest, shortest = (max(lengths), min(lengths)) if lengths else (-1, -1)
        return cls(_index_tensor(starts, resolve_device(device)), longest, shortest, starts)

    def _checked_update(self, seqlens: Sequence[int]) -> list[int]:
        lengths = as_lengths("seqlens", seqlens)
        check_same_count(seqlens=lengths, **{"the mask": self.seqstart_py[1:]})
        if lengths and max(lengths) > self.max_seqlen:
            raise InvalidLengths(f"seqlens holds {max(lengths)}, above the mask's max_seqlen of {self.max_seqlen}")
        return lengths

    def from_seqlens_inplace(self, seqlens: Sequence[int]) -> None:
        """Gives the sequences new lengths in the same tensor, so that a CUDA graph sees them."""
        starts = [0, *itertools.accumulate(self._checked_update(seqlens))]
        self.seqstart.copy_(_index_tensor(starts, self.seqstart.device))
        self.seqstart_py[:] = starts
        self.__post_init__()

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts `[1, rows, ...]` into tensors `[batch_size, length, ...]`."""
        starts = self.seqstart_py
        if x.ndim < 2 or x.shape[0] != 1 or x.shape[1] != starts[-1]:
            raise ValueError(f"the tensor to split must have shape [1, {starts[-1]}, ...], got {list(x.shape)}")
        sizes = [1] * (len(starts) - 1) if batch_sizes is None else list(batch_sizes)
        if sum(sizes) != len(starts) - 1:
            raise ValueError(f"batch_sizes must add up to the {len(starts) - 1} sequences, got {sizes}")
        ends = [starts[b] for b in [0, *itertools.accumulate(sizes)]]
        parts = x.split([end - start for start, end in itertools.pairwise(ends)], dim=1)
        return [
            part.reshape(size, part.shape[1] // max(size, 1), *x.shape[2:])
            for part, size in zip(parts, sizes, strict=True)
        ]


@dataclass(eq=False)
class _SpacedSeqInfo(_SeqLenInfo):
    """Sequences that use only `seqlen[b]` rows from their start."""

    seqlen: Tensor
    seqlen_py: list[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        _mark_dynamic(self.seqlen, 0)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def _spans(self) -> list[tuple[int, int]]:
        return [
            (start, start + length) for start, length in zip(self.seqstart.tolist(), self.seqlen.tolist(), strict=False)
        ]

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        raise NotImplementedError(f"{type(self).__name__} cannot split a tensor, since its sequences have gaps")


@dataclass(eq=False)
class _PaddedSeqLenInfo(_SpacedSeqInfo):
    """A cache in which every sequence owns `padding` rows."""

    padding: int

    @classmethod
    def from_seqlens(cls, seqlens: Sequence[int], *, device: DeviceLike | None = None) -> _PaddedSeqLenInfo:
        raise RuntimeError("padded sequences need their padding: use from_seqlens_padded")

    @classmethod
    def from_seqlens_padded(
        cls, seqlens: Sequence[int], padding: int, *, device: DeviceLike | None = None
    ) -> _PaddedSeqLenInfo:
        lengths = as_lengths("seqlens", seqlens)
        check_at_least("padding", padding, 0)
        if not lengths:
            raise ValueError("seqlens must hold at least one length")
        if max(lengths) > padding:
            raise InvalidLengths(f"seqlens holds {max(lengths)}, above the padding of {padding}")
        starts, where = [b * padding for b in range(len(lengths) + 1)], resolve_device(device)
        return cls(
            _index_tensor(starts, where),
            max(lengths),
            min(lengths),
            starts,
            _index_tensor(lengths, where),
            lengths,
            padding,
        )

    def from_seqlens_padded_inplace(self, seqlens: Sequence[int]) -> None:
        """Gives the sequences new lengths in the same tensor, so that a CUDA graph sees them."""
        lengths = self._checked_update(seqlens)
        self.seqlen.copy_(_index_tensor(lengths, self.seqlen.device))
        self.seqlen_py[:] = lengths


@dataclass(eq=False)
class _GappySeqInfo(_SpacedSeqInfo):
    """Sequences that start anywhere, and may overlap. When paged, `seqlen` holds their ends."""

    @classmethod
    def from_seqlens(cls, seqlens: Sequence[int], *, device: DeviceLike | None = None) -> _GappySeqInfo:
        raise NotImplementedError("gappy sequences need their starts: use from_seqlens_gappy")

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Sequence[int], seqlens: Sequence[int], paged: bool, *, device: DeviceLike | None
    ) -> _GappySeqInfo:
        lengths = as_lengths("seqlens", seqlens)
        if not lengths:
            raise ValueError("seqlens must hold at least one length")
        if len(seqstarts) != len(lengths) + 1:
            raise ValueError(
                f"seqstarts needs {len(lengths) + 1} entries for {len(lengths)} sequences, got {len(seqstarts)}"
            )
        starts = [*as_lengths("seqstarts", seqstarts[:-1]), -1] if paged else as_lengths("seqstarts", seqstarts)
        ends = [start + length for start, length in zip(starts, lengths, strict=False)]
        if not paged and max(ends) > starts[-1]:
            raise ValueError(f"a sequence ends at row {max(ends)}, past the {starts[-1]} rows that seqstarts[-1] gives")
        stored, where = ends if paged else lengths, resolve_device(device)
        return cls(
            _index_tensor(starts, where), max(lengths), min(lengths), starts, _index_tensor(stored, where), stored
        )
