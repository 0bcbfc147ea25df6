"""Finds padding, packing, windows and chunks in a mask.

transformers' description of a mask is read in time linear in the length. Any other mask is recognised from the run of
keys that each query sees.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._attention.mask import CAUSAL, FULL, PADDED, Band, Mask, Packing, Sequences
from ..._runtime.device_values import index_tensors


def intervals(chunks: Iterable[Tensor]) -> tuple[Tensor, Tensor] | None:
    """Reads chunks `[batch, some rows, keys]`, and returns each row's first key and end if it sees one unbroken run."""
    found = []
    for visible in chunks:
        octets = visible.to(torch.uint8)
        first, count = octets.argmax(2), visible.sum(2, dtype=torch.int32)
        starts = (visible[..., 1:] > visible[..., :-1]).sum(2, dtype=torch.int32) + octets[..., 0]
        found.append(torch.stack([first, first + count, starts]))
    first, end, runs = torch.cat(found, 2).cpu()
    return (first, end) if runs.max() <= 1 else None


def _band(first: Tensor, end: Tensor, diagonal: Tensor, length: Tensor, bottom_right: bool) -> Band | None:
    """The band under which each row sees keys `first` to `end` of `length`, with no bound that it can do without."""
    seeing = first < end
    left, right = (int(distance[seeing].max().clamp_min(0)) for distance in (diagonal - first, end - 1 - diagonal))
    for band in itertools.product((None, left), (None, right)):
        low = torch.zeros_like(first) if band[0] is None else (diagonal - left).clamp_min(0)
        high = length if band[1] is None else torch.minimum(diagonal + right + 1, length)
        if torch.where(seeing, (low == first) & (high == end), low >= high).all():
            return Band(*band, bottom_right and band != (None, None))
    return None


def recognize(first: Tensor, end: Tensor, keys: int, device: torch.device) -> Mask | None:
    """A band, with sequences if needed, for which the batch must be laid end to end."""
    (batch, rows), seeing = first.shape, (first < end).flatten()
    if not seeing.any():
        return None
    # A sequence starts with each batch entry, and wherever a row sees nothing that an earlier one did.
    reached = end.cummax(1).values.roll(1, 1)
    starts = (first < end) & (first >= reached) & (reached > 0)
    starts[:, 0] = True
    offsets = torch.arange(batch)[:, None] * keys
    first, end, sequence = (first + offsets).flatten(), (end + offsets).flatten(), starts.flatten().cumsum(0) - 1
    q_start = torch.cat([starts.flatten().nonzero()[:, 0], torch.tensor([batch * rows])])
    own = q_start[:-1] // rows * keys
    kv_start, kv_end = (
        own.scatter_reduce(0, sequence[seeing], x[seeing], how, include_self=False)
        for x, how in ((first, "amin"), (end, "amax"))
    )
    q_len, kv_len = q_start.diff(), kv_end - kv_start
    position, origin = torch.arange(batch * rows) - q_start[sequence], kv_start[sequence]
    for bottom_right in (False, True):
        diagonal = position + (kv_len - q_len)[sequence] * bottom_right
        if band := _band(first - origin, end - origin, diagonal, kv_len[sequence], bottom_right):
            break
    else:
        return None
    if len(q_len) == batch and (kv_len == keys).all():
        return Mask(band)
    packed = rows == keys and torch.equal(kv_start, q_start[:-1]) and torch.equal(kv_len, q_len)
    max_q_len, max_kv_len = int(q_len.max()), int(kv_len.max())
    lists = (q_start.tolist(), [*kv_start.tolist(), batch * keys], kv_len.tolist())
    q_start, kv_start, kv_len = index_tensors(lists, torch.device(device))
    if packed:
        return Mask(
            band, Sequences.from_offsets(q_start, q_start, batch * rows, batch * rows, max_q_len, max_q_len, True)
        )
    return Mask(
        band, Sequences.over_cache(q_start, kv_start, kv_len, batch * rows, batch * keys, max_q_len, max_kv_len)
    )


Groups = Callable[[int], Tensor]
"""This gives each position up to a length a number, as `[batch, length]`. Only equal numbers see each other."""


class Pattern(NamedTuple):
    """What a mask function lets a position see."""

    band: Band = FULL
    groups: tuple[Groups, ...] = ()
    positions: tuple[Tensor, ...] = ()
    """The band compares these `position_ids`. That is the same as comparing places, where they count up by one."""
    has_documents: bool = False


def _both(patterns: list[Pattern | None]) -> Pattern | None:
    known = [each for each in patterns if each is not None]
    if len(known) < len(patterns):
        return None
    left = min((each.band.left for each in known if each.band.left is not None), default=None)
    right = min((each.band.right for each in known if each.band.right is not None), default=None)
    groups = tuple(groups for each in known for groups in each.groups)
    positions = tuple(positions for each in known for positions in each.positions)
    return Pattern(Band(left, right), groups, positions, any(each.has_documents for each in known))


def _window(left: Any, right: Any) -> Pattern | None:
    return Pattern(Band(left, right)) if isinstance(left, int) and left >= 0 else None


