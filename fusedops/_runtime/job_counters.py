"""The counters from which the blocks of a persistent kernel claim their work. A launch leaves its counter at zero."""

from __future__ import annotations

import functools
import itertools

import torch
from torch import Tensor

from . import launch, tracing


def device_of(ordinal: int) -> torch.device:
    return torch.device("cuda", ordinal)


class Counters:
    """Hands each stream one of the counters in a kernel's module."""

    def __init__(self, kernel: launch.LoadedKernel) -> None:
        address, size = kernel.symbol("fusedops_job_counters")
        self._ordinal = kernel.device
        self._free, self._end = itertools.count(address, 4), address + size
        self._by_stream: dict[int, int] = {}

    def take(self, stream: int) -> tuple[int, Tensor | None]:
        """A counter's address, and a tensor that must be held until the launch is queued."""
        # A graph may be replayed on any stream, beside other graphs, so it gets a counter of its own.
        if not tracing.is_capturing(self._ordinal):
            if stream not in self._by_stream and (address := next(self._free)) < self._end:
                self._by_stream.setdefault(stream, address)
            if stream in self._by_stream:
                return self._by_stream[stream], None
        counter = torch.zeros(1, dtype=torch.int32, device=device_of(self._ordinal))
        return counter.data_ptr(), counter


of = functools.cache(Counters)
