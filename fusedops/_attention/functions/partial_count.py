"""How many partial blocks a mask has. The host must know that to give a long mask's bits only the room they need."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..._runtime import torch_private, tracing
from .records import Lists

CHEAP_BYTES = 64 << 20
"""Up to this, or the size of q, room is simply made for every block that the lists could hold."""


class _Count(NamedTuple):
    version: int
    on_host: Tensor
    arrived: torch.cuda.Event | None


_counts = WeakTensorKeyDictionary()


def room_is_cheap(size: int, q: Tensor) -> bool:
    """In a CUDA graph nothing can be read, and a replay may find other lists."""
    return size <= max(CHEAP_BYTES, q.nbytes) or (q.is_cuda and tracing.is_capturing(q.device.index))


def send(lists: Lists) -> _Count:
    """Starts the count on its way to the host, without waiting."""
    counts = lists.counts
    total, arrived = counts.clamp(min=0).sum().to("cpu", non_blocking=True), None
    if counts.is_cuda:
        arrived = torch.cuda.current_stream(counts.device).record_event()
    if counts.is_inference():  # it has no version, so it is counted at every call
        return _Count(0, total, arrived)
    _counts[counts] = count = _Count(torch_private.version(counts), total, arrived)
    return count


def of(lists: Lists) -> int:
    """The first call for a mask waits until the device has made that mask."""
    count = _counts.get(lists.counts)
    if count is None or count.version != torch_private.version(lists.counts):
        count = send(lists)
    if count.arrived is not None:
        count.arrived.synchronize()
    return int(count.on_host)
