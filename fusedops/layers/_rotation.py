"""How fast each pair of channels turns with a token's position."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.tracing import is_capturing

_MOST_TABLES = 64


class Rotation(NamedTuple):
    dim: int
    theta: float
    linear_scale: float
    dynamic: tuple[float, ...] | None
    """Llama 3's scaling: the old context length, the factor, and the low and high frequency factors."""
    dtype: torch.dtype
    device: torch.device

    def frequencies(self) -> Tensor:
        widest = torch.float32 if self.device.type == "mps" else torch.float64
        frequency = self.theta ** (torch.arange(0, self.dim, 2, dtype=widest, device=self.device) / -self.dim)
        if self.dynamic is not None:
            old_length, factor, low, high = self.dynamic
            kept = ((old_length * frequency / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            frequency = frequency * ((1 - kept) / factor + kept)
        return (frequency / self.linear_scale).to(self.dtype)

    def kept_frequencies(self) -> Tensor:
        """Tables are never dropped, since a CUDA graph may hold their address. One made in a capture is not kept."""
        if (table := _tables.get(self)) is None:
            table = self.frequencies()
            if len(_tables) < _MOST_TABLES and not (table.is_cuda and is_capturing(table.get_device())):
                if table.is_cuda:
                    torch.cuda.current_stream(table.device).synchronize()  # other streams may read it next
                _tables[self] = table
        return table


_tables: dict[Rotation, Tensor] = {}
