"""How many partial blocks a mask has. The host must know that to give a long mask's bits only the room they need."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..._runtime import torch_private, tracing
from .records import Lists

CHEAP_BYTES = 64 << 20
"""Up to this, or the size of q, room is simply made for every block that the lists could hold."""


@dataclass
class _Known:
    version: int
    made: torch.cuda.Event | None = None
    count: int | None = None


_known = WeakTensorKeyDictionary()


def room_is_cheap(size: int, q: Tensor) -> bool:
    """In a CUDA graph nothing can be read, and a replay may find other lists."""
    return size <= max(CHEAP_BYTES, q.nbytes) or (q.is_cuda and tracing.is_capturing(q.device.index))


def note_made(counts: Tensor) -> None:
    """So that reading the count need not wait for the work that is queued after this."""
    _known[counts] = _Known(torch_private.version(counts), torch.cuda.current_stream(counts.device).record_event())


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _read(counts: Tensor, made: torch.cuda.Event | None) -> int:
    if made is None:
        return int(counts.clamp(min=0).sum())
    stream = _side_stream(counts.device)
    stream.wait_event(made)
    with stream:
        return int(counts.cpu().clamp(min=0).sum())


def of(lists: Lists) -> int:
    """The first call for a mask waits until the device has made it."""
    counts = lists.counts
    if counts.is_inference():  # it has no version, so it is read at every call
        return _read(counts, None)
    known, version = _known.get(counts), torch_private.version(counts)
    if known is None or known.version != version:
        known = _known[counts] = _Known(version)
    if known.count is None:
        known.count = _read(counts, known.made)
    return known.count  # type: ignore[no-any-return]