def _chunks(size: int, left_padding: Tensor) -> Pattern:
    return Pattern(groups=(lambda length: (torch.arange(length, device="cpu") - left_padding.cpu()[:, None]) // size,))


def _documents(numbers: Tensor) -> Pattern:
    return Pattern(groups=(lambda length: numbers[:, :length].cpu(),), has_documents=True)


def _by_positions(function: Any, position_ids: Tensor) -> Pattern | None:
    pattern = pattern_of(function)
    return (
        None if pattern is None or pattern.groups or pattern.positions else pattern._replace(positions=(position_ids,))
    )


@functools.cache
def _readers() -> dict[tuple[CodeType, tuple[str, ...]], Callable[..., Pattern | None]]:
    """Maps a mask function's code and captured names to a function that reads its pattern from the captured values."""
    from transformers import masking_utils

    nothing: Any = None
    samples: list[tuple[Any, tuple[str, ...], Callable[..., Pattern | None]]] = [
        (masking_utils.causal_mask_function, (), lambda: Pattern(CAUSAL)),
        (masking_utils.bidirectional_mask_function, (), Pattern),
        (masking_utils.and_masks(), ("mask_functions",), lambda parts: _both([pattern_of(each) for each in parts])),
        (masking_utils.sliding_window_overlay(1), ("sliding_window",), lambda size: _window(size - 1, None)),
        (masking_utils.sliding_window_bidirectional_overlay(1), ("sliding_window",), lambda size: _window(size, size)),
        (masking_utils.chunked_overlay(1, nothing), ("chunk_size", "left_padding"), _chunks),
        (masking_utils.packed_sequence_mask_function(nothing), ("packed_sequence_mask",), _documents),
    ]
    if remap := getattr(masking_utils, "remap_positions_for_packed_sequence", None):  # not in 5.17
        samples.append((remap(nothing, nothing), ("mask_function", "position_ids"), _by_positions))
    return {(function.__code__, names): reader for function, names, reader in samples}


def pattern_of(function: Any) -> Pattern | None:
    """Returns None unless it is made of transformers' own parts."""
    code = getattr(function, "__code__", None)
    reader = code and _readers().get((code, code.co_freevars))
    return reader(*(cell.cell_contents for cell in function.__closure__ or ())) if reader else None


class Spans(NamedTuple):
    """The run of keys that is not padding, in each batch entry."""

    starts: list[int]
    ends: list[int]
    keys: int

    @classmethod
    def of(cls, padding: Tensor | None, batch: int, kv_offset: int, keys: int) -> Spans | None:
        """Returns None if some entry has a hole. Reading the padding is a sync."""
        if padding is None:
            return cls([0] * batch, [keys] * batch, keys)
        if padding.ndim != 2 or len(padding) != batch:
            return None
        starts, ends = [], []
        for row in padding.bool().cpu().numpy()[:, kv_offset : kv_offset + keys]:
            flags = row.tobytes()
            start, end = max(flags.find(1), 0), flags.rfind(1) + 1
            if flags.find(0, start, end) >= 0:
                return None
            starts.append(start)
            ends.append(end)
        return cls(starts, ends, keys)

    @property
    def are_full(self) -> bool:
        return not any(self.starts) and min(self.ends) == self.keys

    def sequences(self, rows: int, device: torch.device, copies: int = 1) -> Sequences:
        """Lays entries of `rows` queries end to end. Each is there `copies` times in a row."""
        runs = [run for run in zip(self.starts, self.ends, strict=True) for _ in range(copies)]
        count = len(runs)
        q_start = [number * rows for number in range(count + 1)]
        kv_start = [number * self.keys + start for number, (start, _) in enumerate(runs)] + [count * self.keys]
        kv_len = [end - start for start, end in runs]
        on_device = index_tensors([q_start, kv_start, kv_len], device)
        packing = Packing(PADDED, count * rows, count * self.keys, max_q_len=rows, max_kv_len=max(kv_len))
        return Sequences(packing, *on_device)


def _aligned(band: Band, spans: Spans, rows: int, diagonal: int) -> Band | None:
    """The band as it applies within each span, if all spans start or all end with the queries."""
    if band == FULL or (diagonal == 0 and not any(spans.starts)):
        return band
    if diagonal + rows == spans.keys == min(spans.ends):
        return band._replace(bottom_right=True)
    return None


def structure_of(
    pattern: Pattern, spans: Spans, rows: int, q_offset: int, kv_offset: int, device: torch.device
) -> Mask | None:
    """Returns None if sequences and a band cannot express it."""
    if not any(spans.ends):
        return None
    if not (pattern.groups or pattern.positions) and (
        band := _aligned(pattern.band, spans, rows, q_offset - kv_offset)
    ):
        return Mask(band, None if spans.are_full else spans.sequences(rows, device))

    position = torch.arange(q_offset, q_offset + rows, device="cpu").expand(len(spans.starts), -1)
    first, end = (torch.tensor(x, device="cpu")[:, None].expand_as(position) for x in (spans.starts, spans.ends))
    left, right, _ = pattern.band
    jumps = [positions.cpu().diff() != 1 for positions in pattern.positions]
    if left is not None:
        first = first.maximum(position - left - kv_offset)
    if right is not None:
        end = end.minimum(position + right + 1 - kv_offset)
    for groups in pattern.groups:
        numbers = groups(max(q_offset + rows, kv_offset + spans.keys)).contiguous()
        if len(numbers) != len(position) or (numbers.diff() < 0).any():
            return None
        jumps = [each & (numbers.diff() == 0) if each.shape == numbers[:, 1:].shape else each for each in jumps]
        own = numbers.gather(1, position)
        first = first.maximum(torch.searchsorted(numbers, own) - kv_offset)
        end = end.minimum(torch.searchsorted(numbers, own, right=True) - kv_offset)
    if any(each.any() for each in jumps):  # within a group
        return None
    seeing = first < end
    return recognize(first * seeing, end * seeing, spans.keys, device)
