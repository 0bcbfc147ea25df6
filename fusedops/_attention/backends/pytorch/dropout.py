"""A dropout pattern that is a pure function of a seed on the device and of each weight's place."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ...adapters.modifiers import dropout_threshold

_ODD_64 = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)
_ODD_32 = (0x2C1B3C6D, 0x297A2D39)


def _mix(x: Tensor) -> Tensor:
    for odd in _ODD_64:
        x = (x ^ ((x >> 32) & 0xFFFFFFFF)) * odd
    return x ^ ((x >> 32) & 0xFFFFFFFF)


class Dropout(NamedTuple):
    p: float
    seed: Tensor
    """Two int64: one for the rows and one for the keys."""

    def fork(self, salt: int) -> Dropout:
        """An independent pattern, for another part of the same call."""
        return Dropout(self.p, _mix(self.seed + salt))

    def factors(self, batch: int, heads: int, rows: range, keys: range, dtype: torch.dtype) -> Tensor:
        """`[batch, heads, rows, keys]`: 0 for a dropped weight and `1 / (1 - p)` for a kept one."""
        device = self.seed.device
        head = _mix(self.seed[0] + torch.arange(batch * heads, device=device)).view(batch, heads, 1, 1)
        row = _mix(head + torch.arange(rows.start, rows.stop, device=device)[:, None]).int()
        key = _mix(self.seed[1] + torch.arange(keys.start, keys.stop, device=device)).int()
        bits = (row ^ key).mul_(_ODD_32[0])
        bits = bits.bitwise_xor_((bits >> 15).bitwise_and_(0x1FFFF)).mul_(_ODD_32[1])
        kept = bits >= dropout_threshold(self.p) - 2**31
        return kept.to(dtype).mul_(1 / (1 - self.p) if self.p < 1 else 0)
